//! The distribution of an action: a softmax for each discrete component and a Gaussian for each
//! continuous one.
//!
//! A head's `samples` have a row for each sample, with all that gradients and curvature need. First
//! comes a column for each output: a category's probability, or the standard normal ε that was added
//! to a mean. Then comes each component's selected category, and last a flag that is 1 if the action
//! was sampled and 0 if it is the mode.

use bytemuck::{Pod, Zeroable};

use super::{
    CHUNK, Generator, Input, Output, PI, create_idle_generator, is_valid_row, locate_chunk,
    to_indicator,
};

/// Outside this range of log σ, 1/σ² or σ overflows the later arithmetic.
const MIN_LOG_STD: f32 = -12.0;
const MAX_LOG_STD: f32 = 4.0;

/// One value of an action.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct ActionComponent {
    /// Its first logit or its mean, among the head's outputs.
    pub column: u32,
    /// Zero for a continuous component.
    pub category_count: u32,
    /// Its first entry in an action mask, or its index among the standard deviations.
    pub parameter_index: u32,
    pub action_index: u32,
    /// The action is offset + scale·x, clipped to [low, high], where x is the category or the sample.
    pub offset: f32,
    pub scale: f32,
    pub low: f32,
    pub high: f32,
}

/// −p ln p, which is zero for a masked category.
#[inline(always)]
fn compute_entropy_term(p: f32) -> f32 {
    if p > 0.0 { -p * p.ln() } else { 0.0 }
}

#[inline(always)]
fn compute_categorical_entropy(samples: Input<f32>, row: usize, component: ActionComponent) -> f32 {
    let mut entropy = 0.0_f32;
    for col in component.column as usize..(component.column + component.category_count) as usize {
        entropy += compute_entropy_term(samples.get(row, col));
    }
    entropy
}

/// Replaces `count` logits z from column `first` by softmax(inverse_temperature·z), and returns the
/// index of the first largest.
#[inline(always)]
pub fn apply_softmax(
    table: Output<f32>,
    row: usize,
    first: usize,
    count: usize,
    inverse_temperature: f32,
) -> usize {
    let mut mode = 0_usize;
    let mut largest = f32::NEG_INFINITY;
    for index in 0..count {
        let logit = table.get(row, first + index);
        if logit > largest {
            mode = index;
            largest = logit;
        }
    }
    let mut total = 0.0_f32;
    for col in first..first + count {
        let weight = (inverse_temperature * (table.get(row, col) - largest)).exp();
        table.set(row, col, weight);
        total += weight;
    }
    for col in first..first + count {
        table.set(row, col, table.get(row, col) / total);
    }
    mode
}

/// The category whose part of the unit interval contains `uniform`, or `mode` if rounding left none.
#[inline(always)]
pub fn sample_categorical(
    probabilities: Output<f32>,
    row: usize,
    first: usize,
    count: usize,
    uniform: f32,
    mode: usize,
) -> usize {
    // Counting, unlike searching, has no branch to mispredict.
    let mut category = 0_usize;
    let mut total = 0.0_f32;
    for col in first..first + count {
        total += probabilities.get(row, col);
        category += (total <= uniform) as usize;
    }
    if category < count { category } else { mode }
}

/// z ← softmax(inverse_temperature·z), for a group of hidden units.
pub fn apply_softmax_to_row(row: usize, z: Output<f32>, inverse_temperature: f32) {
    apply_softmax(z, row, 0, z.cols(), inverse_temperature);
}

/// Given probabilities p and Gumbel `noise`, leaves a one-hot sample h in `probabilities` and the
/// score inverse_temperature·(h − p) in `noise`. With zero noise, h is the mode.
pub fn sample_one_hot(
    row: usize,
    probabilities: Output<f32>,
    noise: Output<f32>,
    inverse_temperature: f32,
) {
    let mut selected = 0_usize;
    let mut largest = f32::NEG_INFINITY;
    for col in 0..noise.cols() {
        let perturbed = probabilities.get(row, col).ln() + noise.get(row, col);
        if perturbed > largest {
            selected = col;
            largest = perturbed;
        }
    }
    for col in 0..noise.cols() {
        let sample = to_indicator(col == selected);
        noise.set(row, col, inverse_temperature * (sample - probabilities.get(row, col)));
        probabilities.set(row, col, sample);
    }
}

