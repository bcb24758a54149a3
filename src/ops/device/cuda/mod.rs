//! CUDA: loading its libraries, and one context for each GPU.
//!
//! The driver comes through `cudarc`. cuBLAS, cuDNN and NVRTC are the copies that LibTorch ships
//! with, since a system-wide toolkit of another version would not match their other parts.

mod blas;
pub(super) mod compiler;
mod dnn;
mod executor;
mod transfer;

use std::{
    collections::HashMap,
    ffi::c_void,
    ptr,
    sync::{Mutex, OnceLock, RwLock},
};

use cudarc::driver::{
    DriverError, result as driver,
    sys::{self, CUdevice_attribute, CUresult},
};
use libloading::Library;

pub(super) use self::{
    executor::CudaExecutor,
    transfer::{AsyncDownload, Event},
};
use super::source::EntryPoint;
use crate::{Error, Result, ops::libtorch_directory};

/// The oldest driver API with the stream capture calls that are used, as 1000·major + 10·minor.
const MIN_DRIVER_VERSION: i32 = 12_030;

/// Declares C functions that are looked up in a library when the struct is loaded.
macro_rules! declare_functions {
    ($(#[$doc:meta])* $name:ident { $($function:ident: fn($($parameter:ty),*) -> $status:ty;)+ }) => {
        $(#[$doc])*
        #[allow(non_snake_case)]
        pub(super) struct $name {
            $($function: unsafe extern "C" fn($($parameter),*) -> $status,)+
        }

        impl $name {
            pub(super) fn load(library: &'static libloading::Library) -> std::result::Result<Self, libloading::Error> {
                // SAFETY: the types are those of the library's header, and it is never unloaded.
                unsafe { Ok(Self { $($function: *library.get(stringify!($function))?,)+ }) }
            }
        }
    };
}
use declare_functions;

declare_functions! {
    /// The functions of LibTorch's stable C interface that `tch` lacks. Zero is success.
    StreamFunctions {
        torch_get_cuda_stream_from_pool: fn(bool, i32, *mut *mut c_void) -> i32;
        torch_set_current_cuda_stream: fn(*mut c_void, i32) -> i32;
    }
}

/// Loads a library for the life of the process.
fn load_library(name: impl libloading::AsFilename) -> Result<&'static Library, libloading::Error> {
    // SAFETY: these libraries' initialisers only register themselves.
    unsafe { Library::new(name) }.map(|library| &*Box::leak(Box::new(library)))
}

pub(in crate::ops) fn has_driver() -> bool {
    load_library("libcuda.so.1").is_ok()
}

pub(in crate::ops) fn count_gpus() -> usize {
    Libraries::get().map_or(0, |libraries| libraries.gpus.len())
}

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        let description =
            error.error_string().map_or("unknown error".into(), |text| text.to_string_lossy());
        match error.0 {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
                Self::OutOfGpuMemory("the CUDA driver cannot allocate more".into())
            }
            code => Self::Device(format!("the CUDA driver reported {code:?}: {description}")),
        }
    }
}

struct Libraries {
    streams: StreamFunctions,
    blas: blas::BlasFunctions,
    dnn: dnn::DnnFunctions,
    gpus: Vec<OnceLock<Result<Gpu, String>>>,
}

impl Libraries {
    /// Loads them the first time. Linking them would double every start-up.
    fn get() -> Result<&'static Self, &'static String> {
        static LOADED: OnceLock<Result<Libraries, String>> = OnceLock::new();
        let loaded = LOADED.get_or_init(|| {
            if !has_driver() {
                return Err("no NVIDIA driver is installed".into());
            }
            let libraries = Self::load().map_err(|error| {
                format!(
                    "the LibTorch in {} has no usable CUDA support ({error})",
                    libtorch_directory().display()
                )
            })?;
            if libraries.gpus.is_empty() {
                return Err("the NVIDIA driver shows no GPU that this LibTorch can use".into());
            }
            Ok(libraries)
        });
        loaded.as_ref()
    }

    fn load() -> Result<Self, libloading::Error> {
        let torch = load_library(libtorch_directory().join("libtorch_cuda.so"))?;
        // LibTorch would load this on demand, but fails if two threads demand it at once.
        load_library(libtorch_directory().join("libtorch_cuda_linalg.so"))?;
        Ok(Self {
            streams: StreamFunctions::load(torch)?,
            // A lookup in a library also searches those that it depends on.
            blas: blas::BlasFunctions::load(torch)?,
            dnn: dnn::DnnFunctions::load(torch)?,
            gpus: (0..tch::Cuda::device_count()).map(|_| OnceLock::new()).collect(),
        })
    }
}

