//! Deferred execution, for a GPU and for `cpu-libtorch`.
//!
//! Inside [`Queue::record`], primitives append commands to the thread's queue, which launches them
//! when the host needs a result. Outside, each command is launched at once.

mod background;
mod command;
pub(super) mod cuda;
mod host;
mod mirror;
mod queue;
mod schedule;
mod source;
#[cfg(test)]
mod tests;

use std::{cell::RefCell, sync::Mutex};

pub(crate) use background::BackgroundTask;
pub(super) use command::ConvolutionPass;
pub(crate) use command::{Argument, Command, Domain, Operand, Recording};
pub(crate) use mirror::HostMirror;
pub use queue::{Queue, QueueStatistics};

use self::{
    command::{Convolution, Product},
    queue::ActiveQueue,
    schedule::Node,
};
use super::{Backend, ConvGeometry, Element, Precision, View, ViewMut, Write};
use crate::Result;

/// BLAS splits a product's inner dimension from about this size, and then needs a large workspace.
const SPLIT_INNER_SIZE: usize = 2048;
const SMALL_WORKSPACE_SIZE: usize = 1 << 17;
const LARGE_WORKSPACE_SIZE: usize = 1 << 23;
const CONVOLUTION_WORKSPACE_SIZE: usize = 1 << 25;

/// What runs a queue's commands, in the order of the calls.
trait Executor: Send {
    /// Prepares the kernels of `nodes`. It runs nothing.
    fn compile(&mut self, commands: &[Command], nodes: &[Node]) -> Result<()>;
    /// Runs compiled `nodes` one after another.
    fn run(&mut self, recording: &Recording, nodes: &[Node]) -> Result<()>;
    /// Makes a graph of compiled `nodes`, and returns its index. It runs nothing.
    fn capture(&mut self, commands: &[Command], nodes: &[Node]) -> Result<usize>;
    /// Runs the graph that was captured from the same commands, with the scalars of `recording`.
    fn replay(&mut self, graph: usize, recording: &Recording) -> Result<()>;
    fn copy(&mut self, to: usize, from: usize, size: usize) -> Result<()>;
    fn upload(&mut self, address: usize, bytes: &[u8]) -> Result<()>;
    /// Waits for the result.
    fn download(&mut self, address: usize, out: &mut [u8]) -> Result<()>;
    fn synchronize(&mut self) -> Result<()>;
    /// The CUDA stream, as an address. Zero is the default stream.
    fn stream(&self) -> usize {
        0
    }
}

thread_local!(static CURRENT: RefCell<Option<Box<ActiveQueue>>> = const { RefCell::new(None) });

/// Calls `work` with this thread's queue if that is for `backend`, else with an unbuffered one.
fn with_queue<R>(backend: Backend, work: impl FnOnce(&mut ActiveQueue) -> Result<R>) -> Result<R> {
    static UNBUFFERED: Mutex<Vec<ActiveQueue>> = Mutex::new(Vec::new());
    CURRENT.with_borrow_mut(|current| match current {
        Some(queue) if queue.backend == backend => work(queue),
        _ => {
            let mut queues = UNBUFFERED.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
            if queues.iter().all(|queue| queue.backend != backend) {
                queues.push(ActiveQueue::new_unbuffered(backend)?);
            }
            work(
                queues
                    .iter_mut()
                    .find(|queue| queue.backend == backend)
                    .expect("it was just added"),
            )
        }
    })
}

/// Launches this thread's recorded commands, without waiting for them.
pub(crate) fn flush() -> Result<()> {
    CURRENT.with_borrow_mut(|current| current.as_mut().map_or(Ok(()), |queue| queue.flush()))
}

/// Launches this thread's recorded commands, and waits for them.
pub(crate) fn synchronize() -> Result<()> {
    CURRENT.with_borrow_mut(|current| current.as_mut().map_or(Ok(()), |queue| queue.synchronize()))
}

/// [`flush`] for a destructor. A failure is reported by the queue's next flush.
pub(super) fn flush_before_release() {
    let _ = CURRENT.try_with(|current| {
        if let Some(queue) = current.try_borrow_mut().ok().as_mut().and_then(|queue| queue.as_mut())
        {
            queue.flush_deferring_error();
        }
    });
}

pub(super) fn submit(
    backend: Backend,
    create_command: impl FnOnce(&mut Recording) -> Command,
) -> Result<()> {
    with_queue(backend, |queue| queue.submit(create_command))
}

