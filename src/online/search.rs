//! Searches α, β, c, τ12 and τ3 for the best mean return over a lifetime.
//!
//! The paper evaluated a grid of 202,300 candidates. The cross-entropy method in log space needs a
//! few hundred. Each candidate is evaluated on separate lifetimes, which no report reuses.

use rand::RngExt;
use rand_distr::StandardNormal;
use rayon::prelude::*;

use super::{
    Algorithm,
    gridworld::{Hyperparameters, Parameters},
};
use crate::{
    random::{Purpose, create_stream},
    report::statistics::compute_mean,
};

const GENERATION_COUNT: usize = 16;
const POPULATION_SIZE: usize = 48;
const ELITE_COUNT: usize = 10;
/// The lifetimes for each candidate increase to the paper's number over the generations.
const MAX_LIFETIMES: usize = 300;
/// The bounds of α, β, c, τ12 and τ3.
const BOUNDS: [(f64, f64); 5] =
    [(0.02, 1.0), (0.001, 3.0), (1e-6, 0.3), (0.003, 5.0), (0.03, 10.0)];
/// The return assigned to an outlier, whose actual return is below −200 but is not measured.
/// Reports exclude outliers, so the search must be penalized for them.
const OUTLIER_RETURN: f64 = -1000.0;
/// Reports use lifetime indices that start at zero.
const FIRST_LIFETIME_INDEX: u64 = 1 << 48;

/// Searches for `algorithm`'s hyperparameters. All other values come from `base_parameters`.
pub fn search_hyperparameters(
    base_parameters: &Parameters,
    algorithm: Algorithm,
    seed: u64,
) -> Hyperparameters {
    let bounds = BOUNDS.map(|(low, high)| (low.ln(), high.ln()));
    let mut log_mean = bounds.map(|(low, high)| 0.5 * (low + high));
    let mut log_std = bounds.map(|(low, high)| 0.3 * (high - low));
    let mut rng = create_stream(seed, Purpose::Study, u64::MAX);
    for generation in 0..GENERATION_COUNT {
        let lifetime_count =
            (MAX_LIFETIMES * (generation + 1).pow(2) / GENERATION_COUNT.pow(2)).max(16);
        let mut sample_log_value = |i: usize| {
            (log_mean[i] + log_std[i] * rng.sample::<f64, _>(StandardNormal))
                .clamp(bounds[i].0, bounds[i].1)
        };
        let candidates: Vec<[f64; 5]> =
            (0..POPULATION_SIZE).map(|_| std::array::from_fn(&mut sample_log_value)).collect();
        let scored = candidates.into_par_iter().enumerate().map(|(index, log_values)| {
            let parameters = Parameters {
                settings: [(algorithm, round_hyperparameters(log_values))].into(),
                ..base_parameters.clone()
            };
            let first_index = FIRST_LIFETIME_INDEX
                + ((generation * POPULATION_SIZE + index) * MAX_LIFETIMES) as u64;
            let returns = (first_index..)
                .take(lifetime_count)
                .map(|index| parameters.run_lifetime(algorithm, seed, index));
            (compute_mean(returns.map(|mean| mean.unwrap_or(OUTLIER_RETURN))), log_values)
        });
        let mut scored: Vec<_> = scored.collect();
        scored.sort_by(|a, b| b.0.total_cmp(&a.0));
        for i in 0..log_mean.len() {
            // Deviations from the previous mean keep the distribution wide while the mean is
            // moving.
            let elite = || scored[..ELITE_COUNT].iter().map(|(_, log_values)| log_values[i]);
            log_std[i] = 0.5
                * (log_std[i]
                    + compute_mean(elite().map(|log| (log - log_mean[i]).powi(2))).sqrt());
            log_mean[i] = compute_mean(elite());
        }
    }
    round_hyperparameters(log_mean)
}

/// Exponentiates `log_values` and rounds to three significant digits, so that the printed values
/// equal the evaluated ones.
fn round_hyperparameters(log_values: [f64; 5]) -> Hyperparameters {
    let [alpha, beta, c, tau12, tau3] =
        log_values.map(|log| format!("{:.2e}", log.exp()).parse().expect("it is a number"));
    Hyperparameters { alpha, beta, c, tau12, tau3 }
}
