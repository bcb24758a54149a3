//! Collecting experience: the rollout buffer, the collector, episodes, advantages and evaluation.

mod buffer;
mod collector;
mod episodes;
mod evaluation;
mod replay_buffer;

pub use buffer::{GaeParams, RolloutBuffer, Trajectories};
pub(crate) use collector::{Collector, CollectorState, StepCounts};
pub use episodes::EpisodeStats;
pub use evaluation::Evaluation;
pub(crate) use replay_buffer::{ReplayCursor, RolloutReplayBuffer};
