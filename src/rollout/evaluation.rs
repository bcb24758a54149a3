//! Runs episodes with a policy, which is left unchanged.

use rand::Rng;

use super::{Collector, RolloutBuffer, collector::compute_episode_step_limit};
use crate::{
    Error, Result,
    env::{Copies, EnvFactory, Episode, HostEnv, VecEnv},
    error::require,
    ops::Queue,
    policy::{Policy, PolicyRunner},
    random::{Purpose, create_stream},
};

/// The most episodes that run in parallel.
const MAX_ENV_COUNT: usize = 16;

/// How to evaluate.
#[derive(Clone, Copy, Debug)]
pub struct Evaluation {
    /// How many episodes to run.
    pub episodes: usize,
    /// Whether to take the mode of the action, with no noise in hidden layers.
    pub deterministic: bool,
    /// The episodes derive from this, and share no stream with a run that has the same seed.
    pub seed: u64,
}

impl Evaluation {
    /// How many episodes run in parallel.
    pub fn env_count(self) -> usize {
        self.episodes.min(MAX_ENV_COUNT)
    }

    /// Runs the episodes. One that never ends is counted after a million steps.
    pub fn run(self, policy: &Policy, make_env: &EnvFactory) -> Result<Vec<Episode>> {
        self.run_with_callback(policy, make_env, |_| Ok(()))
    }

    /// Runs the episodes, and calls `callback` before each step of the first.
    pub fn run_with_callback(
        self,
        policy: &Policy,
        make_env: &EnvFactory,
        mut callback: impl FnMut(&mut dyn VecEnv) -> Result<()>,
    ) -> Result<Vec<Episode>> {
        require!(self.episodes > 0, "an evaluation needs at least one episode");
        let (backend, count) = (policy.network.backend(), self.env_count());
        let copies = Copies {
            seed: create_stream(self.seed, Purpose::Evaluation, 0).next_u64(),
            first: 0,
            count,
        };
        let env = make_env(copies)?;
        if env.spaces() != policy.spaces() {
            return Err(Error::env(
                env.name(),
                format!(
                    "has other spaces than `{}`, which the policy is for",
                    policy.config.env.id
                ),
            ));
        }
        let mut buffer = RolloutBuffer::new(policy.spaces(), backend, 0, count)?;
        let mut collector = Collector::new(
            Box::new(HostEnv::new(env, copies)),
            copies,
            count,
            backend,
            &mut buffer,
        )?;
        let (mut runner, mut queue) = (PolicyRunner::new(policy, count)?, Queue::new(backend)?);

        // Each environment has a quota. Taking the first episodes to end would favour short ones.
        let compute_quota = |slot: usize| (self.episodes + count - 1 - slot) / count;
        let (mut finished, limit) =
            (vec![Vec::new(); count], compute_episode_step_limit(&policy.config.env));
        for step_index in 1.. {
            if (0..count).all(|slot| finished[slot].len() == compute_quota(slot)) {
                break;
            }
            if let Some(env) = collector.env.as_host_env().filter(|_| finished[0].is_empty()) {
                callback(env)?;
            }
            let mut add_episode = |slot: usize, episode| {
                if finished[slot].len() < compute_quota(slot) {
                    finished[slot].push(episode);
                }
            };
            queue.record(|| {
                collector.step_beyond_rollout(
                    policy,
                    &mut runner,
                    &mut buffer,
                    step_index,
                    self.deterministic,
                    &mut add_episode,
                )
            })?;
            if step_index >= limit {
                let mut progress = collector.tracker.progress.to_vec()?;
                for (slot, totals) in
                    progress.iter_mut().enumerate().filter(|(_, totals)| totals.length >= limit)
                {
                    add_episode(slot, Episode::new(std::mem::take(totals), 0));
                }
                collector.tracker.progress.view_mut().upload(&progress)?;
            }
        }
        Ok(finished.concat())
    }
}
