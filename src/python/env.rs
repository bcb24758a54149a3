//! Environments that run in the caller's interpreter.

use std::sync::{Arc, Mutex};

use pyo3::{prelude::*, types::PyBytes};

use crate::{
    Error, Result,
    env::{Copies, Spaces, Step, VecEnv, read_step_result},
};

/// The last exception from an environment, stored so that Python can re-raise the same object.
pub type PendingException = Arc<Mutex<Option<PyErr>>>;

/// Calls a `kronrl._in_process.InProcessEnvAdapter`, which uses a worker's message format.
pub struct InProcessEnv {
    adapter: Py<PyAny>,
    name: String,
    spaces: Spaces,
    pending_exception: PendingException,
}

fn store_exception(pending_exception: &PendingException, name: &str, error: PyErr) -> Error {
    let cause = format!("raised {error}");
    *pending_exception.lock().expect("the lock is not poisoned") = Some(error);
    Error::env(name, cause)
}

impl InProcessEnv {
    /// Creates the adapter by calling `factory` with one seed for each environment.
    pub fn create(
        factory: &Py<PyAny>,
        copies: Copies,
        pending_exception: &PendingException,
    ) -> Result<Box<dyn VecEnv>> {
        let result = Python::attach(|py| -> PyResult<_> {
            let adapter = factory.call1(py, (copies.seeds(),))?;
            Ok((
                adapter.getattr(py, "name")?.extract::<String>(py)?,
                adapter.getattr(py, "spaces")?.extract::<String>(py)?,
                adapter,
            ))
        });
        let (name, spaces, adapter) =
            result.map_err(|error| store_exception(pending_exception, "from Python", error))?;
        let spaces = serde_json::from_str(&spaces).map_err(|cause| Error::env(&name, cause))?;
        Ok(Box::new(Self { adapter, name, spaces, pending_exception: pending_exception.clone() }))
    }

    fn call_adapter(&self, method: &str, actions: &[f32], out: &mut Step) -> Result<()> {
        let result = Python::attach(|py| -> PyResult<_> {
            let message = self
                .adapter
                .bind(py)
                .call_method1(method, (PyBytes::new(py, bytemuck::cast_slice(actions)),))?;
            Ok(read_step_result(message.extract()?, 0..out.env_count(), out))
        });
        result
            .map_err(|error| store_exception(&self.pending_exception, &self.name, error))?
            .map_err(|cause| Error::env(&self.name, cause))
    }
}

impl VecEnv for InProcessEnv {
    fn name(&self) -> &str {
        &self.name
    }

    fn spaces(&self) -> &Spaces {
        &self.spaces
    }

    fn reset(&mut self, out: &mut Step) -> Result<()> {
        self.call_adapter("reset", &[], out)
    }

    fn step(&mut self, actions: &[f32], out: &mut Step) -> Result<()> {
        self.call_adapter("step", actions, out)
    }
}

impl Drop for InProcessEnv {
    fn drop(&mut self) {
        Python::try_attach(|py| {
            self.adapter.call_method0(py, "close").map_err(|error| error.write_unraisable(py, None))
        });
    }
}
