//! A run: a trainer, and the directory with its settings, logs, checkpoint and policies.

mod checkpoint;
pub mod directory;
mod intervals;
mod monitor;
mod recorder;
mod tensorboard;

pub use intervals::should_log;
pub use tensorboard::read_scalars;

use std::{ops::ControlFlow, path::Path, sync::Arc, time::SystemTime};

use serde::Serialize;

use self::{
    checkpoint::{Checkpoint, RunProgress},
    directory::{CHECKPOINT_FILE, CONFIG_FILE, RunDirectory},
    recorder::Recorder,
};
use crate::{
    Config, Error, Policy, Result, Trainer,
    archive::write_atomically,
    config::{Auto, Device},
    distributed::ProcessGroup,
    env::EnvFactory,
    error::require,
};

/// Why training stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum StopReason {
    /// It reached `total_timesteps`.
    Finished,
    /// An evaluation reached `eval.target_return`.
    ReachedTarget,
    /// The callback stopped it. It can be resumed.
    Interrupted,
}

/// The summary of a run.
#[derive(Clone, Debug, Serialize)]
pub struct Summary {
    /// Environment steps.
    pub steps: u64,
    /// Training time, excluding startup and the final evaluation and save.
    pub train_seconds: f64,
    /// `steps` divided by `train_seconds`.
    pub steps_per_second: f64,
    /// On a GPU, the time that this process spent compiling kernels and graphs, which `train_seconds`
    /// leaves out.
    pub compile_seconds: f64,
    /// The mean raw return of the last 100 episodes, if any have finished.
    pub mean_return: Option<f64>,
    /// The run directory.
    pub run_dir: String,
    /// Why training stopped.
    #[serde(rename = "outcome")]
    pub stop_reason: StopReason,
}

/// Options for resuming a run.
#[derive(Clone, Default)]
pub struct Resume {
    /// The new `total_timesteps`. Schedules are rescaled to it.
    pub steps: Option<u64>,
    /// Overrides `device`.
    pub device: Option<Device>,
    /// Overrides `threads`.
    pub threads: Option<usize>,
    /// The environment factory, for a run that was started with a custom one.
    pub make_env: Option<Arc<EnvFactory>>,
    /// The process group. Its size may differ from the original run's, up to the number of shards.
    pub ranks: ProcessGroup,
}

/// A trainer and its run directory.
pub struct Run {
    trainer: Trainer,
    recorder: Recorder,
}

impl Run {
    /// Starts a run in `path`, which must be new or empty.
    pub fn create(trainer: Trainer, path: &Path) -> Result<Self> {
        let directory = RunDirectory::create(path, trainer.config())?;
        Ok(Self { recorder: Recorder::open(directory, &trainer, RunProgress::default())?, trainer })
    }

    /// Resumes a run from its checkpoint, or from step 0 if it has none.
    ///
    /// The directory is not modified until its contents have been read and validated.
    pub fn resume(path: &Path, options: Resume) -> Result<Self> {
        let (directory, steps) = (RunDirectory::open(path)?, options.steps);
        let (trainer, progress) = options.load_trainer(path)?;
        let mut run = Self { recorder: Recorder::open(directory, &trainer, progress)?, trainer };
        run.store_migrated_settings()?;
        if let Some(steps) = steps {
            run.set_total_timesteps(steps)?;
        }
        Ok(run)
    }

    /// Writes the settings that a migration changed to `config.toml`, so that they also hold once the
    /// checkpoint has the current format.
    fn store_migrated_settings(&self) -> Result<()> {
        let path = self.recorder.directory.join(CONFIG_FILE);
        let (stored, current) = (Config::read(&path)?, self.trainer.config());
        let mut migrated = Config { precision: current.precision, ..stored.clone() };
        (migrated.critic.replays, migrated.kfac.inversion_delay) =
            (current.critic.replays, current.kfac.inversion_delay);
        if migrated == stored {
            Ok(())
        } else {
            write_atomically(&path, migrated.to_toml()?.as_bytes())
        }
    }

