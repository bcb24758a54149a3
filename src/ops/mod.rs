//! Tensor primitives: the only module that knows the device.
//!
//! Every [`Matrix`] is LibTorch's memory, allocated once. On [`Backend::Cpu`] a primitive runs at
//! once, as a vector loop or a faer call. On the other backends it becomes commands in a
//! [`Queue`], which fuses kernels and replays repeated sequences as graphs.
//!
//! Primitives write into their first argument. They panic on mismatched shapes, as slices do.

mod backend;
mod convolution;
mod device;
mod inverse;
mod launch;
mod linear;
mod matrix;
mod noise;
mod patches;
mod pointwise;
mod rows;
mod simd;
mod softmax;
mod storage;
mod view;

pub use backend::{Backend, Precision, libtorch_directory};
pub use convolution::{convolution_gradient, convolution_input_gradient, convolve};
pub(crate) use device::{BackgroundTask, Domain, HostMirror, flush, synchronize};
pub use device::{Queue, QueueStatistics};
pub use inverse::{Inversion, compute_traces, invert_all};
pub(crate) use launch::launch;
pub use linear::{
    Write, add_gram_matrix, apply_affine, compute_affine_gradient, inner_product, matmul,
};
pub use matrix::Matrix;
pub use noise::{Noise, fill_noise, fill_normal};
pub use patches::{ConvGeometry, im2col, load_pixels};
pub use pointwise::{
    activate, activation_gradient, add_row, axpby, copy, fill, sample_bernoulli_units,
    sample_gaussian_units, scale_rows,
};
pub(crate) use pointwise::{add_constant, apply_step};
pub use rows::compute_moments;
pub(crate) use rows::{copy_rows, encode_features, gather_rows, merge_moments, scatter_rows};
pub use softmax::{sample_categorical_units, sample_category, softmax, softmax_row};
pub use view::{View, ViewMut};

pub use crate::kernels::{Activation, ColumnMoments, Element, Generator, Transform};
