//! The softmax, and samples from it. Each row is one distribution.

use super::{Domain, ViewMut, launch};
use crate::{Result, kernels};

/// z ← softmax(inverse_temperature·z) on the host. Returns the index of the first mode.
#[inline]
pub fn softmax_row(z: &mut [f32], inverse_temperature: f32) -> usize {
    // SAFETY: the table is used only here, while `z` is borrowed exclusively.
    let table = unsafe { ViewMut::from_slice(z).view().to_table() };
    kernels::apply_softmax(table, 0, 0, table.cols(), inverse_temperature)
}

/// The category whose part of the unit interval contains `uniform`, or `mode` if rounding left none.
#[inline]
pub fn sample_category(probabilities: &mut [f32], uniform: f32, mode: usize) -> usize {
    // SAFETY: the table is used only here, while `probabilities` is borrowed exclusively.
    let table = unsafe { ViewMut::from_slice(probabilities).view().to_table() };
    kernels::sample_categorical(table, 0, 0, table.cols(), uniform, mode)
}

/// z ← softmax(inverse_temperature·z).
pub fn softmax(z: ViewMut, inverse_temperature: f32) -> Result<()> {
    launch(Domain::Rows(z.shape().0), kernels::apply_softmax_to_row, (z, inverse_temperature))
}

/// Samples a one-hot h: given `p` from [`softmax`] and Gumbel `noise`, leaves h in `p` and the
/// score inverse_temperature·(h − p) in `noise`. With zero noise, h is the mode.
pub fn sample_categorical_units(
    p: ViewMut,
    noise: ViewMut,
    inverse_temperature: f32,
) -> Result<()> {
    assert_eq!(p.shape(), noise.shape());
    launch(Domain::Rows(p.shape().0), kernels::sample_one_hot, (p, noise, inverse_temperature))
}
