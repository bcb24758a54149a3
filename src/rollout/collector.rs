//! Steps environments with a policy, and fills a rollout buffer.

use std::time::{Duration, Instant};

use super::{RolloutBuffer, episodes::EpisodeTracker};
use crate::{
    Error, Result,
    archive::StateTensor,
    config::{self, Config, Returns},
    env::{Copies, EnvState, Episode, ObservationBuffer, TensorEnv, TransitionRowsMut},
    kernels::{self, Transition},
    ops::{self, Backend, Domain, Generator, Matrix},
    policy::{ActionSelection, Policy, PolicyRunner},
    random::{Purpose, Stream, create_stream},
};

/// How many steps to wait for an episode to end. Only a custom `VecEnv` can lack a shorter limit.
pub(super) fn compute_episode_step_limit(env: &config::Env) -> u64 {
    env.max_episode_steps.explicit_value().unwrap_or(0).max(1_000_000)
}

/// What a collector carries from one rollout to the next, apart from its `rng`.
pub(crate) struct CollectorState<'a> {
    pub action_generators: StateTensor<'a>,
    pub env: EnvState<'a>,
    /// The episodes in progress. They can be restored only together with `env`.
    pub episodes: Vec<StateTensor<'a>>,
}

/// Some environments, their random numbers, and the episodes that they are in.
pub(crate) struct Collector {
    pub env: Box<dyn TensorEnv>,
    /// For hidden units' noise, and for its owner's choices of samples.
    pub rng: Stream,
    action_generators: Matrix<Generator>,
    transitions: Matrix<Transition>,
    /// Each slot's discounted return so far.
    running_returns: Matrix,
    pub(super) tracker: EpisodeTracker,
    /// The buffer's first row of the observations to act on next.
    current_row: usize,
    /// The rows of truncated steps, and a batch of their final observations with its values.
    truncation_rows: Matrix<u32>,
    truncated_observations: ObservationBuffer,
    truncated_values: Matrix,
    /// The run's step count before the last rollout, and its increase at each vector step.
    first_step: u64,
    step_stride: u64,
    /// Episodes that finished beyond the last rollout.
    later_episodes: Vec<Episode>,
    /// Time spent in the environments' steps. On a device that is the host's time.
    pub env_time: Duration,
}

/// The size of a rollout.
#[derive(Clone, Copy, Debug, Default, serde::Serialize, serde::Deserialize)]
pub(crate) struct StepCounts {
    /// Environment steps, including any beyond the rollout.
    pub steps: u64,
    /// The rollout's valid rows.
    pub samples: u64,
}

impl Collector {
    /// Starts an episode in every slot. `total_env_count` is the run's number of environments.
    pub fn new(
        mut env: Box<dyn TensorEnv>,
        copies: Copies,
        total_env_count: usize,
        backend: Backend,
        buffer: &mut RolloutBuffer,
    ) -> Result<Self> {
        let (slot_count, row_count) = (copies.count, buffer.row_count());
        env.reset(&mut buffer.trajectories.observations, row_count..row_count + slot_count)?;
        Ok(Self {
            rng: create_stream(copies.seed, Purpose::Shard, copies.first as u64),
            action_generators: copies.create_generators(Purpose::Action, backend)?,
            transitions: Matrix::zeros(backend, slot_count, 1)?,
            running_returns: Matrix::zeros(backend, slot_count, 1)?,
            tracker: EpisodeTracker::new(backend, slot_count, row_count + slot_count)?,
            current_row: row_count,
            truncation_rows: Matrix::zeros(backend, row_count, 1)?,
            truncated_observations: ObservationBuffer::new(env.spaces(), backend, slot_count)?,
            truncated_values: Matrix::zeros(backend, slot_count, 1)?,
            first_step: 0,
            step_stride: total_env_count as u64,
            later_episodes: Vec::new(),
            env_time: Duration::ZERO,
            env,
        })
    }

