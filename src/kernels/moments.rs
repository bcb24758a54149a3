//! The mean and variance of each column of a matrix.
//!
//! `valid` is a column that is zero for rows to leave out, or is absent.

use bytemuck::{Pod, Zeroable};

use super::{Input, Output, WARP};

/// The moments of one column.
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct ColumnMoments {
    /// The number of values.
    pub count: u64,
    /// Their mean.
    pub mean: f64,
    /// Their variance.
    pub variance: f64,
}

impl ColumnMoments {
    /// Includes the values of `other` (Chan, Golub and LeVeque 1979).
    pub fn merge(&mut self, other: ColumnMoments) {
        self.count = self.count.saturating_add(other.count);
        let weight = other.count as f64 / self.count.max(1) as f64;
        let difference = other.mean - self.mean;
        self.variance +=
            weight * (other.variance - self.variance + (1.0 - weight) * difference * difference);
        self.mean += weight * difference;
    }
}

#[inline(always)]
pub fn is_valid_row(valid: Input<f32>, row: usize) -> bool {
    valid.cols() == 0 || valid.get(row, 0) != 0.0
}

/// The first valid value. Sums are taken about it, so that a constant column has zero variance.
#[inline(always)]
fn find_origin(values: Input<f32>, valid: Input<f32>, col: usize) -> f64 {
    for row in 0..values.rows() {
        if is_valid_row(valid, row) {
            return values.get(row, col) as f64;
        }
    }
    0.0
}

/// The count, sum and sum of squares about the origin, over every `row_step`-th row.
#[inline(always)]
fn sum_deviations(
    values: Input<f32>,
    valid: Input<f32>,
    col: usize,
    first_row: usize,
    row_step: usize,
) -> [f64; 3] {
    let origin = find_origin(values, valid, col);
    let mut sums = [0.0_f64; 3];
    for row in (first_row..values.rows()).step_by(row_step) {
        let deviation = values.get(row, col) as f64 - origin;
        if is_valid_row(valid, row) {
            sums = [sums[0] + 1.0, sums[1] + deviation, sums[2] + deviation * deviation];
        }
    }
    sums
}

#[inline(always)]
fn convert_sums(origin: f64, sums: [f64; 3]) -> ColumnMoments {
    let count = sums[0].max(1.0);
    let shift = sums[1] / count;
    let variance = (sums[2] / count - shift * shift).max(0.0);
    ColumnMoments { count: sums[0] as u64, mean: origin + shift, variance }
}

/// A whole column in one thread.
#[inline(always)]
pub fn compute_column_moments(
    col: usize,
    out: Output<ColumnMoments>,
    values: Input<f32>,
    valid: Input<f32>,
) {
    out.set(
        col,
        0,
        convert_sums(find_origin(values, valid, col), sum_deviations(values, valid, col, 0, 1)),
    );
}

/// The first of three stages: a warp for each column and each row of `partials`.
pub fn accumulate_moments(
    thread: usize,
    partials: Output<f64>,
    values: Input<f32>,
    valid: Input<f32>,
) {
    let [warp, lane] = [thread / WARP, thread % WARP];
    let [partial, col] = [warp / values.cols(), warp % values.cols()];
    let sums = sum_deviations(values, valid, col, partial * WARP + lane, partials.rows() * WARP);
    for index in 0..3 {
        partials.set_lane_sum(lane, WARP, partial, 3 * col + index, sums[index]);
    }
}

/// The second: a warp for each column of `partials`.
pub fn sum_moment_partials(thread: usize, sums: Output<f64>, partials: Input<f64>) {
    let [col, lane] = [thread / WARP, thread % WARP];
    let mut sum = 0.0_f64;
    for partial in (lane..partials.rows()).step_by(WARP) {
        sum += partials.get(partial, col);
    }
    sums.set_lane_sum(lane, WARP, col / 3, col % 3, sum);
}

/// The third.
pub fn finish_moments(
    col: usize,
    out: Output<ColumnMoments>,
    sums: Input<f64>,
    values: Input<f32>,
    valid: Input<f32>,
) {
    let sums = [sums.get(col, 0), sums.get(col, 1), sums.get(col, 2)];
    out.set(col, 0, convert_sums(find_origin(values, valid, col), sums));
}

/// total ← total ∪ other. With `is_first`, the previous total is discarded.
pub fn merge_moments(
    col: usize,
    total: Output<ColumnMoments>,
    other: Input<ColumnMoments>,
    is_first: bool,
) {
    let mut merged = if is_first {
        ColumnMoments { count: 0, mean: 0.0, variance: 0.0 }
    } else {
        total.get(col, 0)
    };
    merged.merge(other.get(col, 0));
    total.set(col, 0, merged);
}
