//! Matrix products in cuBLAS.
//!
//! The handle is kronrl's own, and each call names its arithmetic. So LibTorch's process-wide TF32
//! switches are neither read nor changed.

use std::{ffi::c_void, ptr};

use cudarc::cublas::sys::{
    cublasComputeType_t as ComputeType, cublasGemmAlgo_t as Algorithm, cublasHandle_t as Handle,
    cublasMath_t as Math, cublasOperation_t as Operation, cublasPointerMode_t as PointerMode,
    cublasStatus_t as Status, cudaDataType as DataType,
};

use super::{Gpu, declare_functions};
use crate::{
    Error, Result,
    ops::{
        Precision, Write,
        device::{Operand, command::Product},
    },
};

declare_functions! {
    BlasFunctions {
        cublasCreate_v2: fn(*mut Handle) -> Status;
        cublasDestroy_v2: fn(Handle) -> Status;
        cublasSetMathMode: fn(Handle, Math) -> Status;
        cublasSetStream_v2: fn(Handle, usize) -> Status;
        cublasSetWorkspace_v2: fn(Handle, usize, usize) -> Status;
        cublasSetPointerMode_v2: fn(Handle, PointerMode) -> Status;
        cublasGemmEx: fn(Handle, Operation, Operation, i32, i32, i32, *const f32, usize, DataType, i32, usize, DataType, i32, *const f32, usize, DataType, i32, ComputeType, Algorithm) -> Status;
    }
}

fn check_status(status: Status) -> Result<()> {
    match status {
        Status::CUBLAS_STATUS_SUCCESS => Ok(()),
        Status::CUBLAS_STATUS_ALLOC_FAILED => {
            Err(Error::OutOfGpuMemory("cuBLAS cannot allocate more".into()))
        }
        _ => Err(Error::Device(format!("cuBLAS reported {status:?}"))),
    }
}

pub(super) struct Blas {
    gpu: &'static Gpu,
    handle: usize,
    functions: &'static BlasFunctions,
}

/// How cuBLAS, which is column-major, reads the transpose of `operand`.
fn describe_transpose(operand: &Operand) -> (Operation, DataType, i32) {
    let data_type = if operand.precision == Precision::Bf16 {
        DataType::CUDA_R_16BF
    } else {
        DataType::CUDA_R_32F
    };
    if operand.col_stride == 1 && operand.row_stride >= operand.cols {
        (Operation::CUBLAS_OP_N, data_type, operand.row_stride as i32)
    } else {
        assert!(operand.row_stride == 1 || operand.rows == 1);
        (Operation::CUBLAS_OP_T, data_type, operand.col_stride.max(operand.rows) as i32)
    }
}

impl Blas {
    pub fn new(gpu: &'static Gpu) -> Result<Self> {
        let (functions, mut handle) = (&gpu.libraries.blas, ptr::null_mut());
        // SAFETY: the handle is used only once it has been created.
        unsafe {
            check_status((functions.cublasCreate_v2)(&mut handle))?;
            let blas = Self { gpu, handle: handle as usize, functions };
            check_status((functions.cublasSetMathMode)(
                handle,
                Math::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION,
            ))?;
            Ok(blas)
        }
    }

    /// Computes outᵀ = bᵀ·aᵀ on `stream`. `scalars` is the device address of the recording's scalars.
    pub fn multiply(&mut self, product: &Product, scalars: usize, stream: usize) -> Result<()> {
        let Product { out, a, b, workspace, factors, write } = product;
        let [
            (a_operation, a_type, a_stride),
            (b_operation, b_type, b_stride),
            (_, out_type, out_stride),
        ] = [a, b, out].map(describe_transpose);
        let uses_tf32 = a.precision == Precision::Tf32 || b.precision == Precision::Tf32;
        let compute_type = if uses_tf32 {
            ComputeType::CUBLAS_COMPUTE_32F_FAST_TF32
        } else {
            ComputeType::CUBLAS_COMPUTE_32F
        };
        let host_factors = [1.0, f32::from(*write == Write::Add)];
        let (mode, factors) = match factors {
            Some(offset) => {
                (PointerMode::CUBLAS_POINTER_MODE_DEVICE, (scalars + offset) as *const f32)
            }
            None => (PointerMode::CUBLAS_POINTER_MODE_HOST, host_factors.as_ptr()),
        };
        let (functions, handle) = (self.functions, self.handle as *mut c_void as Handle);
        let [rows, cols, inner] = [out.rows, out.cols, a.cols].map(|size| size as i32);
        // SAFETY: the operands are views of allocated device memory, with these shapes.
        unsafe {
            check_status((functions.cublasSetStream_v2)(handle, stream))?;
            check_status((functions.cublasSetWorkspace_v2)(
                handle,
                workspace.address,
                workspace.cols,
            ))?;
            check_status((functions.cublasSetPointerMode_v2)(handle, mode))?;
            check_status((functions.cublasGemmEx)(
                handle,
                b_operation,
                a_operation,
                cols,
                rows,
                inner,
                factors,
                b.address,
                b_type,
                b_stride,
                a.address,
                a_type,
                a_stride,
                factors.wrapping_add(1),
                out.address,
                out_type,
                out_stride,
                compute_type,
                Algorithm::CUBLAS_GEMM_DEFAULT,
            ))
        }
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        // SAFETY: this value owns the handle.
        let _ = self.gpu.run_outside_captures(|| unsafe {
            (self.functions.cublasDestroy_v2)(self.handle as _)
        });
    }
}
