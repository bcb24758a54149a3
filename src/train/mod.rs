//! The training loop. `update.rs` has one update, from the rollout to the optimizer's step.
//!
//! A [`Trainer`] handles no signal and writes no file, and prints only a warning if a device falls
//! back to eager execution. Its caller steps it.
//!
//! ```
//! use kronrl::{Config, Trainer};
//!
//! let mut config = Config::load("CartPole-v1", &[])?;
//! config.total_timesteps = 20_000;
//! let mut trainer = Trainer::new(config)?;
//! while !trainer.is_finished() {
//!     trainer.update()?;
//! }
//! assert!(trainer.episodes().mean_return() > Some(50.0));
//! # Ok::<(), kronrl::Error>(())
//! ```

mod checkpoint;
mod curvature;
mod metrics;
mod migration;
mod pass;
mod policy_optimizer;
mod resources;
mod shard;
mod shared_state;
mod step_config;
mod update;

pub(crate) use checkpoint::TrainerCheckpoint;
pub use curvature::estimate_curvature;
pub use metrics::Timings;
pub use policy_optimizer::PolicyOptimizer;

use std::{
    ops::ControlFlow,
    sync::{Arc, Mutex},
};

use self::{
    resources::ResourcePlan,
    shard::Shard,
    shared_state::{SharedTrainingState, StateAccess},
    update::ShardGroup,
};
use crate::{
    Error, Result,
    config::Config,
    distributed::{ProcessGroup, RankCommand},
    env::{Copies, EnvFactory, VecEnv},
    ops::{Backend, Matrix, Queue, QueueStatistics},
    parallel,
    policy::Policy,
    rollout::EpisodeStats,
};

/// A3C's workers synchronise after this many updates each, so that the caller can log and save.
const UPDATES_PER_ROUND: usize = 4;

/// A group of shards, and what it runs with.
struct Worker {
    group: ShardGroup,
    queue: Queue,
    /// Under A3C, its copy of the policy.
    snapshot: Option<Policy>,
}

/// Advantage actor-critic on shards of environments.
pub struct Trainer {
    config: Config,
    /// One with every shard under A2C, and one for each shard under A3C.
    workers: Vec<Worker>,
    state: SharedTrainingState,
    ranks: ProcessGroup,
    make_env: Arc<EnvFactory>,
    pool: Option<Arc<rayon::ThreadPool>>,
}

impl Trainer {
    /// A trainer on the environment that `config` names.
    pub fn new(config: Config) -> Result<Self> {
        Self::new_distributed(config, None, ProcessGroup::default())
    }

    /// A trainer on the caller's own environment.
    ///
    /// Its time limit and frame stack are the caller's to apply: see
    /// [`wrap_frame_stack`](crate::env::wrap_frame_stack).
    pub fn with_env(
        config: Config,
        make_env: impl Fn(Copies) -> Result<Box<dyn VecEnv>> + Send + Sync + 'static,
    ) -> Result<Self> {
        Self::new_distributed(config, Some(Arc::new(make_env)), ProcessGroup::default())
    }

    /// This process's part of a trainer that spans `ranks`, on the environment of `make_env`, or else
    /// the one that `config` names. Ranks other than 0 then call [`Self::run_worker_loop`].
    pub fn new_distributed(
        config: Config,
        make_env: Option<Arc<EnvFactory>>,
        ranks: ProcessGroup,
    ) -> Result<Self> {
        let initial_policy = (!config.init.is_empty())
            .then(|| Policy::load(config.init.as_ref(), Backend::Cpu))
            .transpose()?;
        let seed = config.seed;
        let mut trainer = Self::create_untrained(config, make_env, seed, ranks)?;
        if let Some(policy) = initial_policy {
            trainer.load_initial_weights(&policy)?;
        }
        Ok(trainer)
    }

