//! Images as matrix rows, and the patches that make a convolution a matrix product.
//!
//! In a matrix an image is a row of height × width × channels values, channels last. So a
//! convolution's output, one row for each position, is already the next layer's image.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{Domain, View, ViewMut, launch, simd::vectorized};
use crate::{Result, kernels, spaces::ImageShape};

/// A square kernel that slides over an image, with no padding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ConvGeometry {
    /// What it slides over.
    pub image: ImageShape,
    /// The kernel's side.
    pub kernel: usize,
    /// The distance between positions.
    pub stride: usize,
}

impl ConvGeometry {
    /// Whether the kernel has at least one position.
    pub fn has_output(self) -> bool {
        self.stride > 0
            && self.image.channels > 0
            && (1..=self.image.height.min(self.image.width)).contains(&self.kernel)
    }

    /// The image that results from `channels` values at each position.
    pub fn output(self, channels: usize) -> ImageShape {
        let count_positions = |side: usize| (side - self.kernel) / self.stride + 1;
        ImageShape {
            height: count_positions(self.image.height),
            width: count_positions(self.image.width),
            channels,
        }
    }

    /// The number of positions.
    pub fn positions(self) -> usize {
        self.output(1).size()
    }

    /// The number of values in a patch, which are ordered by row, column and channel.
    pub fn patch_size(self) -> usize {
        self.kernel * self.kernel * self.image.channels
    }

    /// Calls `visit(patch, offset of its first value)` for each position in each image.
    #[inline(always)]
    fn for_each_patch(self, image_count: usize, mut visit: impl FnMut(usize, usize)) {
        let ImageShape { width, channels, .. } = self.image;
        let (grid, mut patch) = (self.output(1), 0);
        for image in 0..image_count {
            for y in 0..grid.height {
                for x in 0..grid.width {
                    visit(
                        patch,
                        image * self.image.size() + (y * width + x) * self.stride * channels,
                    );
                    patch += 1;
                }
            }
        }
    }

    /// Where the rows of the patch that starts at `corner` are in the images.
    #[inline(always)]
    fn locate_patch_rows(self, corner: usize) -> impl Iterator<Item = Range<usize>> {
        let (row_length, image_row_length) =
            (self.kernel * self.image.channels, self.image.width * self.image.channels);
        (0..self.kernel).map(move |row| {
            corner + row * image_row_length..corner + row * image_row_length + row_length
        })
    }

    /// Copies the patch that starts at `corner` to row `patch` of `out`.
    #[inline(always)]
    fn copy_patch(self, images: &[f32], corner: usize, out: &mut [f32], patch: usize) {
        let rows = out[patch * self.patch_size()..].chunks_mut(self.kernel * self.image.channels);
        for (range, out) in self.locate_patch_rows(corner).zip(rows) {
            out.copy_from_slice(&images[range]);
        }
    }
}

/// Writes a row of `out` for each position of the kernel in each image.
pub fn im2col(out: ViewMut, images: View, geometry: ConvGeometry) -> Result<()> {
    let count = images.shape().0;
    assert_eq!(out.shape(), (count * geometry.positions(), geometry.patch_size()));
    if !out.uses_cpu_kernels() {
        let (ConvGeometry { image, kernel, stride }, grid) = (geometry, geometry.output(1));
        let domain = Domain::Threads(out.view().len());
        let arguments =
            (out, images, image.width, image.channels, kernel, stride, grid.height, grid.width);
        return launch(domain, kernels::copy_patch_element, arguments);
    }
    let (out, images) = (out.slice(), images.slice());
    geometry.for_each_patch(count, |patch, corner| geometry.copy_patch(images, corner, out, patch));
    Ok(())
}

