//! Writes the logs, evaluations and checkpoints of a run to its directory.

use std::time::{Duration, Instant};

use super::{
    StopReason, Summary,
    checkpoint::{Checkpoint, RunProgress},
    directory::{BEST_POLICY_FILE, CHECKPOINT_FILE, MONITOR_FILE, RunDirectory},
    intervals,
    monitor::Monitor,
    tensorboard::EventWriter,
};
use crate::{Policy, Result, Trainer, env::EpisodeSummary, ops::Backend, rollout::Evaluation};

#[derive(Debug)]
pub(super) struct Recorder {
    pub directory: RunDirectory,
    /// Whether training failed, which may have left the trainer in the middle of an update.
    pub has_failed: bool,
    monitor: Monitor,
    event_writer: EventWriter,
    progress: RunProgress,
    /// The mean evaluation return of the stored best policy.
    best_score: Option<f64>,
    /// When `progress.train_seconds` was last updated.
    last_update_time: Instant,
    /// The time that has been left out of it for compiling kernels and graphs.
    compile_time: Duration,
    /// The step counts at the last update and at the last TensorBoard point.
    last_update_step: u64,
    last_log_step: u64,
    /// When the last save finished, and its duration.
    last_save_time: Instant,
    last_save_duration: Duration,
}

impl Recorder {
    /// Truncates the logs to the trainer's current step.
    pub fn open(directory: RunDirectory, trainer: &Trainer, progress: RunProgress) -> Result<Self> {
        let (config, steps) = (trainer.config(), trainer.steps());
        let best_path = directory.join(BEST_POLICY_FILE);
        let best_score = best_path
            .exists()
            .then(|| Policy::load(&best_path, Backend::Cpu))
            .transpose()?
            .and_then(|policy| policy.score);
        let mut event_writer =
            EventWriter::create(directory.path(), if steps == 0 { 0 } else { steps + 1 })?;
        event_writer.write_settings(steps, config)?;
        let monitor =
            Monitor::open(&directory.join(MONITOR_FILE), &config.env, progress.monitor_bytes)?;
        let last_update_time = Instant::now();
        Ok(Self {
            directory,
            has_failed: false,
            monitor,
            event_writer,
            progress,
            best_score,
            last_update_time,
            compile_time: trainer.queue_statistics().compile_time,
            last_update_step: steps,
            last_log_step: steps,
            last_save_time: last_update_time,
            last_save_duration: Duration::ZERO,
        })
    }

    pub fn start_timer(&mut self) {
        self.last_update_time = Instant::now();
    }

    pub fn clear_evaluation(&mut self) {
        self.progress.evaluation_return = None;
    }

    pub fn has_reached_target(&self, trainer: &Trainer) -> bool {
        self.progress
            .evaluation_return
            .is_some_and(|score| score >= trainer.config().eval.target_return)
    }

    pub fn record_update(&mut self, trainer: &mut Trainer) -> Result<()> {
        let now = Instant::now();
        let elapsed = now - std::mem::replace(&mut self.last_update_time, now);
        let compile_time = trainer.queue_statistics().compile_time;
        let new_compile_time =
            compile_time - std::mem::replace(&mut self.compile_time, compile_time);
        self.progress.train_seconds += elapsed.saturating_sub(new_compile_time).as_secs_f64();
        let steps = std::mem::replace(&mut self.last_update_step, trainer.steps())..trainer.steps();

        self.monitor.write(trainer.episodes().latest(), self.progress.train_seconds)?;
        if trainer.config().eval.episodes > 0
            && (trainer.is_finished()
                || intervals::should_evaluate(trainer, &self.progress, &steps))
        {
            self.evaluate(trainer)?;
        }
        if intervals::should_log(trainer.config(), &steps) {
            self.log_metrics(trainer)?;
        }
        // [`Run::save`](super::Run::save) saves the last update, after logging its metrics.
        let is_last_update = trainer.is_finished() || self.has_reached_target(trainer);
        if !is_last_update
            && intervals::should_checkpoint(
                trainer.config(),
                &steps,
                now - self.last_save_time,
                self.last_save_duration,
            )
        {
            self.save(trainer, true)?;
        }
        Ok(())
    }