    fn create_untrained(
        mut config: Config,
        make_env: Option<Arc<EnvFactory>>,
        env_seed: u64,
        ranks: ProcessGroup,
    ) -> Result<Self> {
        let ResourcePlan { backend, precision, envs, make_env, pool } =
            ResourcePlan::new(&mut config, make_env, env_seed, &ranks)?;
        let mut policy = Policy::new(&config, envs[0].1.spaces(), backend)?;
        policy.network.set_precision(precision);
        let has_shard_queues =
            backend != Backend::Cpu && envs.len() > 1 && !config.a2c.asynchronous;
        let shards = envs.into_iter().map(|(copies, env)| {
            Shard::new(
                &config,
                &policy,
                copies,
                env,
                has_shard_queues.then(|| Queue::with_own_stream(backend)).transpose()?,
            )
        });
        let shards = shards.collect::<Result<Vec<_>>>()?;
        let moments = shards
            .iter()
            .map(Shard::compute_initial_observation_moments)
            .collect::<Result<Vec<_>>>()?;
        ranks.visit_all_shards(moments.iter(), |_, moments| policy.normalizer.merge(moments))?;

        let groups: Vec<_> = if config.a2c.asynchronous {
            shards.into_iter().map(|shard| vec![shard]).collect()
        } else {
            vec![shards]
        };
        let group_count = groups.len();
        let workers = groups.into_iter().map(|shards| {
            Ok(Worker {
                group: ShardGroup::new(shards, ranks.clone(), backend, group_count)?,
                queue: Queue::new(backend)?,
                snapshot: config.a2c.asynchronous.then(|| policy.copy_to(backend)).transpose()?,
            })
        });
        let workers = workers.collect::<Result<_>>()?;
        let state = SharedTrainingState {
            optimizer: PolicyOptimizer::new(&config, &policy, ranks.clone())?,
            policy,
            steps: 0,
            average_reward: Matrix::zeros(backend, 1, 1)?,
            episodes: EpisodeStats::default(),
            timings: Timings::default(),
        };
        Ok(Self { config, workers, state, ranks, make_env, pool })
    }

    /// Loads another policy's weights and normalisers, before the first update.
    pub fn load_initial_weights(&mut self, policy: &Policy) -> Result<()> {
        self.state
            .policy
            .load_weights_from(policy)
            .map_err(|cause| Error::Config(format!("cannot start from that policy: {cause}")))
    }

    /// Changes `total_timesteps`. Schedules then run to the new total.
    pub fn set_total_timesteps(&mut self, steps: u64) -> Result<()> {
        Config { total_timesteps: steps, ..self.config.clone() }.validate()?;
        (self.config.total_timesteps, self.state.policy.config.total_timesteps) = (steps, steps);
        Ok(())
    }

    /// Trains to the end, or until `after_update` returns `Break`.
    pub fn learn(
        &mut self,
        mut after_update: impl FnMut(&mut Self) -> Result<ControlFlow<()>> + Send,
    ) -> Result<()> {
        self.run_in_pool(|trainer| {
            while !trainer.is_finished() {
                trainer.update()?;
                if after_update(trainer)?.is_break() {
                    break;
                }
            }
            Ok(())
        })
    }

    /// Collects one batch and learns from it. Under A3C, each worker does so a few times.
    pub fn update(&mut self) -> Result<()> {
        self.ranks.broadcast_command(RankCommand::Update(self.config.total_timesteps))?;
        self.run_in_pool(|trainer| {
            trainer.state.episodes.clear_latest();
            if trainer.state.steps == 0
                && trainer.config.total_timesteps > trainer.config.batch_size() as u64
            {
                trainer.initialize_normalizers()?;
            }
            match &mut trainer.workers[..] {
                [Worker { group, queue, snapshot: None }] => queue.record(|| {
                    group.update(&trainer.config, &mut StateAccess::Exclusive(&mut trainer.state))
                })?,
                _ => trainer.run_asynchronous_round()?,
            }
            // No later update would report a fault in the last.
            if trainer.is_finished() { trainer.state.optimizer.check_fault() } else { Ok(()) }
        })
    }

