//! Where matrices live, and which implementation of the primitives runs on them.

use std::{
    ffi::{CStr, OsStr},
    fmt,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use tch::Device;

use super::device::cuda::{self, Gpu};
use crate::{Error, Result, parallel};

/// One thread does this many multiply-adds, forward and backward, in the time that a GPU needs for
/// the launches and transfers of one vector step.
const GPU_LATENCY_WORK: f64 = 8e6;

/// Where matrices live, and which implementation of the primitives runs on them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    /// The CPU, with tuned kernels.
    Cpu,
    /// The CPU, running the commands that a GPU runs, with LibTorch for the products.
    CpuLibTorch,
    /// A GPU, by index. Get one from [`Backend::cuda`].
    Cuda(usize),
}

/// The arithmetic of a matrix's products. Sums are always accumulated in `f32`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Precision {
    /// IEEE single precision.
    #[default]
    F32,
    /// Stored as `f32`. A GPU's tensor cores round operands to 10 bits of mantissa.
    Tf32,
    /// Stored as bfloat16, with 7 bits of mantissa.
    Bf16,
}

impl Backend {
    /// GPU number `index`, or the reason why it cannot be used.
    pub fn cuda(index: usize) -> Result<Self> {
        Gpu::get(index).map(|_| Self::Cuda(index))
    }

    /// The number of GPUs that LibTorch sees.
    pub fn gpu_count() -> usize {
        cuda::count_gpus()
    }

    /// Whether this is a GPU.
    pub fn is_gpu(self) -> bool {
        matches!(self, Self::Cuda(_))
    }

    /// Whether this is a GPU with tensor cores for TF32 and bfloat16.
    pub fn has_reduced_precision(self) -> bool {
        matches!(self, Self::Cuda(index) if Gpu::get(index).is_ok_and(|gpu| gpu.architecture >= 80))
    }

    /// Whether a GPU is faster than `thread_count` threads, at this many multiply-adds a vector step.
    pub(crate) fn is_gpu_faster(multiply_add_count: f64, thread_count: usize) -> bool {
        multiply_add_count > GPU_LATENCY_WORK * thread_count as f64
    }

    /// How many samples go through a network together: few enough to stay in a core's cache, or
    /// enough to saturate a GPU.
    pub fn block_rows(self) -> usize {
        if self.is_gpu() { 1 << 16 } else { 256 }
    }

    /// How many floats of a convolution's patches are laid out at a time, by the same rule. On a GPU
    /// it also keeps a copy of their images within cuDNN's workspace.
    pub fn block_floats(self) -> usize {
        if self.is_gpu() { 1 << 23 } else { 1 << 17 }
    }

    /// Whether an NVIDIA driver is installed. Unlike [`Backend::cuda`], this is quick.
    pub fn has_gpu_driver() -> bool {
        cuda::has_driver()
    }

    /// Runs `work` on every item: in parallel on the CPU, and otherwise in this thread's queue.
    pub(crate) fn try_for_each<T: Send>(
        self,
        items: &mut [T],
        work: impl Fn(&mut T) -> Result<()> + Sync,
    ) -> Result<()> {
        match self {
            Self::Cpu => parallel::try_for_each(items, work),
            _ => items.iter_mut().try_for_each(work),
        }
    }

    /// Rejects a job of `bytes` that the device's memory cannot hold.
    ///
    /// On the host, the system would grant such an allocation and kill the process later.
    pub fn check_memory(self, bytes: f64, advice: &str) -> Result<()> {
        const ALWAYS_FITS: f64 = 64e6;
        let (limit, memory) = match self {
            _ if bytes < ALWAYS_FITS => return Ok(()),
            Self::Cuda(index) => (Gpu::get(index)?.memory_size as f64, format!("memory on {self}")),
            _ => (read_available_memory() as f64, "memory".into()),
        };
        if bytes <= limit {
            return Ok(());
        }
        Err(Error::Device(format!(
            "this job needs about {:.1} GB of {memory}, and at most {:.1} GB is available\n  {advice}",
            bytes / 1e9,
            limit / 1e9
        )))
    }

    pub(super) fn device(self) -> Device {
        match self {
            Self::Cpu | Self::CpuLibTorch => Device::Cpu,
            Self::Cuda(index) => Device::Cuda(index),
        }
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => write!(f, "cpu"),
            Self::CpuLibTorch => write!(f, "cpu-libtorch"),
            Self::Cuda(index) => write!(f, "cuda:{index}"),
        }
    }
}

fn read_available_memory() -> u64 {
    let Ok(mut system) = sysinfo::System::new() else { return u64::MAX };
    system.refresh_memory();
    let container = system
        .cgroup_limits()
        .map_or(u64::MAX, |limits| limits.total_memory.saturating_sub(limits.rss));
    system.available_memory().min(container)
}

/// Rejects a LibTorch other than the one this program was built for.
pub(super) fn check_version() -> Result<()> {
    let [major, minor, ..] = aoti_torch_abi_version().to_be_bytes();
    let (built, loaded) = (env!("KRONRL_TORCH_VERSION"), format!("{major}.{minor}"));
    if built == loaded {
        return Ok(());
    }
    Err(Error::Device(format!(
        "kronrl was built for LibTorch {built}, but LibTorch {loaded} was loaded\n  check LD_LIBRARY_PATH"
    )))
}

unsafe extern "C" {
    safe fn aoti_torch_abi_version() -> u64;
}

/// The directory that LibTorch was loaded from.
pub fn libtorch_directory() -> PathBuf {
    // SAFETY: all zeros is a valid `Dl_info`. On success its name is a C string that the loader
    // keeps for as long as the library stays loaded, which is the life of the process.
    let library = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        let is_found = libc::dladdr(aoti_torch_abi_version as *const _, &mut info) != 0;
        if is_found { CStr::from_ptr(info.dli_fname) } else { c"" }
    };
    let library = Path::new(OsStr::from_bytes(library.to_bytes()));
    library.parent().and_then(|directory| directory.canonicalize().ok()).unwrap_or_default()
}
