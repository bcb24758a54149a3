//! A trainer that is controlled from Python, with or without a run directory.

use std::{
    collections::HashMap,
    ops::ControlFlow,
    path::PathBuf,
    sync::{Mutex, MutexGuard},
    time::{Duration, Instant},
};

use pyo3::{
    exceptions::{PyRuntimeError, PyTypeError},
    prelude::*,
    types::{PyBool, PyDict, PyList},
};
use toml::Value;

use super::{
    env::{InProcessEnv, PendingException},
    policy::InferencePolicy,
};
use crate::{
    Config, Error, Result, Run, Trainer,
    config::{Auto, KeyClass, Override},
    env::wrap_frame_stack,
    error::require,
    ops::Backend,
    run::should_log,
};

/// Training returns to Python at this interval, so that signal handlers can run.
const SIGNAL_CHECK_INTERVAL: Duration = Duration::from_millis(50);

enum TrainingJob {
    InMemory(Box<Trainer>),
    WithRunDirectory(Box<Run>),
}

impl TrainingJob {
    fn trainer(&self) -> &Trainer {
        match self {
            Self::InMemory(trainer) => trainer,
            Self::WithRunDirectory(run) => run.trainer(),
        }
    }
}

#[pyclass(frozen, module = "kronrl._native")]
pub struct NativeTrainer {
    job: Mutex<TrainingJob>,
    pending_exception: PendingException,
}

fn convert_to_toml(value: &Bound<'_, PyAny>) -> PyResult<Value> {
    if let Ok(flag) = value.cast::<PyBool>() {
        Ok(flag.is_true().into())
    } else if let Ok(items) = value.cast::<PyList>() {
        Ok(Value::Array(items.iter().map(|item| convert_to_toml(&item)).collect::<PyResult<_>>()?))
    } else if let Ok(table) = value.cast::<PyDict>() {
        Ok(Value::Table(
            table
                .iter()
                .map(|(key, item)| Ok((key.extract()?, convert_to_toml(&item)?)))
                .collect::<PyResult<_>>()?,
        ))
    } else {
        let scalar = value
            .extract::<i64>()
            .map(Value::from)
            .or_else(|_| value.extract::<f64>().map(Value::from))
            .or_else(|_| value.extract::<String>().map(Value::from));
        scalar.map_err(|_| PyTypeError::new_err(format!("{value:?} cannot be a setting")))
    }
}

/// The settings before overrides: those of `initial_policy` if it is given, and otherwise those of
/// `source`.
fn load_base_config(
    source: &str,
    initial_policy: Option<&InferencePolicy>,
    is_in_process: bool,
) -> Result<Config> {
    let Some(mut config) =
        initial_policy.map(|source_policy| source_policy.policy().config.clone())
    else {
        return if source.is_empty() { Ok(Config::default()) } else { Config::load(source, &[]) };
    };
    if is_in_process {
        (config.env.kwargs, config.env.wrappers) = Default::default();
    }
    let is_id_from_user = is_in_process || !source.is_empty();
    require!(
        config.env.find_untrusted_code(is_id_from_user).is_none(),
        "the policy's environment is Python code, which a policy file is not trusted to run: pass the environment itself"
    );
    if is_id_from_user {
        config.env.id = source.into();
    }
    Ok(config)
}

impl NativeTrainer {
    fn lock_job(&self) -> PyResult<MutexGuard<'_, TrainingJob>> {
        self.job
            .try_lock()
            .map_err(|_| PyRuntimeError::new_err("the model is training in another thread"))
    }

    /// Returns the environment's pending exception if there is one, and otherwise converts `error`.
    fn convert_error(pending_exception: &PendingException, error: Error) -> PyErr {
        pending_exception
            .lock()
            .expect("the lock is not poisoned")
            .take()
            .unwrap_or_else(|| error.into())
    }
}

