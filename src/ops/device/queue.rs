//! A queue of commands, and its cache of graphs.
//!
//! The host code of an update runs every time, and records its commands. The first time that a
//! sequence occurs it runs eagerly. The second time it is captured as a graph, which is checked
//! against the eager result. From then on the graph is replayed. A graph runs only for commands
//! equal to those it was captured from, so it cannot hold a stale address, shape or scalar.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    ops::Range,
    time::{Duration, Instant},
};

use tch::{Kind, Tensor};

use super::{
    CURRENT, Command, Executor, Recording,
    cuda::CudaExecutor,
    host::HostExecutor,
    schedule::{Node, find_dependencies, group_commands, list_written_spans},
};
use crate::{
    Error, Result,
    ops::{Backend, storage::Storage},
};

/// A longer recording is launched in parts.
pub(super) const MAX_COMMAND_COUNT: usize = 1024;
/// Beyond this many commands in the cache, new sequences stay eager.
const MAX_CACHED_COMMANDS: usize = 1 << 17;
/// Temporaries come from a ring of this size, so that independent commands seldom share memory.
const SCRATCH_RING_SIZE: usize = 1 << 27;
pub(super) const MAX_SCRATCH_SIZE: usize = SCRATCH_RING_SIZE / 4;
const SCRATCH_ALIGNMENT: usize = 256;

/// What a queue has done.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct QueueStatistics {
    /// Sequences of commands that ran one launch at a time.
    pub eager_count: u64,
    /// Sequences that ran as a graph.
    pub replay_count: u64,
    /// Transfers to the host that waited for every earlier command.
    pub download_count: u64,
    /// Time that a GPU's queue spent compiling kernels, and capturing and checking graphs.
    pub compile_time: Duration,
    /// Why the queue gave up fusion and graphs, if it did.
    pub fallback_reason: Option<String>,
}

/// Records the primitives that a thread calls. On [`Backend::Cpu`] they simply run.
pub struct Queue(Option<Box<ActiveQueue>>);

impl Queue {
    /// A queue on the default stream.
    pub fn new(backend: Backend) -> Result<Self> {
        Self::create(backend, false)
    }

    /// A queue that runs in parallel with others of its kind, and in order with the default stream.
    pub fn with_own_stream(backend: Backend) -> Result<Self> {
        Self::create(backend, true)
    }

    fn create(backend: Backend, has_own_stream: bool) -> Result<Self> {
        let create_queue =
            || ActiveQueue::new(backend, has_own_stream, MAX_COMMAND_COUNT).map(Box::new);
        Ok(Self((backend != Backend::Cpu).then(create_queue).transpose()?))
    }

    /// Runs `work` with this as the thread's queue. Its commands are launched by the end.
    pub fn record<R>(&mut self, work: impl FnOnce() -> Result<R>) -> Result<R> {
        /// Restores the outer queue, even after a panic.
        struct Scope<'a>(&'a mut Queue);

        impl Drop for Scope<'_> {
            fn drop(&mut self) {
                CURRENT.with_borrow_mut(|current| {
                    current.iter_mut().for_each(|queue| queue.recording.clear());
                    std::mem::swap(current, &mut self.0.0);
                });
            }
        }

        if self.0.is_none() {
            return work();
        }
        super::flush()?;
        self.0 = CURRENT.replace(self.0.take());
        let _scope = Scope(self);
        let result = work();
        let flushed = super::flush();
        result.and_then(|value| flushed.map(|()| value))
    }

    /// What it has done. It is empty on [`Backend::Cpu`].
    pub fn statistics(&self) -> QueueStatistics {
        self.0.as_ref().map(|queue| queue.statistics.clone()).unwrap_or_default()
    }
}

struct CachedSequence {
    commands: Vec<Command>,
    graph: Option<usize>,
}

pub(super) struct ActiveQueue {
    pub backend: Backend,
    executor: Box<dyn Executor>,
    recording: Recording,
    capacity: usize,
    scratch: Option<Storage>,
    scratch_offset: usize,
    /// Whether the recording may read temporaries that the previous launch wrote.
    inherits_scratch: bool,
    /// By a hash of their length and their first and last commands.
    sequences: HashMap<u64, Vec<CachedSequence>>,
    hasher: RandomState,
    cached_command_count: usize,
    deferred_error: Option<Error>,
    statistics: QueueStatistics,
}