pub fn compute_action_std(index: usize, std: Output<f32>, log_std: Input<f32>) {
    std.set(0, index, log_std.get(0, index).clamp(MIN_LOG_STD, MAX_LOG_STD).exp());
}

/// Selects one head's values of an action: sampled from `generators`, or the mode if that is absent.
///
/// The action is clipped to its bounds, and the record in `samples` is not.
#[inline(always)]
pub fn select_action(
    row: usize,
    actions: Output<f32>,
    samples: Output<f32>,
    generators: Output<Generator>,
    outputs: Input<f32>,
    masks: Input<u8>,
    components: Input<ActionComponent>,
    std: Input<f32>,
    ziggurat: Input<f64>,
    inverse_temperature: f32,
    exploration_probability: f32,
) {
    let mut generator =
        if generators.cols() > 0 { generators.get(row, 0) } else { create_idle_generator() };
    let is_sampled = generators.cols() > 0
        && (exploration_probability >= 1.0
            || generator.sample_unit_f32() < exploration_probability);
    samples.set(row, samples.cols() - 1, to_indicator(is_sampled));
    for index in 0..components.cols() {
        let component = components.get(0, index);
        let [first, count] = [component.column as usize, component.category_count as usize];
        let value = if count > 0 || std.cols() == 0 {
            for category in 0..count {
                let is_allowed = masks.cols() == 0
                    || masks.get(row, component.parameter_index as usize + category) != 0;
                let logit = outputs.get(row, first + category);
                samples.set(
                    row,
                    first + category,
                    if is_allowed { logit } else { f32::NEG_INFINITY },
                );
            }
            let mut category = apply_softmax(samples, row, first, count, inverse_temperature);
            if is_sampled {
                category = sample_categorical(
                    samples,
                    row,
                    first,
                    count,
                    generator.sample_unit_f32(),
                    category,
                );
            }
            samples.set(row, outputs.cols() + index, category as u32 as f32);
            category as u32 as f32
        } else {
            let noise = if is_sampled { generator.sample_normal(ziggurat) as f32 } else { 0.0 };
            samples.set(row, first, noise);
            outputs.get(row, first) + std.get(0, component.parameter_index as usize) * noise
        };
        let action =
            (component.offset + component.scale * value).max(component.low).min(component.high);
        actions.set(row, component.action_index as usize, action);
    }
    if generators.cols() > 0 {
        generators.set(row, 0, generator);
    }
}

/// Writes the gradient of weight·log π + entropy_weight·H with respect to the head's outputs and
/// log σ. It is zero for a greedy or invalid row. Absent `weights` are 1.
#[inline(always)]
pub fn compute_head_gradient(
    row: usize,
    output_gradients: Output<f32>,
    log_std_gradients: Output<f32>,
    samples: Input<f32>,
    components: Input<ActionComponent>,
    std: Input<f32>,
    weights: Input<f32>,
    valid: Input<f32>,
    inverse_temperature: f32,
    entropy_weight: f32,
) {
    if samples.get(row, samples.cols() - 1) == 0.0 || !is_valid_row(valid, row) {
        for col in 0..output_gradients.cols() {
            output_gradients.set(row, col, 0.0);
        }
        for col in 0..log_std_gradients.cols() {
            log_std_gradients.set(row, col, 0.0);
        }
        return;
    }
    let weight = if weights.cols() > 0 { weights.get(row, 0) } else { 1.0 };
    for index in 0..components.cols() {
        let component = components.get(0, index);
        let first = component.column as usize;
        if component.category_count == 0 {
            let noise = samples.get(row, first);
            let std_index = component.parameter_index as usize;
            output_gradients.set(row, first, weight * noise / std.get(0, std_index));
            log_std_gradients.set(row, std_index, weight * (noise * noise - 1.0) + entropy_weight);
            continue;
        }
        let [weight, entropy_weight] =
            [inverse_temperature * weight, inverse_temperature * entropy_weight];
        let selected = samples.get(row, output_gradients.cols() + index) as u32 as usize;
        let entropy = if entropy_weight == 0.0 {
            0.0
        } else {
            compute_categorical_entropy(samples, row, component)
        };
        for category in 0..component.category_count as usize {
            let p = samples.get(row, first + category);
            // ∂H/∂logit = −p·(ln p + H)
            let gradient = if entropy_weight == 0.0 {
                -weight * p
            } else {
                entropy_weight * (compute_entropy_term(p) - p * entropy) - weight * p
            };
            output_gradients.set(
                row,
                first + category,
                if category == selected { gradient + weight } else { gradient },
            );
        }
    }
}

