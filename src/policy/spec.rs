//! The role of each layer in a policy's graph.
//!
//! The graph's first input contains the features: every observation component that is not an image.
//! Each image is an additional input.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{Distribution, Normalizer};
use crate::{
    Result,
    config::Config,
    error::require,
    nn::{Graph, UnitKind},
    spaces::Spaces,
};

/// The layers that parameterize the distribution of a range of action values.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Head {
    /// The output layer, with a logit for each category and a mean for each continuous action.
    pub layer: usize,
    /// A layer with no inputs, whose bias is the log standard deviation of each continuous action.
    pub log_std: Option<usize>,
    /// The range of [`Spaces::actions`] that it outputs.
    pub actions: Range<usize>,
    /// The softmax temperature.
    pub temperature: f32,
    /// The probability of exploring and learning at a step. Otherwise it outputs the mode.
    #[serde(rename = "epsilon")]
    pub exploration_probability: f32,
}

/// The role of a module.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It outputs a sample with this many units to other modules.
    Hidden(usize),
    /// It outputs some or all action values. With a shared trunk, it also contains the critic.
    Action,
    /// It is the critic.
    Critic,
}

/// The end of the stored name `module.suffix` of a layer that produces a module's output.
#[derive(Clone, Copy, Debug)]
pub(super) enum LayerSuffix {
    Sample,
    Action,
    LogStd,
    Value,
}

impl LayerSuffix {
    fn as_str(self) -> &'static str {
        match self {
            Self::Sample => ".sample",
            Self::Action => ".action",
            Self::LogStd => ".log_std",
            Self::Value => ".value",
        }
    }

    pub fn format_layer_name(self, module_name: &str) -> String {
        format!("{module_name}{}", self.as_str())
    }

    /// A layer whose name lacks the suffix is a module by itself, with the same name.
    fn parse_module_name(self, layer_name: &str) -> &str {
        layer_name.strip_suffix(self.as_str()).unwrap_or(layer_name)
    }
}

/// Layers that are connected by backpropagation, and are optimized together.
#[derive(Clone, Debug, PartialEq)]
pub struct Module {
    /// Its name in logs.
    pub name: String,
    /// The indices of its trainable layers.
    pub layers: Vec<usize>,
    /// Its role.
    pub role: Role,
}

/// The spaces and output layers of a policy.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PolicySpec {
    /// The observation and action spaces.
    pub spaces: Spaces,
    /// The heads, which together cover the action values in order.
    pub heads: Vec<Head>,
    /// The critic's output layer.
    pub value: Option<usize>,
}

impl PolicySpec {
    /// Builds the specification and the graph that `config` describes, without weights.
    pub fn new(config: &Config, spaces: &Spaces) -> Result<(Self, Graph)> {
        super::builder::build_graph(config, spaces)
    }

    /// The layers of `graph` that the action distribution depends on.
    pub fn find_action_layers(&self, graph: &Graph) -> Vec<usize> {
        graph.collect_dependencies(
            self.heads.iter().flat_map(|head| [Some(head.layer), head.log_std]).flatten(),
        )
    }

    /// The modules of `graph` that have trainable layers.
    pub fn modules(&self, graph: &Graph) -> Vec<Module> {
        let modules = graph.modules().into_iter().filter_map(|mut layers| {
            let last_layer = &graph.layers[*layers.last()?];
            let (name, role) =
                if let Some(head) = self.heads.iter().find(|head| layers.contains(&head.layer)) {
                    layers.extend(head.log_std);
                    (
                        LayerSuffix::Action.parse_module_name(&graph.layers[head.layer].name),
                        Role::Action,
                    )
                } else if last_layer.is_stochastic() {
                    (
                        LayerSuffix::Sample.parse_module_name(&last_layer.name),
                        Role::Hidden(last_layer.output_count()),
                    )
                } else {
                    // This is either the critic, or a log-std layer that belongs to its head's
                    // module.
                    layers.contains(&self.value?).then(|| {
                        (LayerSuffix::Value.parse_module_name(&last_layer.name), Role::Critic)
                    })?
                };
            layers.retain(|&layer| !graph.layers[layer].frozen);
            (!layers.is_empty()).then_some(Module { name: name.into(), layers, role })
        });
        modules.collect()
    }

    /// Rejects a deserialized specification that does not match `graph`.
    pub(super) fn validate(&self, graph: &Graph) -> Result<()> {
        self.spaces.validate()?;
        graph.validate()?;
        require!(
            graph.inputs == compute_input_widths(&self.spaces),
            "the network's inputs do not match the observation space"
        );
        let is_output_layer = |layer: usize, width: usize| {
            graph.layers.get(layer).is_some_and(|layer| {
                layer.units == UnitKind::Output
                    && layer.convolution.is_none()
                    && layer.width == width
            })
        };
        let (mut covered_count, action_count) = (0, self.spaces.actions().len());
        for head in &self.heads {
            require!(
                head.actions.start == covered_count
                    && (covered_count + 1..=action_count).contains(&head.actions.end),
                "the heads do not match the action space"
            );
            require!(
                head.temperature > 0.0 && (0.0..=1.0).contains(&head.exploration_probability),
                "a head's `temperature` or `epsilon` is out of range"
            );
            covered_count = head.actions.end;
            let distribution = Distribution::new(&self.spaces, head);
            let is_log_std_valid = match head.log_std {
                Some(layer) => {
                    is_output_layer(layer, distribution.continuous_count())
                        && graph.layers[layer].inputs.is_empty()
                }
                None => distribution.continuous_count() == 0,
            };
            require!(
                is_output_layer(head.layer, distribution.width()) && is_log_std_valid,
                "a head does not match its layers"
            );
        }
        require!(
            covered_count == action_count
                && self.value.is_none_or(|layer| is_output_layer(layer, 1)),
            "the network lacks an output"
        );
        Ok(())
    }
}

pub(super) fn compute_input_widths(spaces: &Spaces) -> Vec<usize> {
    let features = spaces.flat_components().map(Normalizer::feature_count).sum();
    [features].into_iter().chain(spaces.images().map(|(_, shape)| shape.size())).collect()
}
