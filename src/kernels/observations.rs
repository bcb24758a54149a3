//! From raw observations to a network's inputs.

use bytemuck::{Pod, Zeroable};

use super::{CHUNK, ColumnMoments, Input, Output, locate_chunk, to_indicator};

/// A range of features: `width` normalised values, or one value as a one-hot vector of `width`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct FeatureSegment {
    pub first_value: u32,
    pub first_feature: u32,
    pub width: u32,
    pub is_one_hot: u32,
    /// The value of a one-hot segment's first category.
    pub first_category: f32,
}

#[inline(always)]
pub fn normalize_value(value: f32, offset: f32, scale: f32, clip: f32) -> f32 {
    ((value - offset) * scale).max(-clip).min(clip)
}

#[inline(always)]
pub fn encode_category(value: f32, segment: FeatureSegment, index: usize) -> f32 {
    to_indicator(value - segment.first_category == index as u32 as f32)
}

/// `lane_count` threads encode each row. `transform` has a row of offsets and a row of scales.
pub fn encode_row(
    thread: usize,
    features: Output<f32>,
    values: Input<f32>,
    segments: Input<FeatureSegment>,
    transform: Input<f32>,
    clip: f32,
    lane_count: usize,
) {
    let [row, lane] = [thread / lane_count, thread % lane_count];
    for segment_index in 0..segments.cols() {
        let segment = segments.get(0, segment_index);
        for index in (lane..segment.width as usize).step_by(lane_count) {
            let feature = if segment.is_one_hot != 0 {
                encode_category(values.get(row, segment.first_value as usize), segment, index)
            } else {
                let col = segment.first_value as usize + index;
                normalize_value(
                    values.get(row, col),
                    transform.get(0, col),
                    transform.get(1, col),
                    clip,
                )
            };
            features.set(row, segment.first_feature as usize + index, feature);
        }
    }
}

/// Sets one row of offset and scale from the moments of an observed value.
pub fn update_normalization(index: usize, transform: Output<f32>, moments: Input<ColumnMoments>) {
    let moments = moments.get(index, 0);
    let std = moments.variance.sqrt();
    // A constant value carries no information. No epsilon is added to the others, because it would
    // flatten a value whose whole range is tiny.
    let is_varying = std > (1e-7 * moments.mean.abs()).max(1e-30);
    transform.set(index, 0, moments.mean as f32);
    transform.set(index, 1, if is_varying { std.recip() as f32 } else { 0.0 });
}

/// out ← scale·pixels, channels last. `pixels` has `plane_count` planes, one after another.
pub fn convert_pixel_chunk(
    thread: usize,
    out: Output<f32>,
    pixels: Input<u8>,
    plane_count: usize,
    scale: f32,
) {
    let [row, col] = locate_chunk(thread, out.cols());
    let mut values = [0.0_f32; CHUNK];
    for lane in 0..CHUNK {
        let index = (col + lane).min(out.cols() - 1);
        let source = index % plane_count * (out.cols() / plane_count) + index / plane_count;
        values[lane] = scale * pixels.get(row, source) as f32;
    }
    out.store_chunk(row, col, values);
}

/// One element of im2col: `out` has a row for each image and position of the kernel.
pub fn copy_patch_element(
    thread: usize,
    out: Output<f32>,
    images: Input<f32>,
    image_width: usize,
    channel_count: usize,
    kernel: usize,
    stride: usize,
    grid_height: usize,
    grid_width: usize,
) {
    let [patch, col] = [thread / out.cols(), thread % out.cols()];
    let y = patch / grid_width % grid_height * stride + col / (kernel * channel_count);
    let source = (y * image_width + patch % grid_width * stride) * channel_count
        + col % (kernel * channel_count);
    out.set(patch, col, images.get(patch / (grid_height * grid_width), source));
}
