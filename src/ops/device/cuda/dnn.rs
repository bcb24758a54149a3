//! Convolutions in cuDNN, with deterministic algorithms and the arithmetic that the operands name.

use std::collections::HashMap;

use cudarc::cudnn::sys::{
    cudnnConvolutionMode_t as Mode, cudnnDataType_t as DataType, cudnnDeterminism_t as Determinism,
    cudnnMathType_t as Math, cudnnTensorFormat_t as Format,
};

use super::{Gpu, declare_functions};
use crate::{
    Error, Result,
    ops::{
        ConvGeometry, Precision,
        device::{ConvolutionPass, command::Convolution},
    },
};

/// The handle, and the descriptors of tensors, filters and convolutions.
type Handle = usize;
/// Zero is success.
type Status = i32;

/// The layout that cuDNN's three `cudnnConvolution*AlgoPerf_t` share.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Candidate {
    algorithm: i32,
    status: Status,
    time: f32,
    workspace_size: usize,
    determinism: u32,
    math: u32,
    reserved: [i32; 3],
}

declare_functions! {
    /// Each pass takes two descriptors of operands, then the convolution's, then the result's.
    DnnFunctions {
        cudnnCreate: fn(*mut Handle) -> Status;
        cudnnDestroy: fn(Handle) -> Status;
        cudnnSetStream: fn(Handle, usize) -> Status;
        cudnnGetErrorString: fn(Status) -> *const std::ffi::c_char;
        cudnnCreateTensorDescriptor: fn(*mut Handle) -> Status;
        cudnnCreateFilterDescriptor: fn(*mut Handle) -> Status;
        cudnnCreateConvolutionDescriptor: fn(*mut Handle) -> Status;
        cudnnDestroyTensorDescriptor: fn(Handle) -> Status;
        cudnnDestroyFilterDescriptor: fn(Handle) -> Status;
        cudnnDestroyConvolutionDescriptor: fn(Handle) -> Status;
        cudnnSetTensor4dDescriptor: fn(Handle, Format, DataType, i32, i32, i32, i32) -> Status;
        cudnnSetFilter4dDescriptor: fn(Handle, DataType, Format, i32, i32, i32, i32) -> Status;
        cudnnSetConvolution2dDescriptor: fn(Handle, i32, i32, i32, i32, i32, i32, Mode, DataType) -> Status;
        cudnnSetConvolutionMathType: fn(Handle, u32) -> Status;
        cudnnGetConvolutionForwardAlgorithm_v7: fn(Handle, Handle, Handle, Handle, Handle, i32, *mut i32, *mut Candidate) -> Status;
        cudnnGetConvolutionBackwardFilterAlgorithm_v7: fn(Handle, Handle, Handle, Handle, Handle, i32, *mut i32, *mut Candidate) -> Status;
        cudnnGetConvolutionBackwardDataAlgorithm_v7: fn(Handle, Handle, Handle, Handle, Handle, i32, *mut i32, *mut Candidate) -> Status;
        cudnnGetConvolutionForwardWorkspaceSize: fn(Handle, Handle, Handle, Handle, Handle, i32, *mut usize) -> Status;
        cudnnGetConvolutionBackwardFilterWorkspaceSize: fn(Handle, Handle, Handle, Handle, Handle, i32, *mut usize) -> Status;
        cudnnGetConvolutionBackwardDataWorkspaceSize: fn(Handle, Handle, Handle, Handle, Handle, i32, *mut usize) -> Status;
        cudnnConvolutionForward: fn(Handle, *const f32, Handle, usize, Handle, usize, Handle, i32, usize, usize, *const f32, Handle, usize) -> Status;
        cudnnConvolutionBackwardFilter: fn(Handle, *const f32, Handle, usize, Handle, usize, Handle, i32, usize, usize, *const f32, Handle, usize) -> Status;
        cudnnConvolutionBackwardData: fn(Handle, *const f32, Handle, usize, Handle, usize, Handle, i32, usize, usize, *const f32, Handle, usize) -> Status;
    }
}

