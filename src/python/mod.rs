//! The Python package's extension module. `python/kronrl` wraps it, and `_native.pyi` declares its
//! types.

mod env;
mod policy;
mod trainer;

use std::ffi::OsString;

use pyo3::{
    exceptions::{PyOSError, PyRuntimeError, PyValueError},
    prelude::*,
};

use crate::Error;

impl From<Error> for PyErr {
    fn from(error: Error) -> Self {
        let text = error.to_string();
        match error {
            Error::Config(_) | Error::File { .. } => PyValueError::new_err(text),
            // Python selects the subclass, such as FileNotFoundError, from the errno.
            Error::Io { cause, .. } => PyOSError::new_err((cause.raw_os_error(), text)),
            _ => PyRuntimeError::new_err(text),
        }
    }
}

/// Runs the `kronrl` command, and returns its exit code.
#[pyfunction]
fn main(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| crate::cli::main(arguments))
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    crate::env::set_preferred_interpreter(
        module.py().import("sys")?.getattr("executable")?.extract()?,
    );
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_function(wrap_pyfunction!(main, module)?)?;
    module.add_class::<policy::InferencePolicy>()?;
    module.add_class::<trainer::NativeTrainer>()
}
