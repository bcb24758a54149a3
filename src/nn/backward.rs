//! The backward pass, from the output gradients on a tape to each layer's x and g = ∂/∂z.

use std::ops::Range;

use super::{
    Input, Network, Tape, UnitKind,
    tape::{chunk_range, count_samples_per_chunk},
};
use crate::{
    Result,
    ops::{self, Matrix, View, Write},
};

/// One layer's part in the backward pass, for some samples. Its weights' gradient is [x 1]ᵀ·g.
#[derive(Debug)]
pub struct LayerRows<'a> {
    /// The layer's index.
    pub layer: usize,
    /// The samples, as rows of the tape.
    pub samples: Range<usize>,
    /// Its input, with a row for each sample and position.
    pub x: Input<'a>,
    /// ∂/∂z, with the same rows.
    pub g: View<'a>,
}

impl Network {
    /// Writes the gradient that the tape's output gradients imply, summed over these samples.
    ///
    /// A frozen layer's entry is left as it is.
    pub fn gradient(
        &self,
        tape: &mut Tape,
        rows: Range<usize>,
        gradient: &mut [Matrix],
    ) -> Result<()> {
        self.gradient_of_layers(tape, rows, &self.all_layers(), gradient)
    }

    /// The same for only `layers`, which must be whole modules in ascending order.
    pub fn gradient_of_layers(
        &self,
        tape: &mut Tape,
        rows: Range<usize>,
        layers: &[usize],
        gradient: &mut [Matrix],
    ) -> Result<()> {
        let first = rows.start;
        self.backward(tape, rows, layers, |LayerRows { layer, samples, x, g }| {
            let write = if samples.start == first { Write::Replace } else { Write::Add };
            x.compute_affine_gradient(gradient[layer].view_mut(), g, write)
        })
    }

    /// Backpropagates through each module, and calls `visit` for every trainable layer, a few samples
    /// at a time and in their order. The output gradients of modules are left unchanged.
    pub fn backward(
        &self,
        tape: &mut Tape,
        rows: Range<usize>,
        layers: &[usize],
        mut visit: impl FnMut(LayerRows) -> Result<()>,
    ) -> Result<()> {
        tape.copy_weights(self)?;
        for block in chunk_range(rows, tape.block_rows) {
            let mut has_gradient = vec![false; self.weights().len()];
            for &index in layers.iter().rev() {
                let layer = &self.graph().layers[index];
                if let UnitKind::Deterministic(activation) = layer.units {
                    if !has_gradient[index] {
                        continue;
                    }
                    let g = tape.output_gradients[index].rows_mut(0..block.len());
                    ops::activation_gradient(
                        g,
                        tape.outputs[index].rows(block.clone()),
                        activation,
                    )?;
                }
                for samples in
                    chunk_range(block.clone(), count_samples_per_chunk(layer, self.backend()))
                {
                    let block_rows = samples.start - block.start..samples.end - block.start;
                    let (earlier, own) = tape.output_gradients.split_at_mut(index);
                    let g = own[0].rows(if layer.is_deterministic() {
                        block_rows.clone()
                    } else {
                        samples.clone()
                    });
                    let g = g.reshape(samples.len() * layer.positions());
                    let scratch = &mut tape.input_scratch[index];
                    if !layer.frozen {
                        let (inputs, outputs) = (&tape.inputs, &tape.outputs);
                        let x = Input { layer, samples: samples.clone(), inputs, outputs, scratch };
                        visit(LayerRows { layer: index, samples, x, g })?;
                    }
                    let weights = tape.weight_copies[index].select(&self.weights()[index]);
                    let parents = Parents {
                        gradients: earlier,
                        rows: block_rows,
                        has_gradient: &mut has_gradient,
                    };
                    self.propagate_to_parents(index, g, weights, parents, scratch)?;
                }
            }
        }
        Ok(())
    }

    /// Adds g·Wᵀ to the output gradients of the deterministic layers that layer `index` reads.
    fn propagate_to_parents(
        &self,
        index: usize,
        g: View,
        weights: View,
        parents: Parents,
        scratch: &mut Matrix,
    ) -> Result<()> {
        let layer = &self.graph().layers[index];
        let mut next_row = 0;
        for source in &layer.inputs {
            let weight_rows = next_row..next_row + source.columns.len();
            next_row = weight_rows.end;
            let Some(parent) = self.graph().get_deterministic_parent(source) else { continue };

            let gradients = &mut parents.gradients[parent];
            let is_first = !std::mem::replace(&mut parents.has_gradient[parent], true);
            let is_replaced =
                is_first && layer.convolution.is_none() && weight_rows.len() == gradients.shape().1;
            if is_first && !is_replaced {
                ops::fill(gradients.view_mut(), 0.0)?;
            }
            let out = gradients.rows_mut(parents.rows.clone()).cols(source.columns.clone());
            if let Some(geometry) = layer.convolution {
                ops::convolution_input_gradient(
                    out,
                    g,
                    geometry,
                    weights,
                    scratch.rows_mut(0..g.shape().0),
                )?;
            } else {
                let write = if is_replaced { Write::Replace } else { Write::Add };
                ops::matmul(out, g, weights.rows(weight_rows).t(), write)?;
            }
        }
        Ok(())
    }
}

/// The output gradients of the layers before the current one, and the current rows of their block.
struct Parents<'a> {
    gradients: &'a mut [Matrix],
    rows: Range<usize>,
    /// By layer: whether it already holds a gradient from this block.
    has_gradient: &'a mut [bool],
}