/// One GPU. Handles are kept as addresses, since the driver accepts them on any thread.
pub(in crate::ops) struct Gpu {
    index: usize,
    /// The primary context, which LibTorch uses too.
    context: usize,
    /// The compute capability, as 10·major + minor.
    pub architecture: u32,
    pub memory_size: usize,
    libraries: &'static Libraries,
    side_stream: OnceLock<usize>,
    functions: Mutex<HashMap<EntryPoint, usize>>,
    /// Each stream capture holds this for reading.
    capture_lock: RwLock<()>,
}

impl Gpu {
    /// GPU number `index`, or the reason why it cannot be used.
    pub fn get(index: usize) -> Result<&'static Self> {
        let find_gpu = || {
            let libraries = Libraries::get().map_err(String::clone)?;
            let Some(gpu) = libraries.gpus.get(index) else {
                return Err(format!(
                    "this machine has {} GPU(s), counted from 0",
                    libraries.gpus.len()
                ));
            };
            let gpu =
                gpu.get_or_init(|| Self::open(index, libraries).map_err(|error| error.to_string()));
            gpu.as_ref().map_err(String::clone)
        };
        find_gpu()
            .map_err(|reason| Error::Device(format!("cannot use CUDA device {index}: {reason}")))
    }

    fn open(index: usize, libraries: &'static Libraries) -> Result<Self> {
        driver::init()?;
        let (device, mut driver_version) = (driver::device::get(index as i32)?, 0);
        // SAFETY: `device` is a valid device, and `driver_version` a valid integer.
        let gpu = unsafe {
            sys::cuDriverGetVersion(&mut driver_version).result()?;
            let major = driver::device::get_attribute(
                device,
                CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            )?;
            let minor = driver::device::get_attribute(
                device,
                CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )?;
            Self {
                index,
                context: driver::primary_ctx::retain(device)? as usize,
                architecture: (10 * major + minor) as u32,
                memory_size: driver::device::total_mem(device)?,
                libraries,
                side_stream: OnceLock::new(),
                functions: Mutex::default(),
                capture_lock: RwLock::default(),
            }
        };
        let reject = |cause: &dyn std::fmt::Display| {
            let name = driver::device::get_name(device).unwrap_or_default();
            let capability = f64::from(gpu.architecture) / 10.0;
            Error::Device(format!(
                "{name} (compute capability {capability:.1}) is not supported: {cause}\n  use `--device cpu`, or a LibTorch and a driver that support this GPU"
            ))
        };
        if driver_version < MIN_DRIVER_VERSION {
            return Err(reject(&"its driver is older than CUDA 12.3"));
        }
        compiler::check_architecture(gpu.architecture).map_err(|cause| reject(&cause))?;
        // LibTorch's own kernels must run on it too.
        let ones = tch::Tensor::f_ones([1], (tch::Kind::Float, tch::Device::Cuda(index)));
        match ones.and_then(|ones| ones.f_double_value(&[0])).map_err(Error::from) {
            Ok(_) => Ok(gpu),
            Err(error @ Error::OutOfGpuMemory(_)) => Err(error),
            Err(cause) => Err(reject(&cause)),
        }
    }

    /// Makes this the calling thread's GPU.
    fn bind(&self) -> Result<()> {
        // SAFETY: the context is retained for the life of the process.
        Ok(unsafe { driver::ctx::set_current(self.context as _) }?)
    }

    /// Runs a call that may synchronize the whole context, which would invalidate another thread's
    /// stream capture.
    fn run_outside_captures<R>(&self, call: impl FnOnce() -> R) -> Result<R> {
        let _guard = self.capture_lock.write();
        self.bind().map(|()| call())
    }

    /// Zeroes `size` allocated bytes, on the default stream.
    pub fn clear_memory(&self, address: usize, size: usize) -> Result<()> {
        self.bind()?;
        // SAFETY: the caller has just allocated this range.
        Ok(unsafe { driver::memset_d8_async(address as u64, 0, size, ptr::null_mut()) }?)
    }

    /// Sends the calling thread's LibTorch work to a high-priority stream, which waits for `start`.
    ///
    /// There is one such stream, since LibTorch caches memory for each.
    pub(super) fn enter_side_stream(&self, start: &Event) -> Result<()> {
        let (functions, index) = (&self.libraries.streams, self.index as i32);
        self.bind()?;
        // SAFETY: the stream comes from LibTorch's pool for this device, which is never freed.
        unsafe {
            let stream = *self.side_stream.get_or_init(|| {
                let mut stream = ptr::null_mut();
                (functions.torch_get_cuda_stream_from_pool)(true, index, &mut stream);
                stream as usize
            });
            if (functions.torch_set_current_cuda_stream)(stream as _, index) != 0 {
                return Err(Error::Device("LibTorch cannot switch to a side stream".into()));
            }
            start.block_stream(stream)
        }
    }
}