    /// Sets `total_timesteps`, also in the stored settings. Training then continues even if
    /// `eval.target_return` was reached.
    pub fn set_total_timesteps(&mut self, steps: u64) -> Result<()> {
        self.trainer.set_total_timesteps(steps)?;
        self.recorder.clear_evaluation();
        let path = self.recorder.directory.join(CONFIG_FILE);
        write_atomically(
            &path,
            Config { total_timesteps: steps, ..Config::read(&path)? }.to_toml()?.as_bytes(),
        )
    }

    /// The trainer.
    pub fn trainer(&self) -> &Trainer {
        &self.trainer
    }

    /// Whether the run has reached `total_timesteps` or `eval.target_return`.
    pub fn is_finished(&self) -> bool {
        self.trainer.is_finished() || self.recorder.has_reached_target(&self.trainer)
    }

    /// Trains until the run is finished or `callback` returns `Break`, and then saves it.
    pub fn train(
        &mut self,
        callback: impl FnMut(&Trainer) -> ControlFlow<()> + Send,
    ) -> Result<Summary> {
        self.train_without_saving(callback)?;
        self.save()
    }

    /// Trains until the run is finished or `callback`, which is called after each update, returns
    /// `Break`.
    pub fn train_without_saving(
        &mut self,
        mut callback: impl FnMut(&Trainer) -> ControlFlow<()> + Send,
    ) -> Result<()> {
        if self.is_finished() {
            return Ok(());
        }
        let Self { trainer, recorder } = self;
        recorder.start_timer();
        let result = trainer.learn(|trainer| {
            recorder.record_update(trainer)?;
            let flow = callback(trainer);
            Ok(if recorder.has_reached_target(trainer) { ControlFlow::Break(()) } else { flow })
        });
        self.recorder.has_failed = result.is_err();
        // These errors occur between steps of the optimizer, so the weights are
        // valid. Other ranks would still be collecting that batch, and could not take part in a
        // save.
        if matches!(result, Err(Error::Env { .. } | Error::OutOfGpuMemory(_)))
            && self.trainer.steps() > 0
            && self.trainer.ranks().world_size() == 1
        {
            self.recorder.save(&mut self.trainer, false)?;
        }
        result
    }

    /// Logs the current step, and saves the checkpoint and the policy.
    ///
    /// After a training error, the directory keeps the last valid state instead.
    pub fn save(&mut self) -> Result<Summary> {
        if !self.recorder.has_failed {
            self.recorder.log_metrics(&self.trainer)?;
            self.recorder.save(&mut self.trainer, true)?;
        }
        Ok(self.recorder.summarize(&self.trainer))
    }
}

impl Resume {
    /// On a rank other than 0, takes part in the run that rank 0 resumes. Only reads the directory.
    pub fn run_worker_loop(self, path: &Path) -> Result<()> {
        self.load_trainer(path)?.0.run_worker_loop()
    }

    fn load_trainer(self, path: &Path) -> Result<(Trainer, RunProgress)> {
        let mut config = Config::read(&path.join(CONFIG_FILE))?;
        config.total_timesteps = self.steps.unwrap_or(config.total_timesteps);
        config.device = self.device.unwrap_or(config.device);
        config.threads = self.threads.map_or(config.threads, Auto::Given);
        let make_env = self.make_env;

        let checkpoint_path = path.join(CHECKPOINT_FILE);
        if checkpoint_path.exists() {
            let (Checkpoint { progress, trainer: state, .. }, archive) =
                Checkpoint::read(&checkpoint_path, &mut config)?;
            // The last batch may have exceeded the run's `total_timesteps`.
            let min_total_steps = state.steps.saturating_sub(config.batch_size() as u64 - 1);
            require!(
                self.steps.is_none_or(|steps| steps >= min_total_steps),
                "the run is already at step {}, and --steps sets its new total",
                state.steps
            );
            Ok((Trainer::restore(config, make_env, self.ranks, state, archive)?, progress))
        } else if path.join(Policy::FILE_NAME).exists() {
            Err(Error::file(
                &checkpoint_path,
                "is missing\n  `kronrl train --init` starts a new run from this run's policy",
            ))
        } else {
            Ok((Trainer::new_distributed(config, make_env, self.ranks)?, RunProgress::default()))
        }
    }
}

fn get_unix_time() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}
