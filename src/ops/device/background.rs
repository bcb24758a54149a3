//! Work on another thread, and on a GPU on a side stream, while the queue continues.

use std::thread::{self, JoinHandle};

use super::{
    cuda::{Event, Gpu},
    with_queue,
};
use crate::{Error, Result, ops::Backend};

/// A computation that started after the commands that were recorded before it. Dropping it waits.
#[derive(Debug)]
pub(crate) struct BackgroundTask<T>(Option<JoinHandle<Result<T>>>);

impl<T: Send + 'static> BackgroundTask<T> {
    /// On a device, `work` may use only the primitives that run in LibTorch, which are traces and
    /// inversions.
    pub fn spawn(
        backend: Backend,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<Self> {
        super::flush()?;
        let start = match backend {
            Backend::Cuda(index) => {
                let event = Event::new(Gpu::get(index)?)?;
                event.record(with_queue(backend, |queue| Ok(queue.stream()))?)?;
                Some((Gpu::get(index)?, event))
            }
            _ => None,
        };
        let thread = thread::Builder::new().spawn(move || {
            if let Some((gpu, event)) = start {
                gpu.enter_side_stream(&event)?;
            }
            work()
        });
        thread
            .map(|thread| Self(Some(thread)))
            .map_err(|error| Error::Device(format!("cannot start a thread: {error}")))
    }

    /// Waits for the result.
    pub fn join(mut self) -> Result<T> {
        let thread = self.0.take().expect("only this method takes the thread");
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

impl<T> Drop for BackgroundTask<T> {
    fn drop(&mut self) {
        let _ = self.0.take().map(JoinHandle::join);
    }
}