    /// Fills `buffer` up to its values, from the run's step count `first_step`. `runner` keeps the
    /// activations, in the same rows.
    pub fn collect_rollout(
        &mut self,
        config: &Config,
        policy: &Policy,
        runner: &mut PolicyRunner,
        buffer: &mut RolloutBuffer,
        first_step: u64,
    ) -> Result<StepCounts> {
        let (row_count, slot_count) = (buffer.row_count(), buffer.slot_count());
        // Average returns have no discount, and λ alone limits an advantage's horizon.
        let horizon = if config.a2c.returns == Returns::Average {
            config.a2c.gae_lambda
        } else {
            config.a2c.gamma
        } as f32;
        self.first_step = first_step;
        self.tracker.infos.clear();
        if self.current_row != 0 {
            buffer.trajectories.observations.copy_within(self.current_row, 0, slot_count)?;
            self.current_row = 0;
        }
        runner.sample_noise(policy, 0..row_count, &mut self.rng)?;
        let mut samples = 0;
        for step in 1..=config.a2c.n_steps {
            let rows = buffer.get_step_rows(self.current_row);
            samples += self.step(policy, runner, buffer, rows.end, step as u64, false)?;
            let trajectories = &mut buffer.trajectories;
            let [rewards, continuation, valid, discounted_returns] = [
                &mut trajectories.rewards,
                &mut trajectories.continuation,
                &mut trajectories.valid,
                &mut buffer.discounted_returns,
            ]
            .map(|column| column.rows_mut(rows.clone()));
            let (needs_bootstrap, running_returns) =
                (buffer.needs_bootstrap.rows_mut(rows), self.running_returns.view_mut());
            let arguments = (
                rewards,
                continuation,
                valid,
                needs_bootstrap,
                discounted_returns,
                running_returns,
                self.transitions.view(),
                horizon,
                config.env.clip_reward,
            );
            ops::launch(Domain::Rows(slot_count), kernels::record_transition, arguments)?;
        }
        let later_steps = match config.a2c.returns {
            Returns::Episodic => self.run_episodes_to_completion(config, policy, runner, buffer)?,
            _ => 0,
        };

        self.compute_truncation_values(policy, runner, buffer)?;
        runner.encode_observations(
            policy,
            buffer.get_step_rows(row_count),
            &buffer.trajectories.observations,
            row_count,
        )?;
        runner.compute_values(
            policy,
            0..row_count + slot_count,
            row_count,
            buffer.values.view_mut(),
        )?;
        Ok(StepCounts { steps: samples + later_steps, samples })
    }

    /// Acts on the current observations, and steps every slot once: the `step_index`-th vector step
    /// since `first_step`. The next observations go to `next_row`. Returns the number of valid steps.
    #[inline]
    pub(super) fn step(
        &mut self,
        policy: &Policy,
        runner: &mut PolicyRunner,
        buffer: &mut RolloutBuffer,
        next_row: usize,
        step_index: u64,
        is_deterministic: bool,
    ) -> Result<u64> {
        let (rows, next_rows) =
            (buffer.get_step_rows(self.current_row), buffer.get_step_rows(next_row));
        let observations = &mut buffer.trajectories.observations;
        let selection = match is_deterministic {
            true => ActionSelection::Mode,
            false => ActionSelection::Sample(self.action_generators.view_mut()),
        };
        runner.encode_observations(policy, rows.clone(), observations, rows.start)?;
        runner.select_actions(
            policy,
            rows.clone(),
            observations.masks.rows(rows.clone()),
            selection,
            buffer.actions.rows_mut(rows.clone()),
        )?;

        let (timer, step_count) = (Instant::now(), self.first_step + step_index * self.step_stride);
        let out = TransitionRowsMut {
            rows: rows.clone(),
            next_rows,
            observations,
            final_observations: &mut buffer.final_observations,
            transitions: self.transitions.view_mut(),
            infos: &mut self.tracker.infos,
            step_count,
        };
        let valid_count = self.env.step(buffer.actions.rows(rows.clone()), out)?;
        self.env_time += timer.elapsed();
        self.current_row = next_row;
        self.tracker.track_step(rows, self.transitions.view())?;
        Ok(valid_count as u64)
    }

    /// One [`Collector::step`] in the rows that follow the rollout. Passes each episode that finishes
    /// to `visit`, with its slot.
    pub(super) fn step_beyond_rollout(
        &mut self,
        policy: &Policy,
        runner: &mut PolicyRunner,
        buffer: &mut RolloutBuffer,
        step_index: u64,
        is_deterministic: bool,
        mut visit: impl FnMut(usize, Episode),
    ) -> Result<u64> {
        let rows = buffer.get_step_rows(buffer.row_count());
        runner.sample_noise(policy, rows.clone(), &mut self.rng)?;
        let valid_count =
            self.step(policy, runner, buffer, rows.start, step_index, is_deterministic)?;
        let ended_at = self.first_step + step_index * self.step_stride;
        self.tracker.start_reading(rows.clone())?;
        self.tracker
            .finish_reading(rows, |slot, episode| visit(slot, Episode { ended_at, ..episode }))?;
        Ok(valid_count)
    }

    /// Continues until the episodes of the last step have ended, and adds their rewards to that
    /// step's. Dropping unfinished episodes instead would favour short ones. Returns the steps taken.
    fn run_episodes_to_completion(
        &mut self,
        config: &Config,
        policy: &Policy,
        runner: &mut PolicyRunner,
        buffer: &mut RolloutBuffer,
    ) -> Result<u64> {
        let last_rows = buffer.get_step_rows(buffer.row_count() - buffer.slot_count());
        let (limit, mut discount, mut step_count) =
            (compute_episode_step_limit(&config.env), 1.0_f32, 0);
        let (mut episodes, mut continuation) = (Vec::new(), vec![0.0; last_rows.len()]);
        for extra_steps in 1.. {
            buffer.trajectories.continuation.rows(last_rows.clone()).download(&mut continuation)?;
            if !continuation.contains(&1.0) {
                break;
            }
            if extra_steps > limit + 1 {
                let cause = format!(
                    "has an episode longer than {limit} steps, but `a2c.returns = \"episodic\"` requires episodes to end"
                );
                return Err(Error::env(self.env.name(), cause));
            }
            let step_index = config.a2c.n_steps as u64 + extra_steps;
            step_count += self.step_beyond_rollout(
                policy,
                runner,
                buffer,
                step_index,
                false,
                |_, episode| episodes.push(episode),
            )?;
            discount *= config.a2c.gamma as f32;
            let [rewards, continuation] =
                [&mut buffer.trajectories.rewards, &mut buffer.trajectories.continuation]
                    .map(|column| column.rows_mut(last_rows.clone()));
            let arguments = (
                rewards,
                continuation,
                self.running_returns.view_mut(),
                self.transitions.view(),
                discount,
                config.env.clip_reward,
            );
            ops::launch(Domain::Rows(last_rows.len()), kernels::extend_last_step, arguments)?;
        }
        self.later_episodes = episodes;
        Ok(step_count)
    }

