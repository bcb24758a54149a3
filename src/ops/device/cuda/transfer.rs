//! Streams, events, and transfers through pinned memory.

use std::{ops::Range, ptr, slice};

use cudarc::driver::{result as driver, sys};

use super::Gpu;
use crate::Result;

pub(super) struct Stream {
    pub handle: usize,
    gpu: &'static Gpu,
}

impl Stream {
    /// A blocking stream runs in order with the default stream.
    pub fn new(gpu: &'static Gpu, is_blocking: bool) -> Result<Self> {
        use driver::stream::StreamKind;
        gpu.bind()?;
        let kind = if is_blocking { StreamKind::Default } else { StreamKind::NonBlocking };
        Ok(Self { handle: driver::stream::create(kind)? as usize, gpu })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: this value owns the stream. The driver finishes its work first.
        let _ = self.gpu.bind().map(|()| unsafe { driver::stream::destroy(self.handle as _) });
    }
}

/// A point in a stream.
pub(in crate::ops) struct Event {
    handle: usize,
    gpu: &'static Gpu,
}

impl Event {
    pub fn new(gpu: &'static Gpu) -> Result<Self> {
        gpu.bind()?;
        Ok(Self {
            handle: driver::event::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING)? as usize,
            gpu,
        })
    }

    /// Moves the event to the current end of `stream`, which must be a queue's.
    pub fn record(&self, stream: usize) -> Result<()> {
        // SAFETY: both handles are alive.
        Ok(unsafe { driver::event::record(self.handle as _, stream as _) }?)
    }

    /// Makes later work on `stream` wait for the event.
    pub(super) fn block_stream(&self, stream: usize) -> Result<()> {
        // SAFETY: both handles are alive.
        Ok(unsafe { sys::cuStreamWaitEvent(stream as _, self.handle as _, 0) }.result()?)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: this value owns the event.
        let _ = self.gpu.bind().map(|()| unsafe { driver::event::destroy(self.handle as _) });
    }
}

/// Page-locked host memory, which a GPU copies without the CPU.
pub(super) struct PinnedBuffer {
    address: usize,
    pub size: usize,
    gpu: &'static Gpu,
}

impl PinnedBuffer {
    pub fn new(gpu: &'static Gpu, size: usize) -> Result<Self> {
        gpu.bind()?;
        // SAFETY: the memory is initialised before any use.
        let address = unsafe {
            let memory = driver::malloc_host(size.max(1), 0)?;
            ptr::write_bytes(memory.cast::<u8>(), 0, size);
            memory.expose_provenance()
        };
        Ok(Self { address, size, gpu })
    }

    /// # Safety
    /// No transfer may be writing these bytes, nor reading them if the caller writes.
    pub unsafe fn get_bytes(&mut self, range: Range<usize>) -> &mut [u8] {
        assert!(range.start <= range.end && range.end <= self.size);
        // SAFETY: the range is inside the buffer, and the caller's promise.
        unsafe { slice::from_raw_parts_mut((self.address + range.start) as *mut u8, range.len()) }
    }

    /// Queues a copy of device memory to this buffer, from `offset` on.
    pub fn start_download(
        &mut self,
        offset: usize,
        span: Range<usize>,
        stream: usize,
    ) -> Result<()> {
        assert!(offset + span.len() <= self.size);
        let destination = (self.address + offset) as *mut _;
        // SAFETY: both ranges are allocated, and the driver finishes the copy before it frees either.
        Ok(unsafe {
            sys::cuMemcpyDtoHAsync_v2(destination, span.start as u64, span.len(), stream as _)
        }
        .result()?)
    }
}

impl Drop for PinnedBuffer {
    fn drop(&mut self) {
        // SAFETY: this value owns the memory, and no transfer uses it once the context is idle.
        let _ = self.gpu.run_outside_captures(|| unsafe {
            driver::ctx::synchronize().and_then(|()| driver::free_host(self.address as _))
        });
    }
}

/// A download on a stream of its own, which runs beside the commands that follow it.
pub(in crate::ops) struct AsyncDownload {
    buffer: PinnedBuffer,
    source_ready: Event,
    stream: Stream,
}

impl AsyncDownload {
    pub fn new(gpu_index: usize, size: usize) -> Result<Self> {
        let gpu = Gpu::get(gpu_index)?;
        Ok(Self {
            buffer: PinnedBuffer::new(gpu, size)?,
            source_ready: Event::new(gpu)?,
            stream: Stream::new(gpu, false)?,
        })
    }

    /// Copies `span` once `source_stream` has finished its current work.
    pub fn start(&mut self, source_stream: usize, span: Range<usize>) -> Result<()> {
        self.stream.gpu.bind()?;
        self.source_ready.record(source_stream)?;
        self.source_ready.block_stream(self.stream.handle)?;
        self.buffer.start_download(0, span, self.stream.handle)
    }

    /// Waits for the copy, and returns the whole buffer.
    pub fn finish(&mut self) -> Result<&[u8]> {
        self.stream.gpu.bind()?;
        // SAFETY: the stream is alive, and idle afterwards.
        unsafe {
            driver::stream::synchronize(self.stream.handle as _)?;
            Ok(self.buffer.get_bytes(0..self.buffer.size))
        }
    }
}
