//! Converts SIGINT and SIGTERM to a request to save and exit.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
};

use signal_hook::{
    consts::{SIGINT, SIGTERM, SIGXFSZ},
    flag,
};

use crate::{Error, Result};

/// The number of the signal that requested a shutdown, or zero.
pub struct ShutdownSignal(Arc<AtomicUsize>);

impl ShutdownSignal {
    /// Installs the signal handlers. A second SIGINT terminates the process immediately.
    pub fn install_handlers() -> Result<Self> {
        let (signal, was_interrupted) =
            (Arc::<AtomicUsize>::default(), Arc::<AtomicBool>::default());
        let register = || {
            flag::register_conditional_default(SIGINT, was_interrupted.clone())?;
            flag::register(SIGINT, was_interrupted.clone())?;
            flag::register_usize(SIGINT, signal.clone(), SIGINT as usize)?;
            flag::register_usize(SIGTERM, signal.clone(), SIGTERM as usize)?;
            // With a handler, exceeding the file size limit is an I/O error instead of fatal.
            flag::register(SIGXFSZ, Arc::default())
        };
        register().map_err(|cause| Error::Device(format!("cannot handle signals: {cause}")))?;
        Ok(Self(signal))
    }

    pub fn is_requested(&self) -> bool {
        self.0.load(Relaxed) != 0
    }

    /// The shell's exit code for a process that the signal terminated.
    pub fn exit_code(&self) -> u8 {
        128 + self.0.load(Relaxed) as u8
    }
}
