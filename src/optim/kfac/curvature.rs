//! The Kronecker factors of one batch.
//!
//! For a convolution (Grosse and Martens 2016), A is a mean over samples and positions, and G a
//! mean over samples of the sum over positions.

use std::ops::Range;

use crate::{
    Result,
    nn::{Graph, Layer, LayerRows, Network, Tape},
    ops::{self, Backend, Matrix},
};

/// A convolution's A is taken from about this many patches for each sample that is measured.
const PATCHES_PER_SAMPLE: usize = 16;

/// One layer's A and G. Only their lower triangles are used.
#[derive(Debug)]
pub struct Factors {
    /// The diagonal blocks of A. There is one, unless the layer has very many inputs.
    pub inputs: Vec<Matrix>,
    /// G.
    pub outputs: Matrix,
}

/// The sides of a layer's blocks of A, then that of G. A frozen layer needs no factors.
fn compute_sides(layer: &Layer, max_block: usize) -> (impl Iterator<Item = usize> + use<>, usize) {
    let (inputs, outputs) = if layer.frozen { (0, 0) } else { (layer.fan_in() + 1, layer.width) };
    let count = inputs.div_ceil(max_block.max(1));
    ((0..count).map(move |block| (inputs + block) / count), outputs)
}

impl Factors {
    pub(super) fn zeros(layer: &Layer, backend: Backend, max_block: usize) -> Result<Self> {
        let square = |side| Matrix::zeros(backend, side, side);
        let (inputs, outputs) = compute_sides(layer, max_block);
        Ok(Self { inputs: inputs.map(square).collect::<Result<_>>()?, outputs: square(outputs)? })
    }

    pub(super) fn zeros_like(&self) -> Result<Self> {
        let inputs = self.inputs.iter().map(Matrix::zeros_like).collect::<Result<_>>()?;
        Ok(Self { inputs, outputs: self.outputs.zeros_like()? })
    }

    pub(super) fn copy_from(&mut self, other: &Self) -> Result<()> {
        self.matrices_mut()
            .zip(other.matrices())
            .try_for_each(|(own, other)| ops::copy(own.view_mut(), other.view()))
    }

    pub(super) fn matrices(&self) -> impl Iterator<Item = &Matrix> {
        self.inputs.iter().chain([&self.outputs])
    }

    /// The blocks of A, then G.
    pub fn matrices_mut(&mut self) -> impl Iterator<Item = &mut Matrix> {
        self.inputs.iter_mut().chain([&mut self.outputs])
    }

    /// self ← beta·self + alpha·other.
    pub(super) fn axpby(&mut self, beta: f32, other: &Self, alpha: f32) -> Result<()> {
        let mut pairs = self.matrices_mut().zip(other.matrices());
        pairs.try_for_each(|(own, other)| ops::axpby(own.view_mut(), beta, other.view(), alpha))
    }
}

/// Every layer's factors on one batch, or on one part of a batch.
#[derive(Debug)]
pub struct Curvature {
    /// The factors, by layer.
    pub layers: Vec<Factors>,
}

impl Curvature {
    /// Allocates the factors of `network`. `max_block` must be the optimizer's.
    pub fn new(network: &Network, max_block: usize) -> Result<Self> {
        let layers = network
            .graph()
            .layers
            .iter()
            .map(|layer| Factors::zeros(layer, network.backend(), max_block));
        Ok(Self { layers: layers.collect::<Result<_>>()? })
    }

    /// The number of floats that [`Curvature::new`] would allocate.
    pub fn estimate_float_count(graph: &Graph, max_block: usize) -> f64 {
        let sides = graph.layers.iter().flat_map(|layer| {
            let (inputs, outputs) = compute_sides(layer, max_block);
            inputs.chain([outputs])
        });
        sides.map(|side| (side as f64).powi(2)).sum()
    }

    /// Sets the factors to `weight` times their means over these samples.
    ///
    /// The tape's output gradients must be scores of outputs sampled from the model, not gradients of a loss.
    /// For one output read as the mean of a unit Gaussian, a score of one gives the exact G.
    pub fn measure(
        &mut self,
        network: &Network,
        tape: &mut Tape,
        rows: Range<usize>,
        weight: f32,
    ) -> Result<()> {
        let layers = &network.graph().layers;
        for (factors, layer) in self.layers.iter_mut().zip(layers) {
            factors.matrices_mut().try_for_each(|matrix| ops::fill(matrix.view_mut(), 0.0))?;
            if let Some(variance) = layer.score_variance() {
                ops::fill(
                    factors.outputs.view_mut().diagonal(),
                    weight * variance * layer.positions() as f32,
                )?;
            }
        }
        network.backward(
            tape,
            rows.clone(),
            &network.all_layers(),
            |LayerRows { layer, samples, x, g }| {
                let (factors, layer) = (&mut self.layers[layer], &layers[layer]);
                if layer.score_variance().is_none() {
                    ops::add_gram_matrix(
                        factors.outputs.view_mut(),
                        g,
                        weight / rows.len() as f32,
                    )?;
                }
                let positions = layer.positions();
                let patch_sample_count =
                    (rows.len() * PATCHES_PER_SAMPLE).div_ceil(positions).min(rows.len());
                let count = (rows.start + patch_sample_count).clamp(samples.start, samples.end)
                    - samples.start;
                if count == 0 {
                    return Ok(());
                }
                let (x, mut column) = (x.truncate(count).matrix()?, 0);
                for block in &mut factors.inputs {
                    // The last block is one wider than its columns, which adds the bias's ones.
                    let columns = column..layer.fan_in().min(column + block.shape().0);
                    column = columns.end;
                    let x = x.cols(columns);
                    ops::add_gram_matrix(
                        block.view_mut(),
                        x,
                        weight / (patch_sample_count * positions) as f32,
                    )?;
                }
                Ok(())
            },
        )
    }

    /// Adds another partial sum of the same batch.
    pub fn add(&mut self, other: &Self) -> Result<()> {
        self.layers
            .iter_mut()
            .zip(&other.layers)
            .try_for_each(|(own, other)| own.axpby(1.0, other, 1.0))
    }
}
