//! Creates environments from their settings.

use serde::Serialize;

use super::{
    Copies, VecEnv, builtin,
    python::{PythonEnv, WorkerError},
    wrap_frame_stack,
};
use crate::{
    Error, Result,
    config::{BUILTIN_ENV_IDS, Env},
    error::{require, suggest_name},
};

const MAX_PYTHON_ENV_COUNT: usize = 1 << 14;

/// The features that environments are created with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum EnvMode {
    /// Stepping only.
    Step,
    /// Stepping and rendering.
    Render,
    /// Stepping with extra checks, which report to
    /// [`Step::contract_violations`](super::Step::contract_violations).
    Check,
}

/// Returns a factory for the environment that `settings` describes.
pub fn create_env_factory(
    settings: &Env,
    mode: EnvMode,
) -> impl Fn(Copies) -> Result<Box<dyn VecEnv>> + use<> {
    let settings = settings.clone();
    move |copies| {
        wrap_frame_stack(create_env(&settings, copies, mode)?, settings.frame_stack, copies.count)
    }
}

fn create_env(settings: &Env, copies: Copies, mode: EnvMode) -> Result<Box<dyn VecEnv>> {
    let id = &settings.id;
    if let Some(task) = builtin::find(id) {
        require!(
            settings.kwargs.is_empty() && settings.wrappers.is_empty(),
            "the built-in `{id}` takes no `env.kwargs` or `env.wrappers`\n  use `gym:{id}` for Gymnasium's"
        );
        return Ok((task.make)(copies, settings.max_episode_steps.explicit_value()));
    }
    let (source, task) = settings.python_task();
    require!(
        source == "gym" || settings.wrappers.is_empty(),
        "`env.wrappers` needs a Gymnasium environment, not `{id}`"
    );
    require!(
        settings.n_envs <= MAX_PYTHON_ENV_COUNT,
        "`env.n_envs` must be at most {MAX_PYTHON_ENV_COUNT} for a Python environment"
    );
    match PythonEnv::start(settings, copies, mode) {
        Ok(env) => Ok(Box::new(env)),
        // An id with no prefix may be a misspelled built-in id.
        Err(WorkerError::Unavailable(cause)) if task == id => {
            Err(Error::env(id, cause + &suggest_name(id, BUILTIN_ENV_IDS)))
        }
        Err(error) => Err(Error::env(id, error)),
    }
}
