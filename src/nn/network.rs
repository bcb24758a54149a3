//! A graph with weights, and its forward pass.

use std::{
    ops::Range,
    sync::atomic::{AtomicU64, Ordering},
};

use rand::Rng;

use super::{
    Graph, Input, Layer, Tape, UnitKind,
    tape::{chunk_range, count_samples_per_chunk},
};
use crate::{
    Result,
    error::require,
    ops::{self, Activation, Backend, Matrix, Precision},
    random::{Purpose, create_stream},
};

/// What stochastic layers output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sampling {
    /// A sample, computed from the noise on the tape.
    Sample,
    /// Their mean: f(z) for Gaussian units.
    Mean,
}

/// A graph with a weight matrix for each layer: a row for each input, then one for the bias.
#[derive(Debug)]
pub struct Network {
    graph: Graph,
    weights: Vec<Matrix>,
    backend: Backend,
    precision: Precision,
    /// Identifies the current weights among those of all networks.
    pub(super) version: u64,
}

fn create_version() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl Network {
    /// A network with random weights, the same on every backend.
    pub fn new(graph: Graph, backend: Backend, seed: u64) -> Result<Self> {
        graph.validate()?;
        backend.check_memory(16.0 * graph.weight_count(), "use fewer or narrower layers")?;
        let weights = (0..).zip(&graph.layers).map(|(index, layer)| {
            sample_initial_weights(layer, create_stream(seed, Purpose::Weights, index).next_u64())
        });
        let weights: Vec<_> = weights.collect();
        Self::with_weights(graph, backend, &weights)
    }

    /// A network with the given weights, row by row for each layer.
    pub fn with_weights(graph: Graph, backend: Backend, weights: &[Vec<f32>]) -> Result<Self> {
        graph.validate()?;
        require!(weights.len() == graph.layers.len(), "every layer needs its weights");
        let weights = graph.layers.iter().zip(weights).map(|(layer, values)| {
            let (rows, cols) = (layer.fan_in() + 1, layer.width);
            require!(
                Some(values.len()) == rows.checked_mul(cols),
                "layer `{}` needs {rows} × {cols} weights",
                layer.name
            );
            Matrix::from_values(backend, rows, cols, values)
        });
        let weights = weights.collect::<Result<_>>()?;
        Ok(Self { weights, graph, backend, precision: Precision::F32, version: create_version() })
    }

    /// The layers and their connections.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// Sets the σ of each layer of Gaussian units to `scale` times its σ in `graph`.
    pub fn set_noise_scale(&mut self, graph: &Graph, scale: f32) {
        for (own, other) in self.graph.layers.iter_mut().zip(&graph.layers) {
            if let (UnitKind::Gaussian { sigma, .. }, UnitKind::Gaussian { sigma: base, .. }) =
                (&mut own.units, other.units)
            {
                *sigma = scale * base;
            }
        }
    }

    /// Sets the arithmetic of the products on tapes that are created from now on.
    ///
    /// The weights themselves stay `f32`. [`Backend::Cpu`] has only [`Precision::F32`].
    pub fn set_precision(&mut self, precision: Precision) {
        self.precision = if self.backend == Backend::Cpu { Precision::F32 } else { precision };
    }

    /// The arithmetic of its products.
    pub fn precision(&self) -> Precision {
        self.precision
    }

    /// Where the weights live.
    pub fn backend(&self) -> Backend {
        self.backend
    }

    /// Each layer's weights.
    pub fn weights(&self) -> &[Matrix] {
        &self.weights
    }

    /// Each layer's weights, for an optimizer.
    pub fn weights_mut(&mut self) -> &mut [Matrix] {
        self.version = create_version();
        &mut self.weights
    }

    /// A copy of each layer's weights on the host.
    pub fn weight_values(&self) -> Result<Vec<Vec<f32>>> {
        self.weights.iter().map(Matrix::to_vec).collect()
    }

    /// Zeros in the shape of the weights, for a gradient or an optimizer's state.
    pub fn zeros(&self) -> Result<Vec<Matrix>> {
        self.weights.iter().map(Matrix::zeros_like).collect()
    }

    /// Runs every layer on these samples of the tape.
    pub fn forward(&self, tape: &mut Tape, rows: Range<usize>) -> Result<()> {
        self.forward_layers(tape, rows, &self.all_layers(), Sampling::Sample)
    }

    /// Every layer's index.
    pub fn all_layers(&self) -> Vec<usize> {
        (0..self.weights.len()).collect()
    }

    /// Runs only `layers`. What they read must be among them, or already on the tape.
    pub fn forward_layers(
        &self,
        tape: &mut Tape,
        rows: Range<usize>,
        layers: &[usize],
        sampling: Sampling,
    ) -> Result<()> {
        tape.copy_weights(self)?;
        for block in chunk_range(rows, tape.block_rows) {
            for &index in layers {
                let chunk_size = count_samples_per_chunk(&self.graph.layers[index], self.backend);
                for rows in chunk_range(block.clone(), chunk_size) {
                    self.forward_layer(tape, rows, index, sampling)?;
                }
            }
        }
        Ok(())
    }

    fn forward_layer(
        &self,
        tape: &mut Tape,
        rows: Range<usize>,
        index: usize,
        sampling: Sampling,
    ) -> Result<()> {
        let layer = &self.graph.layers[index];
        let (outputs, later) = tape.outputs.split_at_mut(index);
        let (inputs, scratch) = (&tape.inputs, &mut tape.input_scratch[index]);
        let x = Input { layer, samples: rows.clone(), inputs, outputs, scratch };
        let mut z = later[0].rows_mut(rows.clone());
        x.apply_affine(z.reborrow(), tape.weight_copies[index].select(&self.weights[index]))?;

        let noise = &mut tape.output_gradients[index];
        let is_sampled = sampling == Sampling::Sample;
        match layer.units {
            UnitKind::Gaussian { activation, sigma } if is_sampled => {
                ops::sample_gaussian_units(z, noise.rows_mut(rows.clone()), sigma, activation)?
            }
            UnitKind::Deterministic(activation) | UnitKind::Gaussian { activation, .. } => {
                ops::activate(z, activation)?
            }
            UnitKind::Bernoulli => {
                ops::activate(z.reborrow(), Activation::Tanh)?;
                if is_sampled {
                    ops::sample_bernoulli_units(z, noise.rows_mut(rows.clone()))?;
                }
            }
            UnitKind::Softmax { category_count, temperature } => {
                let group_count = rows.len() * layer.output_count() / category_count;
                let mut z = z.reshape(group_count);
                ops::softmax(z.reborrow(), temperature.recip())?;
                if is_sampled {
                    ops::sample_categorical_units(
                        z,
                        noise.rows_mut(rows.clone()).reshape(group_count),
                        temperature.recip(),
                    )?;
                }
            }
            UnitKind::Output => {}
        }
        match &tape.exploration_masks[index] {
            Some(mask) if is_sampled => {
                ops::scale_rows(noise.rows_mut(rows.clone()), mask.rows(rows))
            }
            _ => Ok(()),
        }
    }
}

