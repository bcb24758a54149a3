//! Advantages, the scale of rewards, and the gradient of the loss with respect to each sample.

use bytemuck::{Pod, Zeroable};

use super::{ColumnMoments, Input, Output};

/// A spike is the variance beyond this multiple of the previous batch's.
const SPIKE_THRESHOLD_RATIO: f64 = 2.0;
/// A batch takes a full step if its variance is this multiple of the mean spike, which is one
/// spike's size if one batch in this many has a spike.
const FULL_STEP_SPIKE_MULTIPLE: f64 = 16.0;

/// x ↦ (x − offset)·scale.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Transform {
    /// Subtracted first.
    pub offset: f32,
    /// The factor.
    pub scale: f32,
}

/// Ĵ, the estimate of the reward per step (Thomas 2011, equation 3).
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct AverageReward {
    pub is_initialized: u64,
    pub estimate: f64,
}

/// Scales the policy's step in tasks whose failures are rare.
///
/// Normalised advantages weight every batch equally, so the many batches without a failure dominate
/// the gradient. A failure shows as a spike in the advantages' variance. A variance that only
/// fluctuates, or falls as the policy converges, has no spikes and leaves the scale at 1.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct VarianceSpikeTracker {
    pub has_previous: u64,
    pub previous_variance: f64,
    pub mean_spike: f64,
}

/// Generalised advantage estimation (Schulman et al. 2016) for one slot.
///
/// δₜ = (rₜ − offset)·scale + γ·Vₜ₊₁ − Vₜ, and Aₜ = δₜ + γλ·Aₜ₊₁ within an episode. Where
/// `continuation` is 0, `truncation_values` replaces Vₜ₊₁. `values` has one more step than the other
/// columns. An invalid row's advantage is 0.
#[inline(always)]
pub fn compute_gae(
    slot: usize,
    advantages: Output<f32>,
    targets: Output<f32>,
    rewards: Input<f32>,
    continuation: Input<f32>,
    truncation_values: Input<f32>,
    valid: Input<f32>,
    values: Input<f32>,
    reward_transform: Input<Transform>,
    gamma: f32,
    lambda: f32,
) {
    let slot_count = values.rows() - rewards.rows();
    let transform = reward_transform.get(0, 0);
    let mut next_value = values.get(rewards.rows() + slot, 0);
    let mut advantage = 0.0_f32;
    for step in (0..rewards.rows() / slot_count).rev() {
        let row = step * slot_count + slot;
        let value = values.get(row, 0);
        let truncation_value = truncation_values.get(row, 0);
        let reward = (rewards.get(row, 0) - transform.offset) * transform.scale;
        let is_valid = valid.get(row, 0) != 0.0;
        let future = if continuation.get(row, 0) != 0.0 {
            next_value + lambda * advantage
        } else {
            truncation_value
        };
        advantage = reward + gamma * future - value;
        next_value = value;
        let valid_advantage = if is_valid { advantage } else { 0.0 };
        advantages.set(row, 0, valid_advantage);
        targets.set(row, 0, valid_advantage + value);
    }
}

/// Moves the estimate towards the mean of a batch's `rewards`.
pub fn update_average_reward(
    _: usize,
    average: Output<AverageReward>,
    rewards: Input<ColumnMoments>,
    rate: f64,
) {
    let previous = average.get(0, 0);
    let mean = rewards.get(0, 0).mean;
    let estimate = if previous.is_initialized != 0 { previous.estimate } else { mean };
    average.set(
        0,
        0,
        AverageReward { is_initialized: 1, estimate: estimate + rate * (mean - estimate) },
    );
}

/// Rewards lose the average reward, and are divided by the root mean square of the discounted return,
/// so that values are of order one. Its standard deviation would vanish if all episodes were alike.
pub fn compute_reward_transform(
    _: usize,
    out: Output<Transform>,
    returns: Input<ColumnMoments>,
    average: Input<AverageReward>,
    is_normalized: bool,
) {
    let returns = returns.get(0, 0);
    let magnitude = (returns.variance + returns.mean * returns.mean).sqrt();
    let scale = if is_normalized && magnitude > 1e-30 { magnitude.recip() as f32 } else { 1.0 };
    out.set(0, 0, Transform { offset: average.get(0, 0).estimate as f32, scale });
}

pub fn compute_advantage_transform(
    _: usize,
    out: Output<Transform>,
    advantages: Input<ColumnMoments>,
    is_normalized: bool,
) {
    let moments = advantages.get(0, 0);
    let scale = (moments.variance.sqrt() + 1e-8).recip() as f32;
    let identity = Transform { offset: 0.0, scale: 1.0 };
    out.set(
        0,
        0,
        if is_normalized { Transform { offset: moments.mean as f32, scale } } else { identity },
    );
}

/// Includes a batch's advantages in `tracker`, and writes the factor for its step, which is at most 1.
pub fn update_step_scale(
    _: usize,
    step_scale: Output<f64>,
    tracker: Output<VarianceSpikeTracker>,
    advantages: Input<ColumnMoments>,
    decay: f64,
) {
    let state = tracker.get(0, 0);
    let variance = advantages.get(0, 0).variance;
    let spike = if state.has_previous != 0 {
        variance - SPIKE_THRESHOLD_RATIO * state.previous_variance
    } else {
        0.0
    };
    let full_step_variance = FULL_STEP_SPIKE_MULTIPLE * decay * state.mean_spike;
    let mean_spike = decay * state.mean_spike + (1.0 - decay) * spike.max(0.0);
    tracker.set(
        0,
        0,
        VarianceSpikeTracker { has_previous: 1, previous_variance: variance, mean_spike },
    );
    step_scale.set(
        0,
        0,
        if variance < full_step_variance { (variance / full_step_variance).sqrt() } else { 1.0 },
    );
}

/// ∂/∂ log P and ∂/∂V of mean(−Â·log P + vf_coef·(V − target)²), where Â is the transformed advantage.
#[inline(always)]
pub fn compute_loss_gradients(
    row: usize,
    log_prob_gradients: Output<f32>,
    value_gradients: Output<f32>,
    advantages: Input<f32>,
    valid: Input<f32>,
    advantage_transform: Input<Transform>,
    vf_coef: f32,
    sample_count: f32,
) {
    let transform = advantage_transform.get(0, 0);
    let advantage = advantages.get(row, 0);
    let gradient = -(advantage - transform.offset) * transform.scale / sample_count;
    log_prob_gradients.set(row, 0, if valid.get(row, 0) != 0.0 { gradient } else { 0.0 });
    value_gradients.set(row, 0, -2.0 * vf_coef * advantage / sample_count);
}

/// Given log-probabilities in column 0 of `out`, puts the policy loss there, and the advantage and
/// the target in columns 2 and 3.
pub fn assemble_loss_terms(
    row: usize,
    out: Output<f32>,
    log_prob_gradients: Input<f32>,
    advantages: Input<f32>,
    targets: Input<f32>,
) {
    out.set(row, 0, out.get(row, 0) * log_prob_gradients.get(row, 0));
    out.set(row, 2, advantages.get(row, 0));
    out.set(row, 3, targets.get(row, 0));
}
