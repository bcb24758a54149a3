//! The topology of a network: its inputs, and layers that read inputs and earlier layers.

use std::{collections::HashSet, ops::Range};

use serde::{Deserialize, Serialize};

use super::{Layer, UnitKind};
use crate::{Result, error::require, ops::Activation};

/// The maximum width of an input or a layer's output, for one sample.
const MAX_WIDTH: usize = 1 << 26;

/// A node whose output a layer can read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Node {
    /// One of the graph's inputs.
    Input(usize),
    /// An earlier layer's output.
    Layer(usize),
}

/// A range of a node's columns.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Source {
    /// The node.
    pub node: Node,
    /// The range of columns.
    pub columns: Range<usize>,
}

/// A feed-forward graph of layers, in topological order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Graph {
    /// The width of each input.
    pub inputs: Vec<usize>,
    /// The layers.
    pub layers: Vec<Layer>,
}

impl Graph {
    /// A multilayer perceptron: deterministic hidden layers and an output layer.
    pub fn mlp(inputs: usize, hidden: &[usize], outputs: usize, activation: Activation) -> Self {
        let mut graph = Self { inputs: vec![inputs], layers: Vec::new() };
        let mut previous = Node::Input(0);
        for (index, &width) in hidden.iter().enumerate() {
            let layer = Layer::new(
                format!("hidden{index}"),
                vec![graph.select_all_columns(previous)],
                width,
                UnitKind::Deterministic(activation),
            );
            previous = Node::Layer(graph.add(layer));
        }
        graph.add(Layer::new(
            "output",
            vec![graph.select_all_columns(previous)],
            outputs,
            UnitKind::Output,
        ));
        graph
    }

    /// Appends a layer and returns its index.
    pub fn add(&mut self, layer: Layer) -> usize {
        self.layers.push(layer);
        self.layers.len() - 1
    }

    /// Every column of a node.
    pub fn select_all_columns(&self, node: Node) -> Source {
        let width = match node {
            Node::Input(input) => self.inputs[input],
            Node::Layer(layer) => self.layers[layer].output_count(),
        };
        Source { node, columns: 0..width }
    }

    /// `layers` and their transitive dependencies, in topological order.
    pub fn collect_dependencies(&self, layers: impl IntoIterator<Item = usize>) -> Vec<usize> {
        let mut is_required = vec![false; self.layers.len()];
        layers.into_iter().for_each(|layer| is_required[layer] = true);
        for index in (0..is_required.len()).rev() {
            for source in &self.layers[index].inputs {
                if let Node::Layer(parent) = source.node {
                    is_required[parent] |= is_required[index];
                }
            }
        }
        (0..is_required.len()).filter(|&index| is_required[index]).collect()
    }

    /// The layer that backpropagation reaches through `source`, if there is one.
    pub fn get_deterministic_parent(&self, source: &Source) -> Option<usize> {
        match source.node {
            Node::Layer(parent) if self.layers[parent].is_deterministic() => Some(parent),
            _ => None,
        }
    }

    /// The sets of layers that backpropagation connects, each in topological order.
    pub fn modules(&self) -> Vec<Vec<usize>> {
        let mut module_ids: Vec<usize> = (0..self.layers.len()).collect();
        for (index, layer) in self.layers.iter().enumerate() {
            for parent in
                layer.inputs.iter().filter_map(|source| self.get_deterministic_parent(source))
            {
                let (from, to) = (module_ids[index], module_ids[parent]);
                module_ids.iter_mut().filter(|id| **id == from).for_each(|id| *id = to);
            }
        }
        (0..module_ids.len())
            .map(|module| {
                (0..module_ids.len())
                    .filter(|&layer| module_ids[layer] == module)
                    .collect::<Vec<_>>()
            })
            .filter(|layers| !layers.is_empty())
            .collect()
    }

    /// The number of weights, as a float because an invalid configuration may overflow an integer.
    pub fn weight_count(&self) -> f64 {
        self.layers.iter().map(|layer| (layer.fan_in() + 1) as f64 * layer.width as f64).sum()
    }

    /// Multiply-adds in one sample's forward pass.
    pub fn multiply_add_count(&self) -> f64 {
        self.layers.iter().map(|layer| layer.fan_in() as f64 * layer.output_count() as f64).sum()
    }

    /// Rejects a graph with invalid connections, sizes or unit parameters.
    pub fn validate(&self) -> Result<()> {
        require!(
            self.inputs.iter().all(|&width| width <= MAX_WIDTH),
            "an input has more than {MAX_WIDTH} values"
        );
        let mut names = HashSet::new();
        for (index, layer) in self.layers.iter().enumerate() {
            let name = &layer.name;
            require!(names.insert(name), "two layers are named `{name}`");
            for source in &layer.inputs {
                let exists = match source.node {
                    Node::Input(input) => input < self.inputs.len(),
                    Node::Layer(parent) => parent < index,
                };
                require!(
                    exists
                        && !source.columns.is_empty()
                        && source.columns.end <= self.select_all_columns(source.node).columns.end,
                    "layer `{name}` reads columns that no graph input or earlier layer provides"
                );
            }
            if let Some(geometry) = layer.convolution {
                let is_full_image = |source: &Source| {
                    *source == self.select_all_columns(source.node)
                        && source.columns.len() == geometry.image.size()
                };
                require!(
                    matches!(&layer.inputs[..], [source] if is_full_image(source))
                        && geometry.has_output(),
                    "the kernel of layer `{name}` is larger than its input, or the input is not one image"
                );
            }
            require!(
                (1..=MAX_WIDTH).contains(&layer.width.saturating_mul(layer.positions())),
                "layer `{name}` must have from 1 to {MAX_WIDTH} outputs"
            );
            let are_units_valid = match layer.units {
                UnitKind::Gaussian { sigma, .. } => sigma > 0.0,
                UnitKind::Softmax { category_count, temperature } => {
                    category_count > 0
                        && layer.width.is_multiple_of(category_count)
                        && temperature > 0.0
                }
                _ => true,
            };
            require!(
                are_units_valid && (0.0..=1.0).contains(&layer.exploration_probability),
                "the units of layer `{name}` have settings out of range"
            );
        }
        Ok(())
    }
}