/// Writes the lower triangle of `weight` times the exact Fisher matrix of a head's outputs, averaged
/// over the rows of `samples`: diag(p) − ppᵀ for a softmax, and 1/σ² for a mean.
///
/// `component_indices` gives each output's component.
#[inline(always)]
pub fn compute_head_fisher_chunk(
    thread: usize,
    fisher: Output<f32>,
    samples: Input<f32>,
    components: Input<ActionComponent>,
    component_indices: Input<u32>,
    std: Input<f32>,
    weight: f32,
    inverse_temperature: f32,
) {
    let [output, col] = locate_chunk(thread, fisher.cols());
    let component = components.get(0, component_indices.get(0, output) as usize);
    let first = component.column as usize;
    let mut sums = [0.0_f32; CHUNK];
    let mut diagonal = 0.0_f32;
    if component.category_count == 0 {
        let sigma = std.get(0, component.parameter_index as usize);
        diagonal = weight / (sigma * sigma);
    } else if col <= output && col + CHUNK > first {
        let row_weight =
            weight * (inverse_temperature * inverse_temperature) / samples.rows() as f32;
        for row in (0..samples.rows()).step_by(1) {
            let p = samples.get(row, output);
            let others = samples.load_chunk(row, col);
            for lane in 0..CHUNK {
                sums[lane] -= row_weight * p * others[lane];
            }
            diagonal = diagonal - row_weight * p * p + row_weight * p;
        }
    }
    for lane in 0..CHUNK {
        if col + lane == output {
            sums[lane] = diagonal;
        } else if col + lane < first || col + lane > output {
            sums[lane] = 0.0;
        }
    }
    fisher.store_chunk(output, col, sums);
}

/// Adds a head's log-probability of the unclipped action, and its entropy, to the two columns of `out`.
pub fn add_log_probability_and_entropy(
    row: usize,
    out: Output<f32>,
    samples: Input<f32>,
    components: Input<ActionComponent>,
    std: Input<f32>,
) {
    let output_count = samples.cols() - components.cols() - 1;
    let mut totals = [out.get(row, 0), out.get(row, 1)];
    for index in 0..components.cols() {
        let component = components.get(0, index);
        let first = component.column as usize;
        if component.category_count == 0 {
            let noise = samples.get(row, first);
            let log_normalizer =
                (std.get(0, component.parameter_index as usize) * (2.0 * PI as f32).sqrt()).ln();
            totals = [
                totals[0] - 0.5 * noise * noise - log_normalizer,
                totals[1] + 0.5 + log_normalizer,
            ];
        } else {
            let selected = samples.get(row, output_count + index) as u32 as usize;
            let entropy = compute_categorical_entropy(samples, row, component);
            totals = [totals[0] + samples.get(row, first + selected).ln(), totals[1] + entropy];
        }
    }
    out.set(row, 0, totals[0]);
    out.set(row, 1, totals[1]);
}