impl ActiveQueue {
    fn new(backend: Backend, has_own_stream: bool, capacity: usize) -> Result<Self> {
        let executor: Box<dyn Executor> = match backend {
            Backend::Cuda(index) => Box::new(CudaExecutor::new(index, has_own_stream)?),
            _ => {
                // LibTorch looks for CUDA only once, and its CPU convolutions make it look.
                Backend::gpu_count();
                Box::new(HostExecutor::default())
            }
        };
        #[cfg(test)]
        let executor = if capacity > 1 { super::tests::wrap_executor(executor) } else { executor };
        Ok(Self {
            backend,
            executor,
            recording: Recording::default(),
            capacity,
            scratch: None,
            scratch_offset: 0,
            inherits_scratch: false,
            sequences: HashMap::new(),
            hasher: RandomState::new(),
            cached_command_count: 0,
            deferred_error: None,
            statistics: QueueStatistics::default(),
        })
    }

    /// A queue that launches each command at once.
    pub fn new_unbuffered(backend: Backend) -> Result<Self> {
        Self::new(backend, false, 1)
    }

    pub fn stream(&self) -> usize {
        self.executor.stream()
    }

    pub fn submit(&mut self, create_command: impl FnOnce(&mut Recording) -> Command) -> Result<()> {
        let command = create_command(&mut self.recording);
        self.recording.commands.push(command);
        if self.recording.commands.len() < self.capacity { Ok(()) } else { self.launch_recording() }
    }

    pub fn allocate_scratch(&mut self, size: usize) -> Result<usize> {
        let ring = match &self.scratch {
            Some(ring) => ring,
            None => self.scratch.insert(Storage::allocate(self.backend, SCRATCH_RING_SIZE)?),
        };
        let offset =
            if self.scratch_offset + size > SCRATCH_RING_SIZE { 0 } else { self.scratch_offset };
        self.scratch_offset = (offset + size).next_multiple_of(SCRATCH_ALIGNMENT);
        Ok(ring.address + offset)
    }

    pub fn flush(&mut self) -> Result<()> {
        // Each sequence starts at the same temporaries, so that it can equal an earlier one.
        self.scratch_offset = 0;
        self.launch_recording()?;
        self.deferred_error.take().map_or(Ok(()), Err)
    }

    pub fn flush_deferring_error(&mut self) {
        if let Err(error) = self.launch_recording() {
            self.deferred_error.get_or_insert(error);
        }
    }

    pub fn synchronize(&mut self) -> Result<()> {
        self.flush()?;
        self.executor.synchronize()
    }

    pub fn upload(&mut self, address: usize, bytes: &[u8]) -> Result<()> {
        self.flush()?;
        self.executor.upload(address, bytes)
    }

    pub fn download(&mut self, address: usize, out: &mut [u8]) -> Result<()> {
        self.flush()?;
        self.statistics.download_count += 1;
        self.executor.download(address, out)
    }

    fn launch_recording(&mut self) -> Result<()> {
        let mut recording = std::mem::take(&mut self.recording);
        let result = if recording.commands.is_empty() { Ok(()) } else { self.launch(&recording) };
        self.inherits_scratch = self.scratch_offset > 0;
        recording.clear();
        self.recording = recording;
        result
    }

    fn launch(&mut self, recording: &Recording) -> Result<()> {
        let commands = &recording.commands;
        if self.capacity == 1 || self.statistics.fallback_reason.is_some() {
            return self.run_unfused(recording);
        }
        let key = self.hasher.hash_one((commands.len(), commands.first(), commands.last()));
        let candidates = self.sequences.get(&key).map_or(&[][..], Vec::as_slice);
        let index = candidates.iter().position(|sequence| sequence.commands == *commands);
        if let Some(graph) = index.and_then(|index| candidates[index].graph) {
            self.statistics.replay_count += 1;
            return self.executor.replay(graph, recording);
        }

        let (start, mut nodes) = (Instant::now(), group_commands(commands, true));
        if let Err(cause) = self.executor.compile(commands, &nodes) {
            self.fall_back("a fused kernel failed to compile", &cause);
            return self.run_unfused(recording);
        }
        self.statistics.eager_count += 1;
        if let Some(index) = index {
            find_dependencies(commands, &mut nodes);
            let graph = self.capture_and_check(recording, &nodes)?;
            self.sequences.entry(key).or_default()[index].graph = graph;
        } else {
            self.executor.run(recording, &nodes)?;
            if self.cached_command_count > MAX_CACHED_COMMANDS {
                return Ok(());
            }
            self.cached_command_count += commands.len();
            self.sequences
                .entry(key)
                .or_default()
                .push(CachedSequence { commands: commands.clone(), graph: None });
        }
        if self.backend.is_gpu() {
            self.statistics.compile_time += start.elapsed();
        }
        Ok(())
    }