impl DnnFunctions {
    fn check_status(&self, status: Status) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: cuDNN returns a static string for any status.
        let name = unsafe { std::ffi::CStr::from_ptr((self.cudnnGetErrorString)(status)) };
        Err(Error::Device(format!("cuDNN reported {}", name.to_string_lossy())))
    }
}

/// The descriptors and algorithm of one pass on one shape.
#[derive(Default)]
struct Plan {
    images: Handle,
    filter: Handle,
    outputs: Handle,
    convolution: Handle,
    algorithm: i32,
}

/// The pass, the geometry, the numbers of images and output channels, and the precision.
type PlanKey = (ConvolutionPass, ConvGeometry, usize, usize, Precision);

pub(super) struct Dnn {
    gpu: &'static Gpu,
    handle: Handle,
    functions: &'static DnnFunctions,
    plans: HashMap<PlanKey, Plan>,
}

/// Puts what belongs to the images, the filter and the outputs in the order that `pass` takes them.
fn order_operands<T>(pass: ConvolutionPass, [images, filter, outputs]: [T; 3]) -> [T; 3] {
    match pass {
        ConvolutionPass::Forward => [images, filter, outputs],
        ConvolutionPass::FilterGradient => [images, outputs, filter],
        ConvolutionPass::InputGradient => [filter, outputs, images],
    }
}

impl Dnn {
    pub fn new(gpu: &'static Gpu) -> Result<Self> {
        let (functions, mut handle) = (&gpu.libraries.dnn, 0);
        // SAFETY: `handle` is valid for writes.
        functions.check_status(unsafe { (functions.cudnnCreate)(&mut handle) })?;
        Ok(Self { gpu, handle, functions, plans: HashMap::new() })
    }

    pub fn convolve(&mut self, convolution: &Convolution, stream: usize) -> Result<()> {
        let &Convolution { pass, geometry, images, filter, outputs, workspace } = convolution;
        let key = (pass, geometry, images.rows, filter.rows, images.precision);
        if !self.plans.contains_key(&key) {
            let plan = self.create_plan(key, workspace.cols)?;
            self.plans.insert(key, plan);
        }
        let (functions, plan) = (self.functions, &self.plans[&key]);
        let [first, second, result] = order_operands(
            pass,
            [
                (plan.images, images.address),
                (plan.filter, filter.address),
                (plan.outputs, outputs.address),
            ],
        );
        let (run, beta) = match pass {
            ConvolutionPass::Forward => (functions.cudnnConvolutionForward, 0.0),
            ConvolutionPass::FilterGradient => (functions.cudnnConvolutionBackwardFilter, 0.0),
            ConvolutionPass::InputGradient => (functions.cudnnConvolutionBackwardData, 1.0),
        };
        // SAFETY: the operands are views of allocated device memory, with the descriptors' shapes.
        unsafe {
            functions.check_status((functions.cudnnSetStream)(self.handle, stream))?;
            functions.check_status(run(
                self.handle,
                &1.0,
                first.0,
                first.1,
                second.0,
                second.1,
                plan.convolution,
                plan.algorithm,
                workspace.address,
                workspace.cols,
                &beta,
                result.0,
                result.1,
            ))
        }
    }

