//! A finished episode, and summary statistics of a list of them.

use serde::{Deserialize, Serialize};

use crate::kernels::EpisodeProgress;

/// One episode.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Episode {
    /// The sum of its raw rewards.
    pub total_reward: f64,
    /// Its steps.
    pub length: u64,
    /// The run's step count when it ended.
    pub ended_at: u64,
    /// What the environment reported about it.
    pub info: Vec<(String, f64)>,
}

impl Episode {
    pub(crate) fn new(totals: EpisodeProgress, ended_at: u64) -> Self {
        Self {
            total_reward: totals.total_reward,
            length: totals.length,
            ended_at,
            info: Vec::new(),
        }
    }

    /// One of the values that the environment reported.
    pub fn info(&self, key: &str) -> Option<f64> {
        self.info.iter().find(|(name, _)| name == key).map(|(_, value)| *value)
    }
}

/// Means over a list of episodes. They are NaN if the list is empty.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct EpisodeSummary {
    /// The mean undiscounted return.
    pub mean_return: f64,
    /// The mean length in steps.
    pub mean_length: f64,
    /// The sum of the lengths.
    pub step_count: u64,
    /// The mean of `is_success` over the episodes that report it, if any do.
    pub success_rate: Option<f64>,
}

impl EpisodeSummary {
    /// Summarizes `episodes`.
    pub fn new<'a>(episodes: impl IntoIterator<Item = &'a Episode>) -> Self {
        let (mut episode_count, mut return_sum, mut step_count) = (0.0, 0.0, 0_u64);
        let (mut report_count, mut success_sum) = (0.0, 0.0);
        for episode in episodes {
            episode_count += 1.0;
            return_sum += episode.total_reward;
            step_count = step_count.saturating_add(episode.length);
            if let Some(success) = episode.info("is_success") {
                report_count += 1.0;
                success_sum += success;
            }
        }
        Self {
            mean_return: return_sum / episode_count,
            mean_length: step_count as f64 / episode_count,
            step_count,
            success_rate: (report_count > 0.0).then(|| success_sum / report_count),
        }
    }
}
