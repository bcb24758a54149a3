//! Python environments, in worker processes that this module starts and stops.

mod process;
mod request;
mod step_result;

pub(super) use process::WorkerError;
pub use process::{find_interpreter, set_preferred_interpreter};
pub(crate) use step_result::read_step_result;

use std::{ops::Range, time::Duration};

use self::{process::WorkerProcess, request::WorkerRequest};
use super::{Copies, EnvMode, Frame, Spaces, Step, VecEnv};
use crate::{Error, Result, config, parallel};

/// Python environments, distributed over worker processes that step in parallel.
pub(super) struct PythonEnv {
    name: String,
    spaces: Spaces,
    /// Each worker, and the range of environment indices that it runs.
    workers: Vec<(WorkerProcess, Range<usize>)>,
    env_count: usize,
    /// Workers reset at startup, so their initial observations are sent without a request.
    has_pending_reset: bool,
}

impl PythonEnv {
    /// Starts the workers for `copies`, and waits for their spaces.
    pub fn start(
        settings: &config::Env,
        copies: Copies,
        mode: EnvMode,
    ) -> Result<Self, WorkerError> {
        let total_worker_count =
            settings.workers.explicit_value().unwrap_or_else(parallel::available_threads);
        let mut workers = Vec::new();
        for partition in copies
            .split((total_worker_count * copies.count + settings.n_envs / 2) / settings.n_envs)
        {
            let process = WorkerProcess::start(&WorkerRequest::new(settings, partition, mode))?;
            workers.push((
                process,
                partition.first - copies.first..partition.first - copies.first + partition.count,
            ));
        }
        let mut spaces: Option<Spaces> = None;
        for (process, _) in &mut workers {
            process.receive(b'H')?;
            process.set_timeout(Duration::from_secs_f64(settings.timeout))?;
            let worker_spaces = serde_json::from_slice(process.receive(b'J')?);
            let worker_spaces: Spaces = worker_spaces.map_err(|cause| {
                WorkerError::Failed(format!("has spaces that cannot be read: {cause}"))
            })?;
            worker_spaces.validate().map_err(|cause| {
                WorkerError::Failed(format!("has an unsupported space: {cause}"))
            })?;
            if *spaces.get_or_insert_with(|| worker_spaces.clone()) != worker_spaces {
                return Err(WorkerError::Failed(
                    "has different spaces in different workers".into(),
                ));
            }
        }
        let spaces = spaces.expect("there is a worker");
        Ok(Self {
            name: settings.id.clone(),
            spaces,
            workers,
            env_count: copies.count,
            has_pending_reset: true,
        })
    }

    fn receive_step_results(&mut self, out: &mut Step) -> Result<()> {
        for (process, env_range) in &mut self.workers {
            let message = process.receive(b'O').map_err(|cause| Error::env(&self.name, cause))?;
            read_step_result(message, env_range.clone(), out)
                .map_err(|cause| Error::env(&self.name, cause))?;
        }
        Ok(())
    }
}

impl VecEnv for PythonEnv {
    fn name(&self) -> &str {
        &self.name
    }

    fn spaces(&self) -> &Spaces {
        &self.spaces
    }

    fn reset(&mut self, out: &mut Step) -> Result<()> {
        if !std::mem::take(&mut self.has_pending_reset) {
            for (process, _) in &mut self.workers {
                process.send(b'R', &[]).map_err(|cause| Error::env(&self.name, cause))?;
            }
        }
        self.receive_step_results(out)
    }

    fn step(&mut self, actions: &[f32], out: &mut Step) -> Result<()> {
        let width = actions.len() / self.env_count;
        for (process, env_range) in &mut self.workers {
            let payload =
                bytemuck::cast_slice(&actions[env_range.start * width..env_range.end * width]);
            process.send(b'S', payload).map_err(|cause| Error::env(&self.name, cause))?;
        }
        self.receive_step_results(out)
    }

    fn render(&mut self) -> Result<Frame> {
        let to_env_error = |cause| Error::env(&self.name, cause);
        let (process, _) = &mut self.workers[0];
        process.send(b'D', &[]).map_err(to_env_error)?;
        let (width, rgb) = process
            .receive(b'F')
            .map_err(to_env_error)?
            .split_first_chunk()
            .ok_or_else(|| Error::env(&self.name, "sent no rendered frame"))?;
        Ok(Frame { width: u32::from_le_bytes(*width) as usize, rgb: rgb.into() })
    }
}

impl Drop for PythonEnv {
    /// Closes every channel before waiting for any worker, so that they shut down in parallel.
    fn drop(&mut self) {
        self.workers.iter().for_each(|(process, _)| process.close_channel());
    }
}
