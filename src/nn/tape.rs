//! The buffers of one batch: its inputs, and every layer's output and output gradient.

use std::ops::Range;

use rand::{Rng, RngExt};

use super::{Graph, Layer, Network, UnitKind};
use crate::{
    Result,
    kernels::{CHUNK, THIN},
    ops::{self, Backend, Matrix, Noise, Precision, View, ViewMut},
    random::Stream,
};

/// The buffers of one batch, with a row for each sample.
#[derive(Debug)]
pub struct Tape {
    pub(super) inputs: Vec<Matrix>,
    pub(super) outputs: Vec<Matrix>,
    /// ∂/∂z. A layer that ends a module has a row for each sample, a deterministic one for one block.
    pub(super) output_gradients: Vec<Matrix>,
    /// Each layer's x, where it is assembled from patches or from several sources.
    pub(super) input_scratch: Vec<Matrix>,
    /// For a stochastic layer that does not always explore: 1 in each sample where it does.
    pub(super) exploration_masks: Vec<Option<Matrix>>,
    pub(super) weight_copies: Vec<WeightCopy>,
    /// The version of the weights in `weight_copies`.
    weight_version: u64,
    /// How many samples go through the network together.
    pub(super) block_rows: usize,
}

/// A layer's weights in the precision and layout of a device's products.
#[derive(Debug)]
pub(super) enum WeightCopy {
    /// The network's own weights are used.
    Absent,
    Plain(Matrix),
    /// For a layer of few outputs, whose kernels read along its inputs. Rows are padded to chunks.
    Transposed(Matrix),
}

impl WeightCopy {
    fn new(layer: &Layer, backend: Backend, precision: Precision) -> Result<Self> {
        let (rows, cols) = (layer.fan_in() + 1, layer.width);
        Ok(if backend != Backend::Cpu && cols <= THIN && layer.fan_in() > THIN {
            Self::Transposed(Matrix::zeros_with_precision(
                backend,
                cols,
                rows.next_multiple_of(CHUNK),
                precision,
            )?)
        } else if precision == Precision::Bf16 && cols > THIN {
            Self::Plain(Matrix::zeros_with_precision(backend, rows, cols, precision)?)
        } else {
            Self::Absent
        })
    }

    /// The copy of `weights` if there is one, else `weights`.
    #[inline]
    pub fn select<'a>(&'a self, weights: &'a Matrix) -> View<'a> {
        match self {
            Self::Absent => weights.view(),
            Self::Plain(copy) => copy.view(),
            Self::Transposed(copy) => copy.view().cols(0..weights.shape().0).t(),
        }
    }
}

/// The shapes of a layer's output, output gradient and input scratch on a tape of `rows` samples.
fn compute_shapes(layer: &Layer, backend: Backend, rows: usize) -> [(usize, usize); 3] {
    let block_rows = rows.min(backend.block_rows());
    let scratch_rows = match layer.direct_source() {
        Some(_) => 0,
        None => block_rows.min(count_samples_per_chunk(layer, backend)) * layer.positions(),
    };
    let gradient_rows = if layer.is_deterministic() { block_rows } else { rows };
    [
        (rows, layer.output_count()),
        (gradient_rows, layer.output_count()),
        (scratch_rows, layer.fan_in()),
    ]
}

/// Patches are many times the size of their images, so a convolution takes a block in chunks.
pub(super) fn count_samples_per_chunk(layer: &Layer, backend: Backend) -> usize {
    match layer.convolution {
        Some(_) => (backend.block_floats() / (layer.positions() * layer.fan_in())).max(1),
        None => usize::MAX,
    }
}

/// `rows` in consecutive ranges of at most `size`.
pub(super) fn chunk_range(rows: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    let end = rows.end;
    rows.step_by(size).map(move |start| start..end.min(start.saturating_add(size)))
}

impl Tape {
    /// Buffers for `rows` samples.
    pub fn new(network: &Network, rows: usize) -> Result<Self> {
        let (graph, backend, precision) = (network.graph(), network.backend(), network.precision());
        // Thin matrices stay `f32`, since they are small and never reach tensor cores. A convolution's
        // operands must all have one precision.
        let has_convolution = graph.layers.iter().any(|layer| layer.convolution.is_some());
        let allocate = |(rows, cols): (usize, usize)| {
            let precision = if cols > THIN || has_convolution { precision } else { Precision::F32 };
            Matrix::zeros_with_precision(backend, rows, cols, precision)
        };
        let mut tape = Self {
            inputs: graph
                .inputs
                .iter()
                .map(|&width| allocate((rows, width)))
                .collect::<Result<_>>()?,
            outputs: Vec::new(),
            output_gradients: Vec::new(),
            input_scratch: Vec::new(),
            exploration_masks: Vec::new(),
            weight_copies: Vec::new(),
            weight_version: 0,
            block_rows: rows.clamp(1, backend.block_rows()),
        };
        for layer in &graph.layers {
            let [output, gradient, scratch] = compute_shapes(layer, backend, rows);
            // Logits, means and values keep their full precision.
            let is_head = layer.units == UnitKind::Output && layer.convolution.is_none();
            tape.outputs.push(if is_head {
                Matrix::zeros(backend, output.0, output.1)
            } else {
                allocate(output)
            }?);
            tape.output_gradients.push(allocate(gradient)?);
            tape.input_scratch.push(allocate(scratch)?);
            let has_mask = layer.is_stochastic() && layer.exploration_probability < 1.0;
            tape.exploration_masks
                .push(has_mask.then(|| Matrix::zeros(backend, rows, 1)).transpose()?);
            tape.weight_copies.push(WeightCopy::new(layer, backend, precision)?);
        }
        Ok(tape)
    }