    /// Spends one batch on the statistics of observations, if they are to be normalised.
    fn initialize_normalizers(&mut self) -> Result<()> {
        let Self { config, workers, state, ranks, .. } = self;
        if !state.policy.normalizer.is_adaptive() && !state.policy.lacks_image_normalizers() {
            return Ok(());
        }
        // Every worker acts with the initial normaliser.
        workers
            .iter_mut()
            .filter_map(|worker| worker.snapshot.as_mut())
            .try_for_each(|snapshot| snapshot.sync_from(&state.policy))?;
        for Worker { group, queue, snapshot } in &mut *workers {
            let locked_state;
            let mut access = match snapshot {
                Some(snapshot) => {
                    locked_state = Mutex::new(&mut *state);
                    StateAccess::Locked { state: &locked_state, snapshot }
                }
                None => StateAccess::Exclusive(state),
            };
            queue.record(|| group.collect_statistics(config, &mut access))?;
        }
        if state.policy.lacks_image_normalizers() {
            state.policy.fit_image_normalizers(|image_index| {
                let shards = workers.iter().flat_map(|worker| &worker.group.shards);
                Ok(ranks
                    .all_gather(
                        shards
                            .map(|shard| shard.read_last_images(image_index))
                            .collect::<Result<_>>()?,
                    )?
                    .concat())
            })?;
        }
        Ok(())
    }

    fn run_asynchronous_round(&mut self) -> Result<()> {
        let (config, state) = (&self.config, Mutex::new(&mut self.state));
        parallel::try_for_each(&mut self.workers, |Worker { group, queue, snapshot }| {
            let snapshot = snapshot.as_mut().expect("each asynchronous worker has a snapshot");
            let mut access = StateAccess::Locked { state: &state, snapshot };
            for _ in 0..UPDATES_PER_ROUND {
                if access.lock(|state| Ok(state.steps < config.total_timesteps))? {
                    queue.record(|| group.update(config, &mut access))?;
                }
            }
            Ok(())
        })
    }

    /// On a rank other than 0, takes part in what rank 0 does, until [`Self::shutdown_workers`].
    pub fn run_worker_loop(&mut self) -> Result<()> {
        self.run_in_pool(|trainer| {
            loop {
                match trainer.ranks.receive_command()? {
                    RankCommand::Update(total) => {
                        trainer.config.total_timesteps = total;
                        trainer.update()?;
                    }
                    RankCommand::Save => drop(trainer.gather_shard_checkpoints(true)?),
                    RankCommand::Stop => return Ok(()),
                }
            }
        })
    }

    /// On rank 0, ends the other ranks' loops.
    pub fn shutdown_workers(&self) -> Result<()> {
        self.ranks.broadcast_command(RankCommand::Stop)
    }

    fn run_in_pool<T: Send>(&mut self, work: impl FnOnce(&mut Self) -> T + Send) -> T {
        match self.pool.clone() {
            Some(pool) => pool.install(|| work(self)),
            None => work(self),
        }
    }

    fn shards(&self) -> impl Iterator<Item = &Shard> {
        self.workers.iter().flat_map(|worker| &worker.group.shards)
    }

    /// The processes that it spans.
    pub fn ranks(&self) -> &ProcessGroup {
        &self.ranks
    }

    /// The settings, with the number of shards filled in.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The current policy.
    pub fn policy(&self) -> &Policy {
        &self.state.policy
    }

    /// Its environment factory, for an evaluation to create its own environments.
    pub fn make_env(&self) -> &EnvFactory {
        &*self.make_env
    }

    /// Environment steps so far.
    pub fn steps(&self) -> u64 {
        self.state.steps
    }

    /// Whether `total_timesteps` has been reached.
    pub fn is_finished(&self) -> bool {
        self.state.steps >= self.config.total_timesteps
    }

    /// The episodes that have finished.
    pub fn episodes(&self) -> &EpisodeStats {
        &self.state.episodes
    }

    /// What its device queues have done: the counts of all, and the compile time of the main one plus
    /// that of the slowest shard, since shards compile in parallel.
    pub fn queue_statistics(&self) -> QueueStatistics {
        let combine = |a: QueueStatistics, b: QueueStatistics| QueueStatistics {
            eager_count: a.eager_count + b.eager_count,
            replay_count: a.replay_count + b.replay_count,
            download_count: a.download_count + b.download_count,
            compile_time: a.compile_time.max(b.compile_time),
            fallback_reason: a.fallback_reason.or(b.fallback_reason),
        };
        let main = self
            .workers
            .iter()
            .map(|worker| worker.queue.statistics())
            .fold(QueueStatistics::default(), combine);
        let shards = self
            .shards()
            .filter_map(|shard| Some(shard.queue.as_ref()?.statistics()))
            .fold(QueueStatistics::default(), combine);
        QueueStatistics {
            compile_time: main.compile_time + shards.compile_time,
            ..combine(main, shards)
        }
    }
}
