//! Elementwise operations: each as a scalar function, which the CPU's vector loops share, and as a
//! kernel over chunks.

use super::{
    Activation, CHUNK, Element, Input, Output, approximate_tanh, compute_hazard, locate_chunk, tanh,
};

/// β·y + α·x. With β = 0, `y` does not matter, even if it is NaN.
#[inline(always)]
pub fn compute_axpby(beta: f32, y: f32, alpha: f32, x: f32) -> f32 {
    x.mul_add(alpha, if beta == 0.0 { 0.0 } else { beta * y })
}

#[inline(always)]
pub fn apply_activation(z: f32, activation: Activation) -> f32 {
    match activation {
        Activation::Tanh => tanh(z),
        // Unlike `max`, this propagates NaN.
        Activation::Relu => {
            if z < 0.0 {
                0.0
            } else {
                z
            }
        }
    }
}

/// g·f′(z), given the output y = f(z).
#[inline(always)]
pub fn backpropagate_activation(g: f32, y: f32, activation: Activation) -> f32 {
    match activation {
        Activation::Tanh => g * y.mul_add(-y, 1.0),
        Activation::Relu => {
            if y > 0.0 {
                g
            } else {
                0.0
            }
        }
    }
}

/// z + σε and the score ∂ log P(h)/∂z of h = f(z + σε), given `noise` = ε/σ.
///
/// The score is ε/σ, except where a ReLU is off. No reader of the unit can then tell which ε it
/// drew, so the score is that of being off, ∂ log Φ(−z/σ)/∂z: the same mean, and less variance.
#[inline(always)]
pub fn perturb_unit(z: f32, noise: f32, sigma: f32, activation: Activation) -> [f32; 2] {
    let perturbed = noise.mul_add(sigma * sigma, z);
    if activation != Activation::Relu {
        return [perturbed, noise];
    }
    let off_score = -sigma.recip() * compute_hazard(z * sigma.recip());
    [perturbed, if perturbed > 0.0 { noise } else { off_score }]
}

/// h = ±1 with the given mean, and h − mean, from `noise` uniform on (−1, 1).
#[inline(always)]
pub fn sample_sign(mean: f32, noise: f32) -> [f32; 2] {
    let sample: f32 = if mean > noise { 1.0 } else { -1.0 };
    [sample, sample - mean]
}

pub fn fill_chunk(thread: usize, out: Output<f32>, value: f32) {
    let [row, col] = locate_chunk(thread, out.cols());
    out.store_chunk(row, col, [value; CHUNK]);
}

pub fn copy_chunk(thread: usize, out: Output<f32>, x: Input<f32>) {
    let [row, col] = locate_chunk(thread, out.cols());
    out.store_chunk(row, col, x.load_chunk(row, col));
}

pub fn axpby_chunk(thread: usize, out: Output<f32>, beta: f32, x: Input<f32>, alpha: f32) {
    let [row, col] = locate_chunk(thread, out.cols());
    let mut values = out.load_chunk(row, col);
    let addends = x.load_chunk(row, col);
    for lane in 0..CHUNK {
        values[lane] = compute_axpby(beta, values[lane], alpha, addends[lane]);
    }
    out.store_chunk(row, col, values);
}

pub fn add_row_to_chunk(thread: usize, out: Output<f32>, addends: Input<f32>) {
    let [row, col] = locate_chunk(thread, out.cols());
    let mut values = out.load_chunk(row, col);
    let addends = addends.load_chunk(0, col);
    for lane in 0..CHUNK {
        values[lane] += addends[lane];
    }
    out.store_chunk(row, col, values);
}

pub fn scale_chunk(thread: usize, out: Output<f32>, row_scales: Input<f32>) {
    let [row, col] = locate_chunk(thread, out.cols());
    let mut values = out.load_chunk(row, col);
    for lane in 0..CHUNK {
        values[lane] *= row_scales.get(row, 0);
    }
    out.store_chunk(row, col, values);
}

pub fn activate_chunk(thread: usize, z: Output<f32>, activation: Activation) {
    let [row, col] = locate_chunk(thread, z.cols());
    let mut values = z.load_chunk(row, col);
    for lane in 0..CHUNK {
        values[lane] = if z.is_bf16() && activation == Activation::Tanh {
            approximate_tanh(values[lane])
        } else {
            apply_activation(values[lane], activation)
        };
    }
    z.store_chunk(row, col, values);
}

pub fn backpropagate_chunk(thread: usize, g: Output<f32>, y: Input<f32>, activation: Activation) {
    let [row, col] = locate_chunk(thread, g.cols());
    let mut values = g.load_chunk(row, col);
    let outputs = y.load_chunk(row, col);
    for lane in 0..CHUNK {
        values[lane] = backpropagate_activation(values[lane], outputs[lane], activation);
    }
    g.store_chunk(row, col, values);
}

pub fn perturb_chunk(
    thread: usize,
    z: Output<f32>,
    noise: Output<f32>,
    sigma: f32,
    activation: Activation,
) {
    let [row, col] = locate_chunk(thread, z.cols());
    let mut values = z.load_chunk(row, col);
    let mut scores = noise.load_chunk(row, col);
    for lane in 0..CHUNK {
        let [value, score] = perturb_unit(values[lane], scores[lane], sigma, activation);
        values[lane] = value;
        scores[lane] = score;
    }
    z.store_chunk(row, col, values);
    if activation == Activation::Relu {
        noise.store_chunk(row, col, scores);
    }
}

pub fn sample_sign_chunk(thread: usize, means: Output<f32>, noise: Output<f32>) {
    let [row, col] = locate_chunk(thread, means.cols());
    let mut values = means.load_chunk(row, col);
    let mut scores = noise.load_chunk(row, col);
    for lane in 0..CHUNK {
        let [value, score] = sample_sign(values[lane], scores[lane]);
        values[lane] = value;
        scores[lane] = score;
    }
    means.store_chunk(row, col, values);
    noise.store_chunk(row, col, scores);
}

pub fn add_constant(thread: usize, out: Output<f32>, addend: f32) {
    let [row, col] = [thread / out.cols(), thread % out.cols()];
    out.set(row, col, out.get(row, col) + addend);
}

/// The row offsets are scalars, so a CUDA graph does not freeze them.
pub fn copy_offset_element<T: Element>(
    thread: usize,
    out: Output<T>,
    out_offset: u64,
    x: Input<T>,
    x_offset: u64,
) {
    let [row, col] = [thread / out.cols(), thread % out.cols()];
    out.set(out_offset as usize + row, col, x.get(x_offset as usize + row, col));
}

/// The source of row `row` in a gather: each block of `indices.rows()` rows is one block further on.
#[inline(always)]
pub fn locate_gathered_row(indices: Input<u32>, row: usize) -> usize {
    indices.get(row % indices.rows(), 0) as usize + (row - row % indices.rows())
}

/// Rows whose source is outside `x` are left unchanged.
pub fn gather_element<T: Element>(thread: usize, out: Output<T>, x: Input<T>, indices: Input<u32>) {
    let [row, col] = [thread / out.cols(), thread % out.cols()];
    let source_row = locate_gathered_row(indices, row);
    if source_row < x.rows() {
        out.set(row, col, x.get(source_row, col));
    }
}

/// Rows whose index is outside `out` are skipped.
pub fn scatter_element(row: usize, out: Output<f32>, x: Input<f32>, indices: Input<u32>) {
    let target_row = indices.get(row, 0) as usize;
    if target_row < out.rows() {
        out.set(target_row, 0, x.get(row, 0));
    }
}