    fn create_plan(&self, key: PlanKey, workspace_size: usize) -> Result<Plan> {
        let (pass, geometry, image_count, channel_count, precision) = key;
        let (functions, mut plan) = (self.functions, Plan::default());
        let (data_type, math) = match precision {
            Precision::F32 => (DataType::CUDNN_DATA_FLOAT, Math::CUDNN_FMA_MATH),
            Precision::Tf32 => (DataType::CUDNN_DATA_FLOAT, Math::CUDNN_DEFAULT_MATH),
            Precision::Bf16 => (DataType::CUDNN_DATA_BFLOAT16, Math::CUDNN_TENSOR_OP_MATH),
        };
        let (list_candidates, get_workspace_size) = match pass {
            ConvolutionPass::Forward => (
                functions.cudnnGetConvolutionForwardAlgorithm_v7,
                functions.cudnnGetConvolutionForwardWorkspaceSize,
            ),
            ConvolutionPass::FilterGradient => (
                functions.cudnnGetConvolutionBackwardFilterAlgorithm_v7,
                functions.cudnnGetConvolutionBackwardFilterWorkspaceSize,
            ),
            ConvolutionPass::InputGradient => (
                functions.cudnnGetConvolutionBackwardDataAlgorithm_v7,
                functions.cudnnGetConvolutionBackwardDataWorkspaceSize,
            ),
        };
        let [count, channels, kernel, stride] =
            [image_count, channel_count, geometry.kernel, geometry.stride].map(|size| size as i32);
        let (format, mut candidates, mut candidate_count) =
            (Format::CUDNN_TENSOR_NHWC, [Candidate::default(); 16], 0);
        // SAFETY: each descriptor is created before it is used, and `candidates` has the stated length.
        unsafe {
            for (descriptor, shape) in [
                (&mut plan.images, geometry.image),
                (&mut plan.outputs, geometry.output(channel_count)),
            ] {
                let [channels, height, width] =
                    [shape.channels, shape.height, shape.width].map(|size| size as i32);
                functions.check_status((functions.cudnnCreateTensorDescriptor)(descriptor))?;
                functions.check_status((functions.cudnnSetTensor4dDescriptor)(
                    *descriptor,
                    format,
                    data_type,
                    count,
                    channels,
                    height,
                    width,
                ))?;
            }
            functions.check_status((functions.cudnnCreateFilterDescriptor)(&mut plan.filter))?;
            let input_channels = geometry.image.channels as i32;
            functions.check_status((functions.cudnnSetFilter4dDescriptor)(
                plan.filter,
                data_type,
                format,
                channels,
                input_channels,
                kernel,
                kernel,
            ))?;
            functions.check_status((functions.cudnnCreateConvolutionDescriptor)(
                &mut plan.convolution,
            ))?;
            functions.check_status((functions.cudnnSetConvolution2dDescriptor)(
                plan.convolution,
                0,
                0,
                stride,
                stride,
                1,
                1,
                Mode::CUDNN_CROSS_CORRELATION,
                DataType::CUDNN_DATA_FLOAT,
            ))?;
            functions.check_status((functions.cudnnSetConvolutionMathType)(
                plan.convolution,
                math as u32,
            ))?;

            let [first, second, result] =
                order_operands(pass, [plan.images, plan.filter, plan.outputs]);
            functions.check_status(list_candidates(
                self.handle,
                first,
                second,
                plan.convolution,
                result,
                candidates.len() as i32,
                &mut candidate_count,
                candidates.as_mut_ptr(),
            ))?;
            // Candidates come fastest first, by cuDNN's heuristic and not by timing, so runs repeat.
            let best = candidates[..candidate_count as usize].iter().find(|candidate| {
                let mut size = 0;
                candidate.status == 0
                    && candidate.determinism == Determinism::CUDNN_DETERMINISTIC as u32
                    && get_workspace_size(
                        self.handle,
                        first,
                        second,
                        plan.convolution,
                        result,
                        candidate.algorithm,
                        &mut size,
                    ) == 0
                    && size <= workspace_size
            });
            let Some(best) = best else {
                return Err(Error::Device(format!(
                    "cuDNN has no deterministic algorithm for the {pass:?} pass of {geometry:?} that needs at most {workspace_size} bytes of workspace\n  use another `policy.conv` or `precision`"
                )));
            };
            plan.algorithm = best.algorithm;
        }
        Ok(plan)
    }
}

impl Drop for Dnn {
    fn drop(&mut self) {
        let functions = self.functions;
        // SAFETY: this value owns the handle and the descriptors.
        let _ = self.gpu.run_outside_captures(|| unsafe {
            for plan in self.plans.values() {
                (functions.cudnnDestroyTensorDescriptor)(plan.images);
                (functions.cudnnDestroyTensorDescriptor)(plan.outputs);
                (functions.cudnnDestroyFilterDescriptor)(plan.filter);
                (functions.cudnnDestroyConvolutionDescriptor)(plan.convolution);
            }
            (functions.cudnnDestroy)(self.handle);
        });
    }
}
