//! The optimizers' steps. Their sizes are computed where the gradient is, and never visit the host.
//!
//! `fault` is zero, or one more than the index of the first group whose gradient was not finite.
//! While it is set, every step is skipped.

use bytemuck::{Pod, Zeroable};

use super::{CHUNK, Input, Output, compute_axpby, locate_chunk};

/// One group's last step.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct GroupStep {
    /// vᵀg for the natural gradient v, or gᵀg.
    pub inner_product: f64,
    /// The multiple of the natural gradient.
    pub scale: f64,
    /// The KL budget or the learning rate, after the step scale.
    pub limit: f64,
}

/// m ← mean_decay·m + mean_weight·g, s ← square_decay·s + square_weight·g², and then either
/// w ← w − rate·m or w ← w − rate·direction/(√s + ε).
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct StepCoefficients {
    pub is_enabled: u32,
    pub mean_decay: f32,
    pub mean_weight: f32,
    pub square_decay: f32,
    pub square_weight: f32,
    pub rate: f32,
    pub epsilon: f32,
}

/// What the host knows about one layer's first-order step.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct FirstOrderConstants {
    pub learning_rate: f64,
    pub max_grad_norm: f64,
    pub mean_decay: f64,
    pub mean_weight: f64,
    pub square_decay: f64,
    /// The divisors that debias the mean, and the root of the mean square.
    pub mean_debias: f64,
    pub root_debias: f64,
    pub epsilon: f64,
}

/// Sums the inner products of a group's layers, and sets `fault` if that is not finite.
pub fn sum_group_products(
    _: usize,
    step: Output<GroupStep>,
    fault: Output<u32>,
    products: Input<f32>,
    group_index: u32,
) {
    let mut inner_product = 0.0_f64;
    for layer in 0..products.rows() {
        inner_product += products.get(layer, 0) as f64;
    }
    step.set(0, 0, GroupStep { inner_product, scale: 0.0, limit: 0.0 });
    if !inner_product.is_finite() && fault.get(0, 0) == 0 {
        fault.set(0, 0, group_index + 1);
    }
}

/// An absent `step_scale` is 1.
fn read_step_scale(step_scale: Input<f64>) -> f64 {
    if step_scale.cols() > 0 { step_scale.get(0, 0) } else { 1.0 }
}

/// Scales the step v = F⁻¹g to the trust region.
///
/// KL ≈ ½ η² vᵀFv = ½ η² vᵀg, so η = min(η_max, √(2·kl_budget / vᵀg)). Wu et al. (2017).
pub fn plan_natural_step(
    _: usize,
    coefficients: Output<StepCoefficients>,
    step: Output<GroupStep>,
    fault: Input<u32>,
    step_scale: Input<f64>,
    kl_budget: f64,
    max_step: f64,
    momentum: f64,
) {
    let step_scale = read_step_scale(step_scale);
    let limit = kl_budget * (step_scale * step_scale);
    let inner_product = step.get(0, 0).inner_product;
    let scale = if inner_product > 0.0 {
        (2.0 * limit / inner_product).sqrt().min(max_step * step_scale)
    } else {
        0.0
    };
    step.set(0, 0, GroupStep { inner_product, scale, limit });
    coefficients.set(
        0,
        0,
        StepCoefficients {
            is_enabled: (fault.get(0, 0) == 0) as u32,
            mean_decay: momentum as f32,
            mean_weight: ((1.0 - momentum) * scale) as f32,
            square_decay: 0.0,
            square_weight: 0.0,
            rate: 1.0,
            epsilon: 0.0,
        },
    );
}

/// The clipped gradient is never formed: the clip factor goes into the coefficients.
pub fn plan_first_order_step(
    _: usize,
    coefficients: Output<StepCoefficients>,
    step: Output<GroupStep>,
    fault: Input<u32>,
    step_scale: Input<f64>,
    constants: FirstOrderConstants,
    has_mean: bool,
) {
    let inner_product = step.get(0, 0).inner_product;
    let clip = (constants.max_grad_norm / inner_product.sqrt()).min(1.0);
    let limit = constants.learning_rate * read_step_scale(step_scale);
    let rate = if has_mean { limit / constants.mean_debias } else { limit * clip };
    step.set(0, 0, GroupStep { inner_product, scale: clip, limit });
    coefficients.set(
        0,
        0,
        StepCoefficients {
            is_enabled: (fault.get(0, 0) == 0) as u32,
            mean_decay: constants.mean_decay as f32,
            mean_weight: (constants.mean_weight * clip) as f32,
            square_decay: constants.square_decay as f32,
            square_weight: ((1.0 - constants.square_decay) * clip * clip) as f32,
            rate: (rate * constants.root_debias) as f32,
            epsilon: (constants.epsilon * constants.root_debias) as f32,
        },
    );
}

#[inline(always)]
pub fn update_mean(mean: f32, gradient: f32, step: StepCoefficients) -> f32 {
    compute_axpby(step.mean_decay, mean, step.mean_weight, gradient)
}

/// The new weight and mean square. Without a mean square, the weight moves along `direction`.
#[inline(always)]
pub fn descend(
    weight: f32,
    square: f32,
    gradient: f32,
    direction: f32,
    step: StepCoefficients,
    is_adaptive: bool,
) -> [f32; 2] {
    if !is_adaptive {
        return [direction.mul_add(-step.rate, weight), square];
    }
    let square = (step.square_weight * gradient).mul_add(gradient, step.square_decay * square);
    [weight - step.rate * direction / (square.sqrt() + step.epsilon), square]
}

/// `means` or `squares` may be absent.
pub fn step_chunk(
    thread: usize,
    weights: Output<f32>,
    means: Output<f32>,
    squares: Output<f32>,
    gradient: Input<f32>,
    coefficients: Input<StepCoefficients>,
) {
    let step = coefficients.get(0, 0);
    if step.is_enabled == 0 {
        return;
    }
    let [row, col] = locate_chunk(thread, weights.cols());
    let gradients = gradient.load_chunk(row, col);
    let mut weight_values = weights.load_chunk(row, col);
    let mut directions = means.load_chunk(row, col);
    let mut square_values = squares.load_chunk(row, col);
    for lane in 0..CHUNK {
        directions[lane] = if means.cols() > 0 {
            update_mean(directions[lane], gradients[lane], step)
        } else {
            gradients[lane]
        };
        let [weight, square] = descend(
            weight_values[lane],
            square_values[lane],
            gradients[lane],
            directions[lane],
            step,
            squares.cols() > 0,
        );
        weight_values[lane] = weight;
        square_values[lane] = square;
    }
    weights.store_chunk(row, col, weight_values);
    means.store_chunk(row, col, directions);
    squares.store_chunk(row, col, square_values);
}