pub(super) fn upload(backend: Backend, address: usize, bytes: &[u8]) -> Result<()> {
    with_queue(backend, |queue| queue.upload(address, bytes))
}

pub(super) fn download(backend: Backend, address: usize, out: &mut [u8]) -> Result<()> {
    with_queue(backend, |queue| queue.download(address, out))
}

/// Calls `work` with a temporary matrix of unspecified contents. `work` must not upload or download.
pub(super) fn with_scratch<T: Element>(
    backend: Backend,
    shape: (usize, usize),
    precision: Precision,
    work: impl FnOnce(ViewMut<T>) -> Result<()>,
) -> Result<()> {
    let size = shape.0 * shape.1 * size_of::<T>();
    // Threads share an unbuffered queue, so its ring cannot hold a value between two commands.
    let is_recording = CURRENT
        .with_borrow(|current| current.as_ref().is_some_and(|queue| queue.backend == backend));
    if size > queue::MAX_SCRATCH_SIZE || !is_recording {
        let storage = super::storage::Storage::allocate(backend, size)?;
        // SAFETY: the storage is large enough for this shape, and nothing else refers to it.
        return work(unsafe {
            View::from_address(storage.address, shape, backend, precision).assume_exclusive()
        });
    }
    let address = with_queue(backend, |queue| queue.allocate_scratch(size))?;
    // SAFETY: the queue owns this memory, and reuses it only for later commands.
    work(unsafe { View::from_address(address, shape, backend, precision).assume_exclusive() })
}

fn allocate_workspace(backend: Backend, size: usize) -> Result<Operand> {
    let address = with_queue(backend, |queue| queue.allocate_scratch(size))?;
    // SAFETY: the view only describes the memory.
    Ok(unsafe { View::<u8>::from_address(address, (1, size), backend, Precision::F32) }
        .to_operand(true))
}

/// Whether BLAS has a product for the storage types of these operands.
pub(super) fn is_blas_product(out: View, a: View, b: View) -> bool {
    let [out, a, b] = [out, a, b].map(|view| view.precision() == Precision::Bf16);
    a == b && (a || !out)
}

/// out ← scale·a·b, or out + that, by BLAS.
pub(super) fn submit_product(
    out: ViewMut,
    a: View,
    b: View,
    scale: Option<f32>,
    write: Write,
) -> Result<()> {
    let (backend, out) = (a.backend(), out.view());
    assert!(out.backend() == backend && b.backend() == backend && out.has_contiguous_rows());
    assert!(
        is_blas_product(out, a, b)
            && out.shape() == (a.shape().0, b.shape().1)
            && a.shape().1 == b.shape().0
    );
    if out.len() == 0 {
        return Ok(());
    }
    let size =
        if a.shape().1 < SPLIT_INNER_SIZE { SMALL_WORKSPACE_SIZE } else { LARGE_WORKSPACE_SIZE };
    let workspace = allocate_workspace(backend, size)?;
    submit(backend, |recording| {
        let factors =
            scale.map(|scale| recording.push_scalar([scale, f32::from(write == Write::Add)]));
        let (out, a, b) = (out.to_operand(true), a.to_operand(false), b.to_operand(false));
        Command::Product(Box::new(Product { out, a, b, workspace, factors, write }))
    })
}

/// One pass of a convolution. The caller holds exclusively the operand that `pass` writes.
pub(super) fn submit_convolution(
    pass: ConvolutionPass,
    geometry: ConvGeometry,
    images: View,
    filter: View,
    outputs: View,
) -> Result<()> {
    let (backend, count, channels) = (images.backend(), images.shape().0, filter.shape().0);
    assert!([images, filter, outputs].iter().all(|view| {
        view.is_contiguous() && view.backend() == backend && view.precision() == images.precision()
    }));
    assert!(
        images.shape().1 == geometry.image.size()
            && outputs.shape() == (count * geometry.positions(), channels)
    );
    let convolution = Convolution {
        pass,
        geometry,
        images: images.to_operand(pass == ConvolutionPass::InputGradient),
        filter: filter.to_operand(pass == ConvolutionPass::FilterGradient),
        outputs: outputs.to_operand(pass == ConvolutionPass::Forward),
        workspace: allocate_workspace(backend, CONVOLUTION_WORKSPACE_SIZE)?,
    };
    submit(backend, |_| Command::Convolution(Box::new(convolution)))
}