#[pymethods]
impl NativeTrainer {
    /// `env_factory` creates environments in this interpreter. `env_count` is their number,
    /// if they already exist.
    #[new]
    fn new(
        py: Python<'_>,
        source: &str,
        settings: &Bound<'_, PyDict>,
        initial_policy: Option<&InferencePolicy>,
        env_factory: Option<Py<PyAny>>,
        env_count: Option<usize>,
        run_dir: Option<PathBuf>,
    ) -> PyResult<Self> {
        let mut config = load_base_config(source, initial_policy, env_factory.is_some())?;
        if env_factory.is_some() {
            // The GIL serializes environment steps, and some simulators are bound to one thread.
            (config.shards, config.threads) = (Auto::Given(1), Auto::Given(1));
        }
        if let Some(env_count) = env_count {
            // The batch size is preserved. No further environments can be created for evaluation.
            (config.a2c.n_steps, config.env.n_envs, config.eval.episodes) =
                (config.batch_size().div_ceil(env_count), env_count, 0);
        }
        let mut overrides = Vec::new();
        for (name, value) in settings {
            let entry = [Override {
                key: config.resolve_short_name(name.extract()?),
                value: convert_to_toml(&value)?,
            }];
            // A selector is applied immediately, because it determines how later short names
            // resolve.
            if KeyClass::Selector.contains(&entry[0].key) {
                config.set_all(&entry)?;
            }
            overrides.extend(entry);
        }
        config.set_all(&overrides)?;
        let is_env_count_preserved = env_count.is_none_or(|env_count| {
            (config.env.n_envs, config.shards, config.eval.episodes)
                == (env_count, Auto::Given(1), 0)
        });
        if !is_env_count_preserved {
            return Err(Error::Config("an environment object cannot be copied, so it fixes `n_envs`, `shards` and `eval`: pass a function that makes one".into()).into());
        }

        let pending_exception = PendingException::default();
        let job = py.detach(|| {
            let (stack_depth, exception_slot) = (config.env.frame_stack, pending_exception.clone());
            let mut trainer = match env_factory {
                Some(env_factory) => Trainer::with_env(config, move |copies| {
                    wrap_frame_stack(
                        InProcessEnv::create(&env_factory, copies, &exception_slot)?,
                        stack_depth,
                        copies.count,
                    )
                })?,
                None => Trainer::new(config)?,
            };
            trainer
                .config()
                .reject_unused_overrides(&overrides, Some(trainer.policy().spaces()))?;
            if let Some(source_policy) = initial_policy {
                trainer.load_initial_weights(source_policy.policy())?;
            }
            Ok(match run_dir {
                Some(path) => TrainingJob::WithRunDirectory(Run::create(trainer, &path)?.into()),
                None => TrainingJob::InMemory(trainer.into()),
            })
        });
        Ok(Self {
            job: Mutex::new(job.map_err(|error| Self::convert_error(&pending_exception, error))?),
            pending_exception,
        })
    }

    /// Sets `total_timesteps` to the current step count plus `steps`.
    fn add_timesteps(&self, steps: u64) -> PyResult<()> {
        let job = &mut *self.lock_job()?;
        let total = job.trainer().steps().saturating_add(steps);
        Ok(match job {
            TrainingJob::InMemory(trainer) => trainer.set_total_timesteps(total),
            TrainingJob::WithRunDirectory(run) => run.set_total_timesteps(total),
        }?)
    }

    /// Trains without the GIL for about [`SIGNAL_CHECK_INTERVAL`], or until a report is due if
    /// `stop_at_log_interval` is set. Returns whether training is finished, and whether a report is
    /// due.
    fn train_time_slice(
        &self,
        py: Python<'_>,
        stop_at_log_interval: bool,
    ) -> PyResult<(bool, bool)> {
        let job = &mut *self.lock_job()?;
        let (start, start_steps, mut is_report_due) =
            (Instant::now(), job.trainer().steps(), false);
        let mut callback = |trainer: &Trainer| {
            is_report_due = stop_at_log_interval
                && should_log(trainer.config(), &(start_steps..trainer.steps()));
            if is_report_due || start.elapsed() > SIGNAL_CHECK_INTERVAL {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        };
        let result = py.detach(|| match job {
            TrainingJob::InMemory(trainer) => {
                trainer.learn(|trainer| Ok(callback(trainer))).map(|()| trainer.is_finished())
            }
            TrainingJob::WithRunDirectory(run) => {
                run.train_without_saving(|trainer| callback(trainer)).map(|()| run.is_finished())
            }
        });
        Ok((
            result.map_err(|error| Self::convert_error(&self.pending_exception, error))?,
            is_report_due,
        ))
    }

    /// Saves the run, if it has a directory.
    fn flush(&self, py: Python<'_>) -> PyResult<()> {
        if let TrainingJob::WithRunDirectory(run) = &mut *self.lock_job()? {
            py.detach(|| run.save())?;
        }
        Ok(())
    }

    fn steps(&self) -> PyResult<u64> {
        Ok(self.lock_job()?.trainer().steps())
    }

    fn metrics(&self) -> PyResult<HashMap<String, f64>> {
        Ok(self.lock_job()?.trainer().metrics()?.into_iter().collect())
    }

    /// A snapshot of the current policy.
    fn create_inference_policy(&self) -> PyResult<InferencePolicy> {
        let job = self.lock_job()?;
        Ok(InferencePolicy::new(
            job.trainer().policy().copy_to(Backend::Cpu)?,
            job.trainer().steps(),
        ))
    }
}
