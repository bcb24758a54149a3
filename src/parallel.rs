//! Parallel operations that use the current thread pool, or the calling thread outside a pool.
//!
//! Callers partition their work identically in both cases, so results never depend on the thread
//! count.

use std::cell::Cell;

use rayon::prelude::*;

use crate::{Error, Result};

/// The default thread count.
pub fn available_threads() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// A pool of `thread_count` threads.
pub fn create_pool(thread_count: usize) -> Result<rayon::ThreadPool> {
    rayon::ThreadPoolBuilder::new()
        .num_threads(thread_count)
        .build()
        .map_err(|error| Error::Device(format!("cannot start {thread_count} threads: {error}")))
}

thread_local!(static IS_SEQUENTIAL: Cell<bool> = const { Cell::new(false) });

fn is_in_pool() -> bool {
    rayon::current_thread_index().is_some() && !IS_SEQUENTIAL.get()
}

/// Runs `task` on this thread only, even inside a pool.
pub(crate) fn run_sequentially<T>(task: impl FnOnce() -> T) -> T {
    let previous = IS_SEQUENTIAL.replace(true);
    let result = task();
    IS_SEQUENTIAL.set(previous);
    result
}

/// Runs `task` on every item. If several fail, returns the error with the lowest index.
pub(crate) fn try_for_each<T: Send>(
    items: &mut [T],
    task: impl Fn(&mut T) -> Result<()> + Sync,
) -> Result<()> {
    if items.len() > 1 && is_in_pool() {
        items.par_iter_mut().with_max_len(1).map(&task).reduce(|| Ok(()), Result::and)
    } else {
        items.iter_mut().try_for_each(task)
    }
}

/// Runs both closures.
pub(crate) fn join(a: impl FnOnce() + Send, b: impl FnOnce() + Send) {
    if is_in_pool() {
        rayon::join(a, b);
    } else {
        a();
        b();
    }
}