    /// The number of floats that [`Tape::new`] would allocate, at most.
    pub fn estimate_float_count(graph: &Graph, backend: Backend, rows: usize) -> f64 {
        let inputs = graph.inputs.iter().map(|&width| (rows, width));
        let layers = graph.layers.iter().flat_map(|layer| compute_shapes(layer, backend, rows));
        inputs.chain(layers).map(|(rows, cols)| rows as f64 * cols as f64).sum()
    }

    /// Brings the copies of the weights up to date.
    #[inline]
    pub(super) fn copy_weights(&mut self, network: &Network) -> Result<()> {
        if std::mem::replace(&mut self.weight_version, network.version) == network.version {
            return Ok(());
        }
        self.weight_copies.iter_mut().zip(network.weights()).try_for_each(|(copy, weights)| {
            match copy {
                WeightCopy::Absent => Ok(()),
                WeightCopy::Plain(copy) => ops::copy(copy.view_mut(), weights.view()),
                WeightCopy::Transposed(copy) => {
                    ops::copy(copy.view_mut().cols(0..weights.shape().0), weights.view().t())
                }
            }
        })
    }

    /// One of the graph's inputs.
    pub fn input(&self, input: usize) -> View<'_> {
        self.inputs[input].view()
    }

    /// One of the graph's inputs, to be filled before a forward pass.
    pub fn input_mut(&mut self, input: usize) -> ViewMut<'_> {
        self.inputs[input].view_mut()
    }

    /// A layer's output.
    pub fn output(&self, layer: usize) -> View<'_> {
        self.outputs[layer].view()
    }

    /// Where the backward pass starts, for a layer that ends a module.
    pub fn seed(&self, layer: usize) -> View<'_> {
        self.output_gradients[layer].view()
    }

    /// Where the backward pass starts, for a layer that ends a module: ∂/∂z for each sample.
    ///
    /// For a stochastic layer this holds its noise before the forward pass, and its score after.
    pub fn seed_mut(&mut self, layer: usize) -> ViewMut<'_> {
        self.output_gradients[layer].view_mut()
    }

    /// [`Tape::seed_mut`] of one layer, and of another if there is one.
    pub(crate) fn seeds_mut(
        &mut self,
        first: usize,
        second: Option<usize>,
    ) -> (ViewMut<'_>, Option<ViewMut<'_>>) {
        let Some(second) = second else { return (self.seed_mut(first), None) };
        let [first, second] =
            self.output_gradients.get_disjoint_mut([first, second]).expect("the layers differ");
        (first.view_mut(), Some(second.view_mut()))
    }

    /// Samples every stochastic layer's noise for these rows.
    pub fn sample_noise(
        &mut self,
        graph: &Graph,
        rows: Range<usize>,
        rng: &mut Stream,
    ) -> Result<()> {
        let layers =
            graph.layers.iter().zip(&mut self.output_gradients).zip(&mut self.exploration_masks);
        for ((layer, noise), mask) in layers.filter(|((layer, _), _)| layer.is_stochastic()) {
            let distribution = match layer.units {
                UnitKind::Gaussian { sigma, .. } => Noise::Normal(sigma.recip()),
                UnitKind::Softmax { .. } => Noise::Gumbel,
                _ => Noise::Uniform,
            };
            ops::fill_noise(noise.rows_mut(rows.clone()), rng.next_u64(), distribution)?;
            if let Some(mask) = mask {
                // With zero noise, every kind of unit takes its mode.
                mask.rows_mut(rows.clone()).write_from_host(|mask| {
                    mask.fill_with(|| {
                        f32::from(rng.random::<f32>() < layer.exploration_probability)
                    })
                })?;
                ops::scale_rows(noise.rows_mut(rows.clone()), mask.rows(rows.clone()))?;
            }
        }
        Ok(())
    }

    /// Multiplies the scores of every stochastic layer by a column of weights for the first samples.
    ///
    /// These weights are all that a module ever learns about the rest of the network.
    pub fn scale_scores(&mut self, graph: &Graph, weights: View) -> Result<()> {
        let layers = graph.layers.iter().zip(&mut self.output_gradients);
        layers.filter(|(layer, _)| layer.is_stochastic()).try_for_each(|(_, scores)| {
            ops::scale_rows(scores.rows_mut(0..weights.shape().0), weights)
        })
    }

    /// Copies what a backward pass reads, for these `rows` of `source`, to the first rows.
    pub(crate) fn copy_rows_from(
        &mut self,
        graph: &Graph,
        source: &Self,
        rows: Range<usize>,
    ) -> Result<()> {
        let scores =
            self.output_gradients.iter_mut().zip(&source.output_gradients).zip(&graph.layers);
        let scores = scores.filter_map(|(pair, layer)| layer.is_stochastic().then_some(pair));
        let activations = self
            .inputs
            .iter_mut()
            .chain(&mut self.outputs)
            .zip(source.inputs.iter().chain(&source.outputs));
        activations.chain(scores).try_for_each(|(own, other)| {
            ops::copy_rows(own.view_mut(), 0, other.view(), rows.start, rows.len())
        })
    }
}
