//! A shard: some environments and their buffers. It collects and backpropagates independently.

use super::{
    curvature::CurvatureEstimator,
    pass::{LossCoefficients, Objective, Pass, PassBuffers, PassSource},
};
use crate::{
    Result,
    config::{Config, Optimizer, Returns},
    env::{Copies, TensorEnv},
    ops::{self, ColumnMoments, Matrix, Queue, Transform, View},
    optim::kfac::Factors,
    policy::Policy,
    rollout::{Collector, GaeParams, RolloutReplayBuffer, StepCounts},
};

/// The most images that a shard contributes to an image normaliser.
const IMAGE_SAMPLE_COUNT: usize = 128;

/// The rows of [`Shard::rollout_moments`]. Those of the observed values follow.
pub(super) const RETURN_ROW: usize = 0;
pub(super) const REWARD_ROW: usize = 1;
pub(super) const FIRST_OBSERVATION_ROW: usize = 2;

/// What a pass needs to know about the whole batch.
#[derive(Clone, Copy)]
pub(super) struct PassContext<'a> {
    pub config: &'a Config,
    pub policy: &'a Policy,
    pub reward_transform: View<'a, Transform>,
    pub loss: LossCoefficients<'a>,
    pub measures_curvature: bool,
}

pub(super) struct Replay {
    pub ring: RolloutReplayBuffer,
    buffers: PassBuffers,
}

pub(super) struct Shard {
    pub collector: Collector,
    pub batch: PassBuffers,
    pub replay: Option<Replay>,
    pub curvature: Option<CurvatureEstimator>,
    pub step_counts: StepCounts,
    /// The moments of the last rollout's discounted returns, rewards and raw observations.
    pub rollout_moments: Matrix<ColumnMoments>,
    pub advantage_moments: Matrix<ColumnMoments>,
    /// On a device, where it runs in parallel with other shards.
    pub queue: Option<Queue>,
}

impl Shard {
    pub fn new(
        config: &Config,
        policy: &Policy,
        copies: Copies,
        env: Box<dyn TensorEnv>,
        queue: Option<Queue>,
    ) -> Result<Self> {
        let (backend, spaces) = (policy.network.backend(), policy.spaces());
        let create_buffers = || PassBuffers::new(policy, config.a2c.n_steps, copies.count);
        let mut batch = create_buffers()?;
        let create_replay = || -> Result<_> {
            let ring =
                RolloutReplayBuffer::new(spaces, &batch.rollout, config.replay_capacity_batches())?;
            Ok(Replay { ring, buffers: create_buffers()? })
        };
        let create_estimator =
            || CurvatureEstimator::new(config, policy, batch.rollout.row_count());
        Ok(Self {
            replay: (config.replay_count() > 0).then(create_replay).transpose()?,
            curvature: (config.optimizer == Optimizer::Kfac).then(create_estimator).transpose()?,
            collector: Collector::new(env, copies, config.env.n_envs, backend, &mut batch.rollout)?,
            batch,
            step_counts: StepCounts::default(),
            rollout_moments: Matrix::zeros(
                backend,
                FIRST_OBSERVATION_ROW + spaces.flat_observation_size(),
                1,
            )?,
            advantage_moments: Matrix::zeros(backend, 1, 1)?,
            queue,
        })
    }

    /// Collects a rollout from the run's step count `first_step`, and computes its moments.
    pub fn collect_rollout(
        &mut self,
        config: &Config,
        policy: &Policy,
        first_step: u64,
    ) -> Result<()> {
        let PassBuffers { rollout, runner, .. } = &mut self.batch;
        self.step_counts =
            self.collector.collect_rollout(config, policy, runner, rollout, first_step)?;
        let (trajectories, moments) = (&rollout.trajectories, &mut self.rollout_moments);
        let valid = Some(trajectories.valid.view());
        ops::compute_moments(
            moments.rows_mut(RETURN_ROW..RETURN_ROW + 1),
            rollout.discounted_returns.view(),
            valid,
        )?;
        if config.a2c.returns == Returns::Average {
            ops::compute_moments(
                moments.rows_mut(REWARD_ROW..REWARD_ROW + 1),
                trajectories.rewards.view(),
                valid,
            )?;
        }
        if policy.normalizer.is_adaptive() {
            let out = moments.rows_mut(FIRST_OBSERVATION_ROW..moments.shape().0);
            ops::compute_moments(
                out,
                trajectories.observations.values.rows(0..rollout.row_count()),
                valid,
            )?;
        }
        if let Some(replay) = &mut self.replay {
            replay.ring.push(trajectories)?;
        }
        self.collector.start_reading_episodes(rollout)
    }