    /// Values the final observations of truncated episodes, in the runner's rows after the rollout.
    fn compute_truncation_values(
        &mut self,
        policy: &Policy,
        runner: &mut PolicyRunner,
        buffer: &mut RolloutBuffer,
    ) -> Result<()> {
        let (row_count, slot_count) = (buffer.row_count(), buffer.slot_count());
        ops::fill(buffer.trajectories.truncation_values.view_mut(), 0.0)?;
        let truncation_count = self.list_truncations(buffer)?;
        for first in (0..truncation_count).step_by(slot_count) {
            let count = slot_count.min(truncation_count - first);
            let (indices, rows) =
                (self.truncation_rows.rows(first..first + count), row_count..row_count + count);
            self.truncated_observations.gather_rows_from(
                count,
                &buffer.final_observations,
                indices,
            )?;
            runner.encode_observations(policy, rows.clone(), &self.truncated_observations, 0)?;
            runner.compute_values(policy, rows, 0, self.truncated_values.rows_mut(0..count))?;
            ops::scatter_rows(
                buffer.trajectories.truncation_values.view_mut(),
                self.truncated_values.rows(0..count),
                indices,
            )?;
        }
        Ok(())
    }

    /// Fills `truncation_rows`, and returns its length. On a device it is padded with `NO_ROW` to whole
    /// steps, so that few shapes occur.
    fn list_truncations(&mut self, buffer: &RolloutBuffer) -> Result<usize> {
        let (row_count, slot_count) = (buffer.row_count(), buffer.slot_count());
        if let Some(time_limit) = self.env.resident_time_limit() {
            let count =
                ((row_count / slot_count) as u64).div_ceil(time_limit) as usize * slot_count;
            let arguments = (
                self.truncation_rows.rows_mut(0..count),
                buffer.needs_bootstrap.view(),
                slot_count as u32,
            );
            return ops::launch(Domain::Threads(slot_count), kernels::list_truncations, arguments)
                .map(|()| count);
        }
        let flags = buffer.needs_bootstrap.to_vec()?;
        let mut rows: Vec<u32> =
            (0..).zip(flags).filter(|(_, flag)| *flag != 0).map(|(row, _)| row).collect();
        if self.truncation_rows.backend() != Backend::Cpu {
            rows.resize(rows.len().next_multiple_of(slot_count), kernels::NO_ROW);
        }
        self.truncation_rows.rows_mut(0..rows.len()).upload(&rows).map(|()| rows.len())
    }

    /// Launches the rollout, and starts to copy its episodes to the host.
    pub fn start_reading_episodes(&mut self, buffer: &RolloutBuffer) -> Result<()> {
        self.tracker.start_reading(0..buffer.row_count())
    }

    /// Appends the episodes that finished in the last rollout. It waits for that rollout only.
    pub fn finish_reading_episodes(
        &mut self,
        buffer: &RolloutBuffer,
        episodes: &mut Vec<Episode>,
    ) -> Result<()> {
        self.tracker.finish_reading(0..buffer.row_count(), |row, episode| {
            let ended_at =
                self.first_step + (row / buffer.slot_count() + 1) as u64 * self.step_stride;
            episodes.push(Episode { ended_at, ..episode });
        })?;
        episodes.append(&mut self.later_episodes);
        Ok(())
    }

    /// Its state between two rollouts. `buffer` holds the current observations.
    pub fn get_state<'a>(
        &'a mut self,
        buffer: &'a mut RolloutBuffer,
        includes_env_state: bool,
    ) -> CollectorState<'a> {
        let rows = buffer.get_step_rows(self.current_row);
        let observations = buffer.trajectories.observations.list_state(rows).into_iter();
        let mut episodes: Vec<_> =
            observations.map(|tensor| tensor.with_prefix("observations")).collect();
        episodes.push(StateTensor::new("episodes", self.tracker.progress.view_mut()));
        episodes.push(StateTensor::new("running_returns", self.running_returns.view_mut()));
        let action_generators =
            StateTensor::new("action_generators", self.action_generators.view_mut());
        let env = if includes_env_state { self.env.get_state() } else { EnvState::Unavailable };
        CollectorState { action_generators, env, episodes }
    }
}
