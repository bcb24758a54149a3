//! When a run logs, evaluates and checkpoints. Intervals are in environment steps, and trigger when
//! the step count crosses a multiple.

use std::{ops::Range, time::Duration};

use super::checkpoint::RunProgress;
use crate::{Config, Trainer};

const MAX_LOG_POINTS: u64 = 1000;
/// Logging a point costs about a tenth of an update, or a few hundred steps with a small batch.
const MIN_LOG_STEPS: u64 = 4096;
const MIN_LOG_UPDATES: u64 = 8;
const MIN_CHECKPOINT_INTERVAL: Duration = Duration::from_secs(5);
/// Starting a Python environment, or saving the best policy of a fast one, costs about as much as
/// this many steps.
const FIXED_COST_STEPS: u64 = 10_000;

fn crosses_interval(steps: &Range<u64>, interval: u64) -> bool {
    steps.end / interval > steps.start / interval
}

/// Whether to log a point when the step count advances from `steps.start` to `steps.end`.
pub fn should_log(config: &Config, steps: &Range<u64>) -> bool {
    let min_interval = MIN_LOG_STEPS.max(MIN_LOG_UPDATES * config.batch_size() as u64);
    let default_interval = config.total_timesteps.div_ceil(MAX_LOG_POINTS).max(min_interval);
    crosses_interval(steps, config.log.every.explicit_value().unwrap_or(default_interval))
}

/// Depends only on step counts, never on wall time, so a resumed run evaluates at the same steps as
/// an uninterrupted one.
pub(super) fn should_evaluate(
    trainer: &Trainer,
    progress: &RunProgress,
    steps: &Range<u64>,
) -> bool {
    let Config { eval, env, total_timesteps, .. } = trainer.config();
    if let Some(interval) = eval.every.explicit_value() {
        return crosses_interval(steps, interval);
    }
    let (train_to_eval_ratio, max_evaluations) =
        if eval.target_return.is_finite() { (4, 1000) } else { (50, 20) };
    let fixed_cost =
        if env.is_python() || !eval.target_return.is_finite() { FIXED_COST_STEPS } else { 0 };
    let elapsed = steps.end.saturating_sub(progress.last_evaluation_step);
    let is_within_budget =
        |cost: u64| elapsed >= cost.saturating_add(fixed_cost).saturating_mul(train_to_eval_ratio);
    let estimate_cost =
        || trainer.episodes().summarize().map(|summary| summary.mean_length * eval.episodes as f64);
    elapsed >= total_timesteps / max_evaluations
        && is_within_budget(progress.evaluation_step_count)
        && estimate_cost().is_some_and(|cost| is_within_budget(cost as u64))
}

/// `elapsed` is the time since the last checkpoint, which took `save_duration` to write.
pub(super) fn should_checkpoint(
    config: &Config,
    steps: &Range<u64>,
    elapsed: Duration,
    save_duration: Duration,
) -> bool {
    match config.checkpoint.every.explicit_value() {
        Some(interval) => crosses_interval(steps, interval),
        None => elapsed >= MIN_CHECKPOINT_INTERVAL.max(100 * save_duration),
    }
}