    /// Logs the metrics of the current step to TensorBoard, unless they are already logged.
    pub fn log_metrics(&mut self, trainer: &Trainer) -> Result<()> {
        let steps = trainer.steps();
        if std::mem::replace(&mut self.last_log_step, steps) == steps {
            return Ok(());
        }
        let mut scalars = trainer.metrics()?;
        scalars.push(("time/fps".into(), steps as f64 / self.progress.train_seconds));
        scalars.push(("time/time_elapsed".into(), self.progress.train_seconds));
        self.event_writer.write_scalars(steps, &scalars)?;
        self.monitor.flush()
    }

    fn evaluate(&mut self, trainer: &Trainer) -> Result<()> {
        let (config, policy) = (trainer.config(), trainer.policy());
        let evaluation = Evaluation {
            episodes: config.eval.episodes,
            deterministic: config.eval.deterministic,
            seed: config.seed,
        };
        let multiply_add_count =
            policy.network.graph().multiply_add_count() * evaluation.env_count() as f64;
        let episodes = if policy.network.backend().is_gpu()
            && !Backend::is_gpu_faster(multiply_add_count, 1)
        {
            evaluation.run(&policy.copy_to(Backend::Cpu)?, trainer.make_env())?
        } else {
            evaluation.run(policy, trainer.make_env())?
        };
        let EpisodeSummary { mean_return: score, mean_length, step_count, success_rate } =
            EpisodeSummary::new(&episodes);
        self.progress = RunProgress {
            last_evaluation_step: trainer.steps(),
            evaluation_step_count: step_count,
            evaluation_return: Some(score),
            ..self.progress
        };

        let mut scalars =
            vec![("eval/mean_reward".into(), score), ("eval/mean_ep_length".into(), mean_length)];
        scalars.extend(success_rate.map(|rate| ("eval/success_rate".into(), rate)));
        self.event_writer.write_scalars(trainer.steps(), &scalars)?;
        // A tie goes to the later policy, which has trained for longer.
        if self.best_score.is_none_or(|best_score| score >= best_score) {
            policy.save_scored(&self.directory.join(BEST_POLICY_FILE), Some(score))?;
            self.best_score = Some(score);
        }
        Ok(())
    }

    /// Flushes the logs to disk before writing the checkpoint that refers to their length.
    pub fn save(&mut self, trainer: &mut Trainer, include_env_state: bool) -> Result<()> {
        let start = Instant::now();
        self.progress.monitor_bytes = self.monitor.sync()?;
        self.event_writer.sync()?;
        Checkpoint::write(
            &self.directory.join(CHECKPOINT_FILE),
            trainer,
            self.progress,
            include_env_state,
        )?;
        trainer.policy().save(&self.directory.join(Policy::FILE_NAME))?;
        (self.last_save_time, self.last_save_duration) = (Instant::now(), start.elapsed());
        Ok(())
    }

    pub fn summarize(&self, trainer: &Trainer) -> Summary {
        let stop_reason = if self.has_reached_target(trainer) {
            StopReason::ReachedTarget
        } else if trainer.is_finished() {
            StopReason::Finished
        } else {
            StopReason::Interrupted
        };
        Summary {
            steps: trainer.steps(),
            train_seconds: self.progress.train_seconds,
            steps_per_second: trainer.steps() as f64 / self.progress.train_seconds,
            compile_seconds: self.compile_time.as_secs_f64(),
            mean_return: trainer.episodes().mean_return(),
            run_dir: self.directory.path().to_string_lossy().into(),
            stop_reason,
        }
    }
}