    /// The moments of the observations of the first reset. Call this before the first rollout.
    pub fn compute_initial_observation_moments(&self) -> Result<Matrix<ColumnMoments>> {
        let rollout = &self.batch.rollout;
        let values = rollout
            .trajectories
            .observations
            .values
            .rows(rollout.get_step_rows(rollout.row_count()));
        let mut moments = Matrix::zeros(values.backend(), values.shape().1, 1)?;
        ops::compute_moments(moments.view_mut(), values, None).map(|()| moments)
    }

    /// The raw bytes of one image of the observation, in the last rows of the rollout.
    pub fn read_last_images(&self, image_index: usize) -> Result<Vec<u8>> {
        let (rollout, row_count) = (&self.batch.rollout, self.batch.rollout.row_count());
        rollout.trajectories.observations.images[image_index]
            .rows(row_count.saturating_sub(IMAGE_SAMPLE_COUNT)..row_count)
            .to_vec()
    }

    pub fn compute_advantages(
        &mut self,
        config: &Config,
        reward_transform: View<Transform>,
    ) -> Result<()> {
        let rollout = &mut self.batch.rollout;
        rollout.compute_advantages(GaeParams::new(config), reward_transform)?;
        ops::compute_moments(
            self.advantage_moments.view_mut(),
            rollout.advantages.view(),
            Some(rollout.trajectories.valid.view()),
        )
    }

    /// Computes this shard's partial sum of the pass's gradient, and of the curvature if that is due.
    pub fn compute_gradient(&mut self, pass: Pass, context: PassContext) -> Result<()> {
        let PassContext { config, policy, loss, .. } = context;
        let buffers = match (pass.source, &mut self.replay) {
            (PassSource::Replay, Some(Replay { ring, buffers })) => {
                ring.sample_into(&mut buffers.rollout.trajectories, &mut self.collector.rng)?;
                buffers.compute_values(policy)?;
                buffers
                    .rollout
                    .compute_advantages(GaeParams::new(config), context.reward_transform)?;
                buffers
            }
            _ => &mut self.batch,
        };
        if let Some(estimator) = self.curvature.as_mut().filter(|_| context.measures_curvature) {
            let weight = self.step_counts.samples.max(1) as f32 / loss.sample_count;
            estimator.estimate(&mut buffers.runner, policy, weight, &mut self.collector.rng)?;
        }
        buffers.backpropagate(policy, pass.objective, loss)
    }

    /// The gradient of the last pass from `source`.
    pub fn get_gradient(&self, source: PassSource) -> &[Matrix] {
        &self
            .replay
            .as_ref()
            .filter(|_| source == PassSource::Replay)
            .map_or(&self.batch, |replay| &replay.buffers)
            .gradient
    }

    /// The partial sums that [`Shard::compute_gradient`] wrote.
    pub fn list_partial_sums(&mut self, pass: Pass, context: PassContext) -> Vec<&mut Matrix> {
        let replay = self.replay.as_mut().filter(|_| pass.source == PassSource::Replay);
        let gradient =
            replay.map_or(&mut self.batch, |replay| &mut replay.buffers).gradient.iter_mut();
        let mut sums: Vec<_> = match pass.objective {
            Objective::PolicyGradient => gradient.collect(),
            Objective::ValueOnly => {
                let layers = context.policy.list_critic_only_layers();
                gradient
                    .enumerate()
                    .filter_map(|(layer, sum)| layers.contains(&layer).then_some(sum))
                    .collect()
            }
        };
        let estimators = self.curvature.iter_mut().filter(|_| context.measures_curvature);
        sums.extend(
            estimators
                .flat_map(|estimator| &mut estimator.curvature.layers)
                .flat_map(Factors::matrices_mut),
        );
        sums
    }
}