/// [`im2col`] on the CPU, but leaves out those that repeat the last constant one, whose pixels are all
/// equal. Returns how many rows it wrote, and which of them holds each position's patch.
pub(super) fn write_distinct_patches(
    out: ViewMut,
    images: View,
    geometry: ConvGeometry,
) -> (usize, Vec<usize>) {
    let (size, channels) = (geometry.patch_size(), geometry.image.channels);
    let (mut written_count, mut patch_indices, mut constant_patch) =
        (0, Vec::with_capacity(out.shape().0), None);
    let (count, out, images) = (images.shape().0, out.slice(), images.slice());
    geometry.for_each_patch(count, |_, corner| {
        let repeated = constant_patch.filter(|constant_patch| {
            geometry
                .locate_patch_rows(corner)
                .all(|range| starts_with(&out[constant_patch * size..], &images[range]))
        });
        patch_indices.push(repeated.unwrap_or(written_count));
        if repeated.is_none() {
            geometry.copy_patch(images, corner, out, written_count);
            let patch = &out[written_count * size..][..size];
            if starts_with(patch, &patch[channels..]) {
                constant_patch = Some(written_count);
            }
            written_count += 1;
        }
    });
    (written_count, patch_indices)
}

/// Compares bytes, which is several times as fast as comparing floats.
fn starts_with(values: &[f32], start: &[f32]) -> bool {
    bytemuck::cast_slice::<_, u8>(values).starts_with(bytemuck::cast_slice(start))
}

/// The transpose of [`im2col`], on the CPU: adds each patch to the part of the image that it covers.
pub(super) fn col2im(images: ViewMut, patches: View, geometry: ConvGeometry) {
    let count = images.shape().0;
    assert_eq!(patches.shape(), (count * geometry.positions(), geometry.patch_size()));
    let (images, patches) = (images.slice(), patches.slice());
    vectorized!(geometry.for_each_patch(
        count,
        #[inline(always)]
        |patch, corner| {
            let rows = patches[patch * geometry.patch_size()..]
                .chunks(geometry.kernel * geometry.image.channels);
            for (range, row) in geometry.locate_patch_rows(corner).zip(rows) {
                for (out, x) in images[range].iter_mut().zip(row) {
                    *out += x;
                }
            }
        }
    ));
}

/// out ← scale·pixels, channels last, with an image in each row.
pub fn load_pixels(
    out: ViewMut,
    pixels: View<u8>,
    shape: ImageShape,
    channels_first: bool,
    scale: f32,
) -> Result<()> {
    let (area, channels) = (shape.height * shape.width, shape.channels);
    assert!(out.shape() == pixels.shape() && out.shape().1 == shape.size());
    if !out.uses_cpu_kernels() {
        let plane_count = if channels_first { channels } else { 1 };
        return launch(
            Domain::Chunks(out.shape()),
            kernels::convert_pixel_chunk,
            (out, pixels, plane_count, scale),
        );
    }
    let pixels = pixels.slice();
    if channels_first && channels == 4 {
        // Four stacked frames are the usual case. A known count lets this be vectorised.
        let images = out
            .slice()
            .as_chunks_mut::<4>()
            .0
            .chunks_exact_mut(area)
            .zip(pixels.chunks_exact(4 * area));
        vectorized!(for (out, image) in images {
            let [a, b, c, d] = [0, 1, 2, 3].map(|plane| &image[plane * area..][..out.len()]);
            for (i, out) in out.iter_mut().enumerate() {
                *out = [
                    scale * f32::from(a[i]),
                    scale * f32::from(b[i]),
                    scale * f32::from(c[i]),
                    scale * f32::from(d[i]),
                ];
            }
        });
    } else if channels_first {
        for (out, image) in
            out.slice().chunks_exact_mut(shape.size()).zip(pixels.chunks_exact(shape.size()))
        {
            for (channel, plane) in image.chunks_exact(area).enumerate() {
                for (out, byte) in out.chunks_exact_mut(channels).zip(plane) {
                    out[channel] = scale * f32::from(*byte);
                }
            }
        }
    } else {
        let out = out.slice();
        vectorized!(for (out, byte) in out.iter_mut().zip(pixels) {
            *out = scale * f32::from(*byte);
        });
    }
    Ok(())
}
