//! One update of a group of shards: collect, estimate advantages, run the passes, read back.

use std::time::Instant;

use super::{
    pass::{LossCoefficients, Objective, Pass, PassSource, list_passes},
    shard::{FIRST_OBSERVATION_ROW, PassContext, RETURN_ROW, REWARD_ROW, Shard},
    shared_state::{SharedTrainingState, StateAccess},
};
use crate::{
    Result,
    config::{Config, Returns},
    distributed::ProcessGroup,
    kernels,
    ops::{self, Backend, ColumnMoments, Domain, HostMirror, Matrix, Transform},
    parallel,
};

/// Fewer advantages take less time than a barrier between threads.
const MIN_PARALLEL_ADVANTAGE_COUNT: usize = 1024;

/// The statistics of one batch, over all the shards and ranks that share it. Each has one element.
struct BatchStats {
    reward_moments: Matrix<ColumnMoments>,
    reward_transform: Matrix<Transform>,
    advantage_moments: Matrix<ColumnMoments>,
    advantage_transform: Matrix<Transform>,
}

/// What the host knows about a batch.
#[derive(Clone, Copy)]
struct UpdateContext {
    /// The fraction of the run that was done before it, which sets every schedule.
    progress: f64,
    sample_count: u64,
    measures_curvature: bool,
}

/// Shards that learn from one batch: all of a process's under A2C, and one under A3C.
pub(super) struct ShardGroup {
    pub shards: Vec<Shard>,
    ranks: ProcessGroup,
    stats: BatchStats,
    fault_mirror: HostMirror<u32>,
    /// How many groups run at the same time, which their timings are divided by.
    group_count: u32,
}

impl ShardGroup {
    pub fn new(
        shards: Vec<Shard>,
        ranks: ProcessGroup,
        backend: Backend,
        group_count: usize,
    ) -> Result<Self> {
        let stats = BatchStats {
            reward_moments: Matrix::zeros(backend, 1, 1)?,
            reward_transform: Matrix::zeros(backend, 1, 1)?,
            advantage_moments: Matrix::zeros(backend, 1, 1)?,
            advantage_transform: Matrix::zeros(backend, 1, 1)?,
        };
        Ok(Self {
            shards,
            ranks,
            stats,
            fault_mirror: HostMirror::new(backend, 1)?,
            group_count: group_count as u32,
        })
    }

    /// Collects one batch and learns from it.
    ///
    /// On a device these calls only record commands. Scheduled values travel with them as one row of
    /// scalars, and nothing returns to the host before `read_back`, which waits for the rollout only.
    pub fn update(&mut self, config: &Config, state: &mut StateAccess) -> Result<()> {
        state.refresh_snapshot()?;
        let first_step = state.lock(|state| Ok(state.steps))?;
        let context = self.collect_rollouts(config, first_step, state)?;
        self.compute_advantages(config, context)?;
        for pass in list_passes(config) {
            self.run_pass(pass, config, context, state)?;
        }
        self.read_back(state)
    }

    /// Spends one batch on the statistics of observations, and learns nothing from it.
    pub fn collect_statistics(&mut self, config: &Config, state: &mut StateAccess) -> Result<()> {
        self.collect_rollouts(config, 0, state)?;
        self.read_back(state)
    }

    /// Fills every shard's buffer, and merges its moments into the shared ones. The normaliser moves
    /// only here, so it is the same for all of a rollout.
    fn collect_rollouts(
        &mut self,
        config: &Config,
        first_step: u64,
        state: &mut StateAccess,
    ) -> Result<UpdateContext> {
        let timer = Instant::now();
        let policy = state.policy();
        for_each_shard(&mut self.shards, |shard| {
            shard.collect_rollout(config, policy, first_step)
        })?;

        let counts =
            self.ranks.all_gather(self.shards.iter().map(|shard| shard.step_counts).collect())?;
        state.lock(|state| {
            self.fault_mirror.start(state.optimizer.fault_flag())?;
            let progress = (state.steps as f64 / config.total_timesteps as f64).min(1.0);
            state.steps += counts.iter().map(|counts| counts.steps).sum::<u64>();
            self.merge_rollout_moments(config, state)?;
            state.timings.collect += timer.elapsed() / self.group_count;
            let sample_count = counts.iter().map(|counts| counts.samples).sum();
            Ok(UpdateContext {
                progress,
                sample_count,
                measures_curvature: state.optimizer.is_curvature_due(),
            })
        })
    }

    fn merge_rollout_moments(
        &mut self,
        config: &Config,
        state: &mut SharedTrainingState,
    ) -> Result<()> {
        let (policy, stats) = (&mut state.policy, &mut self.stats);
        let uses_average = config.a2c.returns == Returns::Average;
        self.ranks.visit_all_shards(
            self.shards.iter().map(|shard| &shard.rollout_moments),
            |index, moments| {
                policy.normalizer.merge(moments.rows(FIRST_OBSERVATION_ROW..moments.shape().0))?;
                if uses_average {
                    ops::merge_moments(
                        stats.reward_moments.view_mut(),
                        moments.rows(REWARD_ROW..REWARD_ROW + 1),
                        index == 0,
                    )?;
                }
                ops::merge_moments(
                    policy.returns.view_mut(),
                    moments.rows(RETURN_ROW..RETURN_ROW + 1),
                    false,
                )
            },
        )?;
        if uses_average {
            let arguments = (
                state.average_reward.view_mut(),
                stats.reward_moments.view(),
                config.a2c.average_rate,
            );
            ops::launch(Domain::Rows(1), kernels::update_average_reward, arguments)?;
        }
        let arguments = (
            stats.reward_transform.view_mut(),
            policy.returns.view(),
            state.average_reward.view(),
            config.env.norm_reward,
        );
        ops::launch(Domain::Rows(1), kernels::compute_reward_transform, arguments)
    }

