//! Runs commands on a GPU: one launch at a time, or captured as a CUDA graph.
//!
//! No command allocates, since temporaries and workspaces come from the queue. So the driver's own
//! stream capture is safe, and each node can be given exactly the dependencies of its memory accesses.

use std::{ffi::c_void, ptr, slice};

use cudarc::driver::{result as driver, sys};

use super::{
    Gpu,
    blas::Blas,
    compiler::MAX_BLOCK_SIZE,
    dnn::Dnn,
    transfer::{PinnedBuffer, Stream},
};
use crate::{
    Result,
    kernels::WARP,
    ops::{
        Backend,
        device::{
            Command, Executor, Recording, queue::MAX_COMMAND_COUNT, schedule::Node,
            source::KernelLaunch,
        },
        storage::Storage,
    },
};

/// No command has more bytes of scalars than this.
const MAX_SCALAR_SIZE: usize = 128;
/// Transfers pass through a pinned ring of this size, and larger ones go in parts.
const STAGING_SIZE: usize = 1 << 23;
/// A small kernel is spread over at least this many blocks, to use every multiprocessor.
const MIN_BLOCK_COUNT: usize = 128;

pub(in crate::ops::device) struct CudaExecutor {
    gpu: &'static Gpu,
    /// Without one, work goes to the default stream.
    own_stream: Option<Stream>,
    /// The default stream cannot be captured, and a blocking one would stop other threads using it.
    capture_stream: Stream,
    staging: PinnedBuffer,
    staging_offset: usize,
    scalars: Storage,
    blas: Option<Blas>,
    dnn: Option<Dnn>,
    /// The launch and the function of each node that was last compiled, unless it is a library call.
    kernels: Vec<Option<(KernelLaunch, usize)>>,
    graphs: Vec<usize>,
}

impl CudaExecutor {
    pub fn new(gpu_index: usize, has_own_stream: bool) -> Result<Self> {
        let gpu = Gpu::get(gpu_index)?;
        Ok(Self {
            gpu,
            own_stream: has_own_stream.then(|| Stream::new(gpu, true)).transpose()?,
            capture_stream: Stream::new(gpu, false)?,
            staging: PinnedBuffer::new(gpu, STAGING_SIZE)?,
            staging_offset: 0,
            scalars: Storage::allocate_zeroed(
                Backend::Cuda(gpu_index),
                MAX_COMMAND_COUNT * MAX_SCALAR_SIZE,
            )?,
            blas: None,
            dnn: None,
            kernels: Vec::new(),
            graphs: Vec::new(),
        })
    }

    /// Returns the offset of `size` bytes of the staging ring that no transfer is using.
    fn reserve_staging(&mut self, size: usize) -> Result<usize> {
        if self.staging_offset + size > STAGING_SIZE {
            self.synchronize()?;
        }
        let offset = self.staging_offset;
        self.staging_offset = (offset + size).next_multiple_of(64);
        Ok(offset)
    }

    fn upload_scalars(&mut self, recording: &Recording) -> Result<()> {
        assert!(recording.scalars.len() <= MAX_COMMAND_COUNT * MAX_SCALAR_SIZE);
        self.upload(self.scalars.address, &recording.scalars)
    }

    fn launch_node(
        &mut self,
        commands: &[Command],
        nodes: &[Node],
        index: usize,
        stream: usize,
    ) -> Result<()> {
        match (&commands[nodes[index].commands.start], &mut self.kernels[index]) {
            (Command::Product(product), _) => {
                let blas = match &mut self.blas {
                    Some(blas) => blas,
                    None => self.blas.insert(Blas::new(self.gpu)?),
                };
                blas.multiply(product, self.scalars.address, stream)
            }
            (Command::Convolution(convolution), _) => {
                let dnn = match &mut self.dnn {
                    Some(dnn) => dnn,
                    None => self.dnn.insert(Dnn::new(self.gpu)?),
                };
                dnn.convolve(convolution, stream)
            }
            (Command::Kernel { .. }, kernel) => {
                let (launch, function) = kernel.as_mut().expect("the nodes were compiled");
                let thread_count = launch.domain.count_threads();
                let block_size = (thread_count / MIN_BLOCK_COUNT)
                    .next_multiple_of(WARP)
                    .clamp(WARP, MAX_BLOCK_SIZE);
                let (grid, block) =
                    ((thread_count.div_ceil(block_size) as u32, 1, 1), (block_size as u32, 1, 1));
                let mut parameters: Vec<*mut c_void> =
                    launch.words.iter_mut().map(|word| ptr::from_mut(word).cast()).collect();
                // SAFETY: the function was generated for these parameters, which are views of
                // allocated device memory.
                Ok(unsafe {
                    driver::launch_kernel(
                        *function as _,
                        grid,
                        block,
                        0,
                        stream as _,
                        &mut parameters,
                    )
                }?)
            }
        }
    }

