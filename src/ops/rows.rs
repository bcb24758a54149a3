//! Primitives over whole rows: copies, gathers, feature encoding and column moments.

use super::{
    ColumnMoments, Domain, Element, Precision, View, ViewMut, device::with_scratch, launch,
};
use crate::{
    Result,
    kernels::{self, FeatureSegment, WARP},
};

/// On a GPU, one thread encodes a row of at most this many features, so that the kernel fuses with
/// the environment's step.
const MAX_FUSED_FEATURES: usize = 32;
/// The rows that one warp of `accumulate_moments` sums, and the most warps.
const ROWS_PER_WARP: usize = 256;
const MAX_WARP_COUNT: usize = 1 << 14;

/// Copies `count` rows from row `x_offset` of `x` to row `out_offset` of `out`.
///
/// Unlike the start of a view, an offset may change between replays of one graph.
pub(crate) fn copy_rows<T: Element>(
    out: ViewMut<T>,
    out_offset: usize,
    x: View<T>,
    x_offset: usize,
    count: usize,
) -> Result<()> {
    let cols = x.shape().1;
    assert!(
        cols == out.shape().1
            && out_offset + count <= out.shape().0
            && x_offset + count <= x.shape().0
    );
    if !out.uses_cpu_kernels() || !x.has_contiguous_rows() || !out.view().has_contiguous_rows() {
        let arguments = (out, out_offset as u64, x, x_offset as u64);
        return launch(Domain::Threads(count * cols), kernels::copy_offset_element::<T>, arguments);
    }
    let (mut out, x) =
        (out.rows(out_offset..out_offset + count), x.rows(x_offset..x_offset + count));
    if out.view().is_contiguous() && x.is_contiguous() {
        out.slice().copy_from_slice(x.slice());
    } else {
        for row in 0..count {
            out.reborrow().rows(row..row + 1).slice().copy_from_slice(x.rows(row..row + 1).slice());
        }
    }
    Ok(())
}

/// Row r of `out` ← row `indices[r % n]` + n·⌊r/n⌋ of `x`, where n is the number of indices.
/// A row whose source is outside `x` is left unchanged.
pub(crate) fn gather_rows<T: Element>(
    out: ViewMut<T>,
    x: View<T>,
    indices: View<u32>,
) -> Result<()> {
    let (rows, cols) = out.shape();
    assert_eq!(cols, x.shape().1);
    if !out.uses_cpu_kernels() || cols == 0 {
        return launch(
            Domain::Threads(rows * cols),
            kernels::gather_element::<T>,
            (out, x, indices),
        );
    }
    let (x, indices) = (x.slice(), indices.slice());
    for (block, out) in out.slice().chunks_mut(indices.len() * cols).enumerate() {
        for (out, &index) in out.chunks_exact_mut(cols).zip(indices) {
            let start = (index as usize + block * indices.len()) * cols;
            if let Some(source) = x.get(start..start + cols) {
                out.copy_from_slice(source);
            }
        }
    }
    Ok(())
}

/// Row `indices[r]` of the column `out` ← row r of `x`. Indices outside `out` are skipped.
pub(crate) fn scatter_rows(out: ViewMut, x: View, indices: View<u32>) -> Result<()> {
    assert_eq!(x.shape(), indices.shape());
    launch(Domain::Threads(x.shape().0), kernels::scatter_element, (out, x, indices))
}

/// Writes a row of `features` for each row of `values`. `transform` has a row of offsets and a row of
/// scales, and `segments` is one row.
pub(crate) fn encode_features(
    features: ViewMut,
    values: View,
    segments: View<FeatureSegment>,
    transform: View,
    clip: f32,
) -> Result<()> {
    let ((rows, value_count), feature_count) = (values.shape(), features.shape().1);
    assert_eq!(rows, features.shape().0);
    if feature_count == 0 {
        return Ok(());
    }
    if !features.uses_cpu_kernels() {
        let (domain, lane_count) = match feature_count {
            ..=MAX_FUSED_FEATURES => (Domain::Rows(rows), 1),
            _ => (Domain::Threads(rows * WARP), WARP),
        };
        return launch(
            domain,
            kernels::encode_row,
            (features, values, segments, transform, clip, lane_count),
        );
    }
    let (features, (offsets, scales)) = (features.slice(), transform.slice().split_at(value_count));
    for &segment in segments.slice() {
        let (first, width) = (segment.first_value as usize, segment.width as usize);
        for (values, features) in
            values.slice().chunks_exact(value_count).zip(features.chunks_exact_mut(feature_count))
        {
            let features = &mut features[segment.first_feature as usize..][..width];
            if segment.is_one_hot != 0 {
                for (index, feature) in features.iter_mut().enumerate() {
                    *feature = kernels::encode_category(values[first], segment, index);
                }
            } else {
                let [values, offsets, scales] =
                    [values, offsets, scales].map(|row| &row[first..][..width]);
                for index in 0..width {
                    features[index] = kernels::normalize_value(
                        values[index],
                        offsets[index],
                        scales[index],
                        clip,
                    );
                }
            }
        }
    }
    Ok(())
}

/// Row c of `out` ← the moments of column c of `values`, over the rows where `valid` is not zero.
pub fn compute_moments(
    mut out: ViewMut<ColumnMoments>,
    values: View,
    valid: Option<View>,
) -> Result<()> {
    let (rows, cols) = values.shape();
    assert!(out.shape() == (cols, 1) && valid.is_none_or(|valid| valid.shape() == (rows, 1)));
    if out.uses_cpu_kernels() || cols == 0 {
        return launch(
            Domain::Threads(cols),
            kernels::compute_column_moments,
            (out, values, valid),
        );
    }
    let partial_count = (rows / ROWS_PER_WARP).min(MAX_WARP_COUNT / cols).max(1);
    with_scratch::<f64>(
        values.backend(),
        (partial_count + 1, 3 * cols),
        Precision::F32,
        |mut scratch| {
            let partials = scratch.reborrow().rows(0..partial_count);
            let domain = Domain::Threads(partial_count * cols * WARP);
            launch(domain, kernels::accumulate_moments, (partials, values, valid))?;
            let (partials, mut sums) = scratch.split_at_row(partial_count);
            let arguments = (sums.reborrow().reshape(cols), partials.view());
            launch(Domain::Threads(3 * cols * WARP), kernels::sum_moment_partials, arguments)?;
            let arguments = (out.reborrow(), sums.view().reshape(cols), values, valid);
            launch(Domain::Rows(cols), kernels::finish_moments, arguments)
        },
    )
}

/// total ← total ∪ other, row by row. With `is_first`, the previous total is discarded.
pub(crate) fn merge_moments(
    total: ViewMut<ColumnMoments>,
    other: View<ColumnMoments>,
    is_first: bool,
) -> Result<()> {
    assert_eq!(total.shape(), other.shape());
    launch(Domain::Rows(other.shape().0), kernels::merge_moments, (total, other, is_first))
}