    /// Computes every shard's advantages, and the transform that normalises them together.
    fn compute_advantages(&mut self, config: &Config, context: UpdateContext) -> Result<()> {
        let stats = &mut self.stats;
        let reward_transform = stats.reward_transform.view();
        let compute = |shard: &mut Shard| shard.compute_advantages(config, reward_transform);
        if config.batch_size() < MIN_PARALLEL_ADVANTAGE_COUNT {
            self.shards.iter_mut().try_for_each(compute)?;
        } else {
            reward_transform.backend().try_for_each(&mut self.shards, compute)?;
        }
        self.ranks.visit_all_shards(
            self.shards.iter().map(|shard| &shard.advantage_moments),
            |index, moments| {
                ops::merge_moments(stats.advantage_moments.view_mut(), moments, index == 0)
            },
        )?;
        let arguments = (
            stats.advantage_transform.view_mut(),
            stats.advantage_moments.view(),
            context.normalizes_advantages(config),
        );
        ops::launch(Domain::Rows(1), kernels::compute_advantage_transform, arguments)
    }

    /// Gathers a batch, estimates its curvature if that is due, backpropagates, reduces, and steps.
    fn run_pass(
        &mut self,
        pass: Pass,
        config: &Config,
        context: UpdateContext,
        state: &mut StateAccess,
    ) -> Result<()> {
        let (timer, stats) = (Instant::now(), &self.stats);
        let sample_count = match pass.source {
            PassSource::CachedTape => context.sample_count.max(1) as usize,
            PassSource::Replay => {
                state.refresh_snapshot()?;
                config.batch_size() / self.group_count as usize
            }
        };
        let pass_context = PassContext {
            config,
            policy: state.policy(),
            reward_transform: stats.reward_transform.view(),
            loss: LossCoefficients {
                advantage_transform: stats.advantage_transform.view(),
                ent_coef: (config.a2c.ent_coef * config.a2c.ent_schedule.factor(context.progress))
                    as f32,
                vf_coef: config.a2c.vf_coef as f32,
                sample_count: sample_count as f32,
            },
            measures_curvature: context.measures_curvature && pass.source == PassSource::CachedTape,
        };
        for_each_shard(&mut self.shards, |shard| shard.compute_gradient(pass, pass_context))?;
        self.ranks.reduce_sum(
            self.shards.iter_mut().map(|shard| shard.list_partial_sums(pass, pass_context)),
        )?;

        let (first, gradient_time) = (&self.shards[0], timer.elapsed() / self.group_count);
        let curvature = first.curvature.as_ref().filter(|_| pass_context.measures_curvature);
        state.lock(|SharedTrainingState { policy, optimizer, timings, .. }| {
            let (timer, gradient) = (Instant::now(), first.get_gradient(pass.source));
            match pass.objective {
                Objective::PolicyGradient => {
                    if context.normalizes_advantages(config) {
                        optimizer.update_step_scale(stats.advantage_moments.view())?;
                    }
                    optimizer.step(
                        &mut policy.network,
                        gradient,
                        curvature.map(|estimator| &estimator.curvature),
                        context.progress,
                    )?;
                    timings.gradient += gradient_time;
                    timings.optimizer += timer.elapsed();
                }
                Objective::ValueOnly => {
                    optimizer.step_critic(&mut policy.network, gradient)?;
                    timings.replay += gradient_time + timer.elapsed();
                }
            }
            Ok(())
        })
    }

    /// Launches the passes, and meanwhile reads the rollout's episodes and the fault flag.
    ///
    /// On a device the flag is the previous update's. All steps are skipped while it is set.
    fn read_back(&mut self, state: &mut StateAccess) -> Result<()> {
        ops::flush()?;
        let mut episodes = Vec::new();
        for shard in &mut self.shards {
            shard.collector.finish_reading_episodes(&shard.batch.rollout, &mut episodes)?;
        }
        let episodes = self.ranks.all_gather(episodes)?;
        state.lock(|state| {
            state.episodes.record(episodes);
            let has_fault = self.fault_mirror.finish(state.optimizer.fault_flag())? != [0];
            if has_fault { state.optimizer.check_fault() } else { Ok(()) }
        })
    }
}

impl UpdateContext {
    /// A single advantage would be normalised to zero.
    fn normalizes_advantages(self, config: &Config) -> bool {
        config.a2c.normalize_advantage && self.sample_count > 1
    }
}

/// Runs `work` on every shard in parallel: on the host's threads, and on each shard's stream.
fn for_each_shard(
    shards: &mut [Shard],
    work: impl Fn(&mut Shard) -> Result<()> + Sync,
) -> Result<()> {
    if shards[0].queue.is_some() {
        ops::flush()?;
    }
    parallel::try_for_each(shards, |shard| {
        let Some(mut queue) = shard.queue.take() else { return work(shard) };
        let result = queue.record(|| work(shard));
        shard.queue = Some(queue);
        result
    })
}