    fn capture_nodes(&mut self, commands: &[Command], nodes: &[Node]) -> Result<()> {
        let stream = self.capture_stream.handle;
        // The last graph nodes of each launch. A library call may make several.
        let mut frontiers: Vec<Vec<sys::CUgraphNode>> = Vec::new();
        for (index, node) in nodes.iter().enumerate() {
            let mut dependencies: Vec<_> = node
                .dependencies
                .iter()
                .flat_map(|&earlier| &frontiers[earlier])
                .copied()
                .collect();
            let replaces =
                sys::CUstreamUpdateCaptureDependencies_flags::CU_STREAM_SET_CAPTURE_DEPENDENCIES
                    as u32;
            let list =
                if dependencies.is_empty() { ptr::null_mut() } else { dependencies.as_mut_ptr() };
            // SAFETY: the stream is capturing, and the nodes belong to its graph.
            unsafe {
                sys::cuStreamUpdateCaptureDependencies_v2(
                    stream as _,
                    list,
                    ptr::null(),
                    dependencies.len(),
                    replaces,
                )
            }
            .result()?;
            self.launch_node(commands, nodes, index, stream)?;

            let mut status = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
            let (mut frontier, mut edges, mut count) = (ptr::null(), ptr::null(), 0);
            // SAFETY: the driver's list of `count` nodes is valid until the stream's next call.
            frontiers.push(unsafe {
                sys::cuStreamGetCaptureInfo_v3(
                    stream as _,
                    &mut status,
                    ptr::null_mut(),
                    ptr::null_mut(),
                    &mut frontier,
                    &mut edges,
                    &mut count,
                )
                .result()?;
                if count == 0 {
                    Vec::new()
                } else {
                    slice::from_raw_parts(frontier, count).to_vec()
                }
            });
        }
        Ok(())
    }
}

impl Executor for CudaExecutor {
    fn compile(&mut self, commands: &[Command], nodes: &[Node]) -> Result<()> {
        let launches: Vec<_> = nodes
            .iter()
            .map(|node| KernelLaunch::new(&commands[node.commands.clone()], self.scalars.address))
            .collect();
        let entry_points: Vec<_> =
            launches.iter().flatten().map(|launch| &launch.entry_point).collect();
        let mut functions = self.gpu.load_functions(&entry_points)?.into_iter();
        self.kernels =
            launches.into_iter().map(|launch| Some((launch?, functions.next()?))).collect();
        Ok(())
    }

    fn run(&mut self, recording: &Recording, nodes: &[Node]) -> Result<()> {
        self.upload_scalars(recording)?;
        (0..nodes.len()).try_for_each(|index| {
            self.launch_node(&recording.commands, nodes, index, self.stream())
        })
    }

    fn capture(&mut self, commands: &[Command], nodes: &[Node]) -> Result<usize> {
        self.gpu.bind()?;
        let _guard = self.gpu.capture_lock.read();
        let (stream, mut executable) =
            (self.capture_stream.handle as sys::CUstream, ptr::null_mut());
        // SAFETY: the capture is always ended, and its graph destroyed once it is instantiated.
        unsafe {
            driver::stream::begin_capture(
                stream,
                sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED,
            )?;
            let captured = self.capture_nodes(commands, nodes);
            let graph = driver::stream::end_capture(stream);
            let instantiated = captured.and_then(|()| {
                Ok(sys::cuGraphInstantiateWithFlags(&mut executable, graph?, 0).result()?)
            });
            let _ = graph.and_then(|graph| driver::graph::destroy(graph));
            instantiated?;
        }
        self.graphs.push(executable as usize);
        Ok(self.graphs.len() - 1)
    }

    fn replay(&mut self, graph: usize, recording: &Recording) -> Result<()> {
        self.upload_scalars(recording)?;
        // SAFETY: the graph's commands equal the recording's, so its addresses are allocated.
        Ok(unsafe { driver::graph::launch(self.graphs[graph] as _, self.stream() as _) }?)
    }

    fn copy(&mut self, to: usize, from: usize, size: usize) -> Result<()> {
        self.gpu.bind()?;
        // SAFETY: the queue passes ranges inside allocations.
        Ok(unsafe { driver::memcpy_dtod_async(to as u64, from as u64, size, self.stream() as _) }?)
    }

    fn upload(&mut self, address: usize, bytes: &[u8]) -> Result<()> {
        self.gpu.bind()?;
        for (index, part) in bytes.chunks(STAGING_SIZE).enumerate() {
            let (offset, stream) = (self.reserve_staging(part.len())?, self.stream());
            // SAFETY: the reserved bytes stay unused until the stream has been synchronised.
            unsafe {
                let staged = self.staging.get_bytes(offset..offset + part.len());
                staged.copy_from_slice(part);
                driver::memcpy_htod_async(
                    (address + index * STAGING_SIZE) as u64,
                    staged,
                    stream as _,
                )?;
            }
        }
        Ok(())
    }

    fn download(&mut self, address: usize, out: &mut [u8]) -> Result<()> {
        self.gpu.bind()?;
        for (index, part) in out.chunks_mut(STAGING_SIZE).enumerate() {
            let (offset, start) =
                (self.reserve_staging(part.len())?, address + index * STAGING_SIZE);
            self.staging.start_download(offset, start..start + part.len(), self.stream())?;
            self.synchronize()?;
            // SAFETY: the stream is idle.
            part.copy_from_slice(unsafe { self.staging.get_bytes(offset..offset + part.len()) });
        }
        Ok(())
    }

    fn synchronize(&mut self) -> Result<()> {
        self.gpu.bind()?;
        // SAFETY: the stream is alive.
        unsafe { driver::stream::synchronize(self.stream() as _) }?;
        self.staging_offset = 0;
        Ok(())
    }

    fn stream(&self) -> usize {
        self.own_stream.as_ref().map_or(0, |stream| stream.handle)
    }
}

impl Drop for CudaExecutor {
    fn drop(&mut self) {
        let _ = self.synchronize();
        for &graph in &self.graphs {
            // SAFETY: this value owns the graph, which is not running.
            let _ = unsafe { driver::graph::exec_destroy(graph as _) };
        }
    }
}
