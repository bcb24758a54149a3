//! One layer's running factors, their damped inverses, and its natural gradient.

use serde::{Deserialize, Serialize};

use super::{Factors, Settings};
use crate::{
    Result,
    nn::Layer,
    ops::{self, Backend, Matrix, Write},
};

/// A block's counters, and its factors' magnitudes when they were last inverted.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct FactorStats {
    /// Measurements in the running factors.
    pub measurements: u64,
    /// Inversions that failed, retries included.
    pub failures: u64,
    /// The mean eigenvalue of A.
    pub input_scale: f64,
    /// The mean eigenvalue of G.
    pub output_scale: f64,
}

/// One layer's part of the optimizer.
#[derive(Debug)]
pub struct Block {
    pub(super) running: Factors,
    pub(super) inverse: Factors,
    /// ∇W·G⁻¹.
    scratch: Matrix,
    pub(super) natural_gradient: Matrix,
    pub(super) momentum_buffer: Matrix,
    /// Its counters.
    pub stats: FactorStats,
}

impl Block {
    /// How many copies of its factors a block holds while it inverts them.
    pub const FACTOR_COPY_COUNT: f64 = 5.0;

    pub(super) fn new(layer: &Layer, backend: Backend, max_block: usize) -> Result<Self> {
        let mut inverse = Factors::zeros(layer, backend, max_block)?;
        inverse
            .matrices_mut()
            .try_for_each(|matrix| ops::fill(matrix.view_mut().diagonal(), 1.0))?;
        let natural_gradient = Matrix::zeros(backend, layer.fan_in() + 1, layer.width)?;
        Ok(Self {
            running: inverse.zeros_like()?,
            inverse,
            scratch: natural_gradient.zeros_like()?,
            momentum_buffer: natural_gradient.zeros_like()?,
            natural_gradient,
            stats: FactorStats::default(),
        })
    }

    /// The running means of A and G.
    pub fn factors(&self) -> &Factors {
        &self.running
    }

    /// A⁻¹·∇W·G⁻¹ for the last step's gradient.
    pub fn natural_gradient(&self) -> &Matrix {
        &self.natural_gradient
    }

    /// Whether the next measurement is followed by an inversion.
    pub(super) fn is_refresh_due(&self, settings: &Settings) -> bool {
        !self.running.inputs.is_empty()
            && self.stats.measurements.is_multiple_of(settings.refresh_every)
    }

    pub(super) fn add_measurement(&mut self, batch: &Factors, settings: &Settings) -> Result<()> {
        if batch.inputs.is_empty() {
            return Ok(());
        }
        self.stats.measurements = self.stats.measurements.saturating_add(1);
        // The weight that makes the running mean debiased. It is one at first.
        let weight =
            (1.0 - settings.decay) / (1.0 - settings.decay.powf(self.stats.measurements as f64));
        self.running.axpby(1.0 - weight as f32, batch, weight as f32)
    }

    pub(super) fn precondition(&mut self, gradient: &Matrix) -> Result<()> {
        ops::matmul(
            self.scratch.view_mut(),
            gradient.view(),
            self.inverse.outputs.view(),
            Write::Replace,
        )?;
        let mut first_row = 0;
        for inverse in &self.inverse.inputs {
            let rows = first_row..first_row + inverse.shape().0;
            first_row = rows.end;
            ops::matmul(
                self.natural_gradient.rows_mut(rows.clone()),
                inverse.view(),
                self.scratch.rows(rows),
                Write::Replace,
            )?;
        }
        Ok(())
    }
}
