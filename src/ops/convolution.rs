//! A convolution and its gradients.
//!
//! The CPU multiplies patches. Once its per-pixel offset is subtracted, most of a game's frame is
//! constant, and so are the first layers' outputs there, so it multiplies such a patch once, however
//! often it occurs. `scratch` can hold every patch, and its contents are unspecified afterwards.
//! A GPU calls cuDNN, whose filters have a row for each output channel.

use super::{
    ConvGeometry, View, ViewMut, Write, add_row, apply_affine, axpby, compute_affine_gradient,
    copy,
    device::{ConvolutionPass, submit_convolution, with_scratch},
    linear::{matmul_on_cpu, sum_columns},
    matmul,
    patches::{col2im, write_distinct_patches},
    simd::vectorized,
};
use crate::Result;

/// Calls `work` with `weights`, less the bias, as a filter of the same precision as `like`.
fn with_filter(
    weights: View,
    geometry: ConvGeometry,
    like: View,
    work: impl FnOnce(View) -> Result<()>,
) -> Result<()> {
    let transposed = weights.rows(0..geometry.patch_size()).t();
    with_scratch(like.backend(), transposed.shape(), like.precision(), |mut filter| {
        copy(filter.reborrow(), transposed)?;
        work(filter.view())
    })
}

/// out ← [patches 1]·weights, with a row for each position of the kernel in each image.
pub fn convolve(
    mut out: ViewMut,
    images: View,
    geometry: ConvGeometry,
    weights: View,
    mut scratch: ViewMut,
) -> Result<()> {
    if !out.uses_cpu_kernels() {
        with_filter(weights, geometry, images, |filter| {
            submit_convolution(ConvolutionPass::Forward, geometry, images, filter, out.view())
        })?;
        return add_row(out, weights.rows(geometry.patch_size()..geometry.patch_size() + 1));
    }
    let (count, patch_indices) = write_distinct_patches(scratch.reborrow(), images, geometry);
    apply_affine(out.reborrow().rows(0..count), scratch.view().rows(0..count), weights)?;
    // From the last row back, so that none is overwritten while it is still needed.
    let (width, out) = (out.shape().1, out.slice());
    for (row, &index) in
        patch_indices.iter().enumerate().rev().filter(|&(row, &index)| row != index)
    {
        out.copy_within(index * width..(index + 1) * width, row * width);
    }
    Ok(())
}

/// out ← [patches 1]ᵀ·g, or out + that: the gradient of [`convolve`]'s weights, given its output's.
pub fn convolution_gradient(
    out: ViewMut,
    images: View,
    geometry: ConvGeometry,
    g: View,
    write: Write,
    mut scratch: ViewMut,
) -> Result<()> {
    let (patch_size, width) = (geometry.patch_size(), g.shape().1);
    if !out.uses_cpu_kernels() {
        let (weights, bias) = out.split_at_row(patch_size);
        with_scratch(g.backend(), (width, patch_size), g.precision(), |filter| {
            submit_convolution(
                ConvolutionPass::FilterGradient,
                geometry,
                images,
                filter.view(),
                g,
            )?;
            axpby(weights, f32::from(write == Write::Add), filter.view().t(), 1.0)
        })?;
        return sum_columns(bias, g, 1.0, write);
    }
    let (count, patch_indices) = write_distinct_patches(scratch.reborrow(), images, geometry);
    if count == patch_indices.len() {
        return compute_affine_gradient(out, scratch.view(), g, write);
    }
    let mut sums = vec![0.0; count * width];
    vectorized!(for (index, g) in patch_indices.iter().zip(g.slice().chunks_exact(width)) {
        sums[index * width..].iter_mut().zip(g).for_each(|(sum, g)| *sum += g);
    });
    let (weights, bias) = out.split_at_row(patch_size);
    let sums = faer::MatRef::from_row_major_slice(&sums, count, width);
    matmul_on_cpu(weights.faer(), scratch.view().rows(0..count).t().faer(), sums, write);
    sum_columns(bias, g, 1.0, write)
}

/// Adds the gradient of [`convolve`]'s images to `out`, given its output's.
pub fn convolution_input_gradient(
    out: ViewMut,
    g: View,
    geometry: ConvGeometry,
    weights: View,
    mut scratch: ViewMut,
) -> Result<()> {
    if !out.uses_cpu_kernels() {
        return with_filter(weights, geometry, g, |filter| {
            submit_convolution(ConvolutionPass::InputGradient, geometry, out.view(), filter, g)
        });
    }
    matmul(scratch.reborrow(), g, weights.rows(0..geometry.patch_size()).t(), Write::Replace)?;
    col2im(out, scratch.view(), geometry);
    Ok(())
}