    fn run_unfused(&mut self, recording: &Recording) -> Result<()> {
        let nodes = group_commands(&recording.commands, false);
        self.statistics.eager_count += 1;
        self.executor.compile(&recording.commands, &nodes)?;
        self.executor.run(recording, &nodes)
    }

    fn fall_back(&mut self, event: &str, cause: &dyn std::fmt::Display) {
        let reason = format!("{event}: {cause}");
        eprintln!(
            "warning: {reason}\n  training on {} continues without graphs, which is slower",
            self.backend
        );
        self.statistics.fallback_reason = Some(reason);
    }

    /// Leaves memory as the eager run does, and returns the graph if it gives the same bytes.
    fn capture_and_check(
        &mut self,
        recording: &Recording,
        nodes: &[Node],
    ) -> Result<Option<usize>> {
        let scratch = self
            .scratch
            .as_ref()
            .map_or(0..0, |ring| ring.address..ring.address + SCRATCH_RING_SIZE);
        let all_spans = list_written_spans(&recording.commands);
        let mut results = all_spans.clone();
        results.retain(|span| !scratch.contains(&span.start));
        let inputs = if self.inherits_scratch { &all_spans } else { &results };
        let backups = Backup::allocate(self.backend, inputs)
            .and_then(|before| Ok((before, Backup::allocate(self.backend, &results)?)));
        let prepared = backups
            .and_then(|backups| Ok((backups, self.executor.capture(&recording.commands, nodes)?)));
        let ((before, expected), graph) = match prepared {
            Ok(prepared) => prepared,
            Err(cause) => {
                self.fall_back("a graph could not be captured", &cause);
                return self.executor.run(recording, nodes).map(|()| None);
            }
        };

        let executor = &mut *self.executor;
        before.save(executor)?;
        executor.run(recording, nodes)?;
        expected.save(executor)?;
        before.restore(executor)?;
        let comparison =
            executor.replay(graph, recording).and_then(|()| expected.is_current(executor));
        if matches!(comparison, Ok(true)) {
            return Ok(Some(graph));
        }
        expected.restore(executor)?;
        executor.synchronize()?;
        let cause = comparison.map_or_else(
            |error| error.to_string(),
            |_| "its result differs from the eager one".into(),
        );
        self.fall_back("a captured graph failed its check", &cause);
        Ok(None)
    }
}

/// Storage for a copy of some ranges of device memory.
struct Backup(Vec<(Range<usize>, Storage)>);

impl Backup {
    fn allocate(backend: Backend, spans: &[Range<usize>]) -> Result<Self> {
        let copies = spans
            .iter()
            .map(|span| Ok((span.clone(), Storage::allocate_zeroed(backend, span.len())?)));
        copies.collect::<Result<_>>().map(Self)
    }

    fn save(&self, executor: &mut dyn Executor) -> Result<()> {
        self.0
            .iter()
            .try_for_each(|(span, copy)| executor.copy(copy.address, span.start, span.len()))
    }

    fn restore(&self, executor: &mut dyn Executor) -> Result<()> {
        self.0
            .iter()
            .try_for_each(|(span, copy)| executor.copy(span.start, copy.address, span.len()))
    }

    /// Whether the ranges hold the saved bytes.
    fn is_current(&self, executor: &mut dyn Executor) -> Result<bool> {
        executor.synchronize()?;
        self.0.iter().try_fold(true, |is_equal, (span, copy)| {
            let (size, device) = ([span.len() as i64], copy.backend.device());
            super::host::limit_libtorch_threads(copy.backend);
            // SAFETY: both addresses hold `size` bytes, and outlive the comparison.
            let alias = |address: usize| unsafe {
                Tensor::f_from_blob(address as *const u8, &size, &[1], Kind::Uint8, device)
            };
            Ok(is_equal && alias(span.start)?.f_equal(&alias(copy.address)?)?)
        })
    }
}
