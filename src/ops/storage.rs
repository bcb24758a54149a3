//! Memory from LibTorch's allocator, on the host or on a GPU.

use tch::{Kind, Tensor};

use super::{
    Backend,
    backend::check_version,
    device::{self, cuda::Gpu},
};
use crate::{Error, Result};

/// Bytes that only this value owns, aligned to at least 64.
#[derive(Debug)]
pub(super) struct Storage {
    _tensor: Tensor,
    pub address: usize,
    pub backend: Backend,
}

// SAFETY: the tensor is only held, and never used through a shared reference.
unsafe impl Sync for Storage {}

impl Storage {
    /// `size` bytes, which are zero on a GPU and unspecified on the host.
    pub fn allocate(backend: Backend, size: usize) -> Result<Self> {
        check_version()?;
        let length = i64::try_from(size.max(1)).unwrap_or(i64::MAX);
        let tensor =
            Tensor::f_empty([length], (Kind::Uint8, backend.device())).map_err(|error| {
                match Error::from(error) {
                    error @ Error::OutOfGpuMemory(_) => error,
                    cause => {
                        Error::Device(format!("cannot allocate {size} bytes on {backend}: {cause}"))
                    }
                }
            })?;
        let address = tensor.data_ptr().expose_provenance();
        if let Backend::Cuda(index) = backend {
            // This also makes every queue wait for the commands of the memory's previous owner.
            Gpu::get(index)?.clear_memory(address, size.max(1))?;
        }
        Ok(Self { address, _tensor: tensor, backend })
    }

    pub fn allocate_zeroed(backend: Backend, size: usize) -> Result<Self> {
        let storage = Self::allocate(backend, size)?;
        if !backend.is_gpu() {
            // SAFETY: the allocation is host memory of `size` bytes.
            unsafe { (storage.address as *mut u8).write_bytes(0, size) };
        }
        Ok(storage)
    }
}

impl Drop for Storage {
    /// Recorded commands may refer to this memory. Once they are launched it is safe to release,
    /// because its next use starts on the default stream, which waits for every queue.
    fn drop(&mut self) {
        if self.backend != Backend::Cpu {
            device::flush_before_release();
        }
    }
}