/// Orthogonal weights (Saxe et al. 2014), scaled so that a unit's have length `gain`, then the bias.
///
/// A hidden layer with more units than inputs also gets random biases. With none, and with the usual
/// shorter weights, its units would be a few nearly linear functions, which a coagent's noise dominates.
fn sample_initial_weights(layer: &Layer, key: u64) -> Vec<f32> {
    let (rows, cols) = (layer.fan_in(), layer.width);
    let mut values = vec![0.0; (rows + 1) * cols];
    let (weights, bias) = values.split_at_mut(rows * cols);
    if rows > 0 {
        if rows < cols && layer.units != UnitKind::Output {
            ops::fill_normal(bias, !key, 0.5 * layer.init_gain);
        }
        let gain = layer.init_gain * (cols as f32 / rows as f32).sqrt().max(1.0);
        ops::fill_normal(weights, key, 1.0);
        let weights = faer::MatMut::from_row_major_slice_mut(weights, rows, cols);
        let mut tall = if rows < cols { weights.transpose_mut() } else { weights };
        let qr = tall.qr();
        let q = qr.compute_thin_Q();
        for col in 0..q.ncols() {
            // QR's choice of signs would bias the sample.
            let scale = gain.copysign(qr.thin_R()[(col, col)]);
            (0..q.nrows()).for_each(|row| tall[(row, col)] = scale * q[(row, col)]);
        }
    }
    if layer.inputs.len() > 1 {
        // Each source contributes equal variance, or an image's features would dominate the others.
        let mut rest = &mut values[..];
        for width in layer.inputs.iter().map(|source| source.columns.len()) {
            let scale = (rows as f32 / (layer.inputs.len() * width) as f32).sqrt();
            rest.split_off_mut(..width * cols)
                .into_iter()
                .flatten()
                .for_each(|weight| *weight *= scale);
        }
    }
    values
}
