//! Matrix products with a thin operand, and sums over rows.
//!
//! These are bound by memory traffic, and their shapes are not aligned for tensor cores.

use super::{CHUNK, Input, Output, WARP, locate_chunk};

/// The most columns of a thin operand.
pub const THIN: usize = 8;

/// out ← a·b + bias (+ out), for few columns of `a`. `bias` is one row, or absent.
pub fn multiply_thin_input(
    thread: usize,
    out: Output<f32>,
    a: Input<f32>,
    b: Input<f32>,
    bias: Input<f32>,
    is_added: bool,
) {
    let [row, col] = locate_chunk(thread, out.cols());
    let mut sums = bias.load_chunk(0, col);
    if is_added {
        let previous = out.load_chunk(row, col);
        for lane in 0..CHUNK {
            sums[lane] += previous[lane];
        }
    }
    for inner in 0..a.cols() {
        let factor = a.get(row, inner);
        let weights = b.load_chunk(inner, col);
        for lane in 0..CHUNK {
            sums[lane] = factor.mul_add(weights[lane], sums[lane]);
        }
    }
    out.store_chunk(row, col, sums);
}

/// out ← a·b + bias (+ out), for at most `THIN` columns of `out`, with `lane_count` threads a row.
pub fn multiply_thin_output(
    thread: usize,
    out: Output<f32>,
    a: Input<f32>,
    b_transposed: Input<f32>,
    bias: Input<f32>,
    is_added: bool,
    lane_count: usize,
) {
    let [row, lane] = [thread / lane_count, thread % lane_count];
    let mut sums = [0.0_f32; THIN];
    for inner in (lane * CHUNK..a.cols()).step_by(lane_count * CHUNK) {
        let factors = a.load_chunk(row, inner);
        for col in 0..THIN {
            if col < out.cols() {
                let weights = b_transposed.load_chunk(col, inner);
                for index in 0..CHUNK {
                    sums[col] = factors[index].mul_add(weights[index], sums[col]);
                }
            }
        }
    }
    for col in 0..THIN {
        if col < out.cols() {
            if lane == 0 && bias.cols() > 0 {
                sums[col] += bias.get(0, col);
            }
            if lane == 0 && is_added {
                sums[col] += out.get(row, col);
            }
            out.set_lane_sum(lane, lane_count, row, col, sums[col]);
        }
    }
}

/// Partial sums of [thin 1]ᵀ·wide: row p of `partials` covers every `partials.rows()`-th row from p.
///
/// It holds the rows of the result one after another, each padded to whole chunks. The row for the
/// column of ones is written only if the output has a row for it.
pub fn accumulate_outer_products(
    thread: usize,
    partials: Output<f32>,
    thin: Input<f32>,
    wide: Input<f32>,
) {
    let [partial, col] = locate_chunk(thread, wide.cols());
    let mut products = [[0.0_f32; CHUNK]; THIN];
    let mut sums = [0.0_f32; CHUNK];
    for row in (partial..wide.rows()).step_by(partials.rows()) {
        let values = wide.load_chunk(row, col);
        let factors = thin.load_chunk(row, 0);
        for lane in 0..CHUNK {
            sums[lane] += values[lane];
            for index in 0..THIN {
                products[index][lane] = factors[index].mul_add(values[lane], products[index][lane]);
            }
        }
    }
    let padded_width = wide.cols().div_ceil(CHUNK) * CHUNK;
    for index in 0..THIN {
        if index < thin.cols() {
            partials.store_chunk(partial, index * padded_width + col, products[index]);
        }
    }
    if thin.cols() * padded_width < partials.cols() {
        partials.store_chunk(partial, thin.cols() * padded_width + col, sums);
    }
}

/// Partial sums of Σ aᵢbᵢ over two single rows, with a warp for each row of `partials`.
pub fn accumulate_inner_product(
    thread: usize,
    partials: Output<f32>,
    a: Input<f32>,
    b: Input<f32>,
) {
    let mut sum = 0.0_f32;
    for index in (thread..a.cols()).step_by(partials.rows() * WARP) {
        sum = a.get(0, index).mul_add(b.get(0, index), sum);
    }
    partials.set_lane_sum(thread % WARP, WARP, thread / WARP, 0, sum);
}

/// out ← scale·Σ partials (+ out), with a warp for each element. A row of `partials` holds the rows
/// of `out` one after another, each padded to whole chunks.
pub fn sum_partials(
    thread: usize,
    out: Output<f32>,
    partials: Input<f32>,
    scale: f32,
    is_added: bool,
) {
    let [element, lane] = [thread / WARP, thread % WARP];
    let [row, col] = [element / out.cols(), element % out.cols()];
    let mut sum = 0.0_f32;
    for partial in (lane..partials.rows()).step_by(WARP) {
        sum += partials.get(partial, row * out.cols().div_ceil(CHUNK) * CHUNK + col);
    }
    let previous = if lane == 0 && is_added { out.get(row, col) } else { 0.0 };
    out.set_lane_sum(lane, WARP, row, col, scale * sum + previous);
}
