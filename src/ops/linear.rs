//! Matrix products. A weight matrix has a row for each input, then one for the bias.

use faer::{Accum, MatMut, MatRef, Par, linalg::matmul::triangular};

use super::{
    Domain, Precision, View, ViewMut, add_constant, add_row,
    device::{self, with_scratch},
    fill, launch,
    simd::{LANES, dot, vectorized},
};
use crate::{
    Result,
    kernels::{self, CHUNK, THIN, WARP},
    parallel,
};

/// On a device, a sum over rows gives each thread about this many, up to `MAX_PARTIAL_COUNT` sums.
const ROWS_PER_PARTIAL: usize = 32;
const MAX_PARTIAL_COUNT: usize = 1024;
const MAX_PARTIAL_FLOATS: usize = 1 << 21;

/// Whether a result replaces the output's contents or is added to them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Write {
    /// out ← result
    Replace,
    /// out ← out + result
    Add,
}

/// out ← a·b, or out + a·b.
pub fn matmul(out: ViewMut, a: View, b: View, write: Write) -> Result<()> {
    if !out.uses_cpu_kernels() {
        return matmul_on_device(out, a, b, None, write);
    }
    matmul_on_cpu(out.faer(), a.faer(), b.faer(), write);
    Ok(())
}

/// out ← a·b + bias, or out + that. Thin shapes have kernels of their own, and the rest go to BLAS.
fn matmul_on_device(
    mut out: ViewMut,
    a: View,
    b: View,
    bias: Option<View>,
    write: Write,
) -> Result<()> {
    let ((rows, cols), inner) = (out.shape(), a.shape().1);
    assert!(a.shape().0 == rows && b.shape() == (inner, cols));
    let is_added = write == Write::Add;
    if inner > THIN && cols <= THIN {
        let lane_count = inner.div_ceil(CHUNK).next_power_of_two().min(WARP);
        let arguments = (out, a, b.t(), bias, is_added, lane_count);
        return launch(
            Domain::Threads(rows * lane_count),
            kernels::multiply_thin_output,
            arguments,
        );
    }
    if inner <= THIN || !device::is_blas_product(out.view(), a, b) {
        // This kernel reads other threads' chunks of `a` and `b`, so it must not fuse if either has
        // the output's shape.
        let domain = Domain::Chunks(out.shape());
        let domain = if inner == cols || inner == rows {
            Domain::Threads(domain.count_threads())
        } else {
            domain
        };
        return launch(domain, kernels::multiply_thin_input, (out, a, b, bias, is_added));
    }
    device::submit_product(out.reborrow(), a, b, None, write)?;
    bias.map_or(Ok(()), |bias| add_row(out, bias))
}

pub(super) fn matmul_on_cpu(out: MatMut<f32>, a: MatRef<f32>, b: MatRef<f32>, write: Write) {
    let accumulate = if write == Write::Add { Accum::Add } else { Accum::Replace };
    // faer is fastest when its output is column-major, as the transpose is.
    multiply_recursively(out.transpose_mut(), accumulate, b.transpose(), a.transpose());
}

/// Halves a large product until the parts take about a millisecond, for idle threads to share.
fn multiply_recursively(out: MatMut<f32>, accumulate: Accum, a: MatRef<f32>, b: MatRef<f32>) {
    let (rows, cols) = out.shape();
    if rows == 2 {
        // A head with two logits would leave most of each vector empty. Two matrix-vector products don't.
        let ((out0, out1), (a0, a1)) = (out.split_at_row_mut(1), a.split_at_row(1));
        multiply_recursively(out0, accumulate, a0, b);
        multiply_recursively(out1, accumulate, a1, b);
    } else if rows * cols * a.ncols() < 1 << 27 || rows.max(cols) < 512 {
        faer::linalg::matmul::matmul(out, accumulate, a, b, 1.0, Par::Seq);
    } else if rows > cols {
        let middle = (rows / 2).next_multiple_of(4 * LANES);
        let ((out0, out1), (a0, a1)) = (out.split_at_row_mut(middle), a.split_at_row(middle));
        parallel::join(
            || multiply_recursively(out0, accumulate, a0, b),
            || multiply_recursively(out1, accumulate, a1, b),
        );
    } else {
        let ((out0, out1), (b0, b1)) = (out.split_at_col_mut(cols / 2), b.split_at_col(cols / 2));
        parallel::join(
            || multiply_recursively(out0, accumulate, a, b0),
            || multiply_recursively(out1, accumulate, a, b1),
        );
    }
}

/// out ← [x 1]·weights.
pub fn apply_affine(mut out: ViewMut, x: View, weights: View) -> Result<()> {
    let input_count = x.shape().1;
    let (weights, bias) =
        (weights.rows(0..input_count), weights.rows(input_count..input_count + 1));
    if !out.uses_cpu_kernels() {
        return matmul_on_device(out, x, weights, Some(bias), Write::Replace);
    }
    let (rows, bias) = (out.reborrow().slice(), bias.slice());
    vectorized!(for row in rows.chunks_exact_mut(bias.len()) {
        row.copy_from_slice(bias);
    });
    matmul(out, x, weights, Write::Add)
}

/// out ← [x 1]ᵀ·g, or out + that: the gradient of [`apply_affine`]'s weights, given its output's.
pub fn compute_affine_gradient(out: ViewMut, x: View, g: View, write: Write) -> Result<()> {
    let input_count = x.shape().1;
    assert!(out.shape() == (input_count + 1, g.shape().1) && x.shape().0 == g.shape().0);
    if !out.uses_cpu_kernels() && input_count <= THIN {
        return sum_outer_products(out, Some(x), g, 1.0, write);
    }
    let (weights, bias) = out.split_at_row(input_count);
    if !weights.uses_cpu_kernels() && g.shape().1 <= THIN {
        sum_outer_products(weights.t(), Some(g), x, 1.0, write)?;
    } else {
        matmul(weights, x.t(), g, write)?;
    }
    sum_columns(bias, g, 1.0, write)
}

/// On a device: out ← scale·thinᵀ·wide, or out + that. If `out` has a row more than `thin` has
/// columns, `thin` is taken to end in a column of ones.
fn sum_outer_products(
    out: ViewMut,
    thin: Option<View>,
    wide: View,
    scale: f32,
    write: Write,
) -> Result<()> {
    let ((rows, cols), element_count) = (wide.shape(), out.view().len());
    let partial_width = out.shape().0 * cols.next_multiple_of(CHUNK);
    let partial_count = (rows / ROWS_PER_PARTIAL)
        .min(MAX_PARTIAL_COUNT)
        .min(MAX_PARTIAL_FLOATS / partial_width.max(1))
        .max(1);
    with_scratch(wide.backend(), (partial_count, partial_width), Precision::F32, |mut partials| {
        let domain = Domain::Threads(partial_count * cols.div_ceil(CHUNK));
        launch(domain, kernels::accumulate_outer_products, (partials.reborrow(), thin, wide))?;
        let arguments = (out, partials.view(), scale, write == Write::Add);
        launch(Domain::Threads(element_count * WARP), kernels::sum_partials, arguments)
    })
}

/// out ← scale·1ᵀx, or out + that.
pub(super) fn sum_columns(mut out: ViewMut, x: View, scale: f32, write: Write) -> Result<()> {
    if !out.uses_cpu_kernels() {
        return sum_outer_products(out, None, x, scale, write);
    }
    if write == Write::Replace {
        fill(out.reborrow(), 0.0)?;
    }
    let (out, (x, stride)) = (out.slice(), x.strided_rows());
    vectorized!({
        let (blocks, rest) = out.as_chunks_mut::<{ 4 * LANES }>();
        let column = add_block_sums(blocks, x, stride, 0, scale);
        let (blocks, rest) = rest.as_chunks_mut::<LANES>();
        let column = add_block_sums(blocks, x, stride, column, scale);
        add_block_sums(rest.as_chunks_mut::<1>().0, x, stride, column, scale)
    });
    Ok(())
}

/// Sums blocks of columns from `column` on, each in registers, and returns the next column.
#[inline(always)]
fn add_block_sums<const N: usize>(
    blocks: &mut [[f32; N]],
    x: &[f32],
    stride: usize,
    mut column: usize,
    scale: f32,
) -> usize {
    for out in blocks {
        let mut sums = [0.0; N];
        for start in (column..x.len()).step_by(stride) {
            let row = &x[start..start + N];
            for lane in 0..N {
                sums[lane] += row[lane];
            }
        }
        for lane in 0..N {
            out[lane] += scale * sums[lane];
        }
        column += N;
    }
    column
}

/// Adds scale·xᵀx to the lower triangle of `out`. The rest of `out` is unspecified afterwards.
///
/// If `out` is one larger than `x` is wide, `x` is taken to end in a column of ones.
pub fn add_gram_matrix(mut out: ViewMut, x: View, scale: f32) -> Result<()> {
    let (rows, width) = x.shape();
    let square = out.reborrow().rows(0..width).cols(0..width);
    if square.uses_cpu_kernels() {
        use triangular::BlockStructure::{Rectangular, TriangularUpper};
        let (square, x) = (square.faer().transpose_mut(), x.faer());
        triangular::matmul(
            square,
            TriangularUpper,
            Accum::Add,
            x.transpose(),
            Rectangular,
            x,
            Rectangular,
            scale,
            Par::Seq,
        );
    } else if width <= THIN {
        sum_outer_products(square, Some(x), x, scale, Write::Add)?;
    } else {
        device::submit_product(square, x.t(), x, Some(scale), Write::Add)?;
    }
    if out.shape().0 > width {
        let mut border = out.rows(width..width + 1);
        sum_columns(border.reborrow().cols(0..width), x, scale, Write::Add)?;
        add_constant(border.cols(width..width + 1), scale * rows as f32)?;
    }
    Ok(())
}

/// out ← Σ aᵢⱼbᵢⱼ, where `out` is 1 × 1.
pub fn inner_product(out: ViewMut, a: View, b: View) -> Result<()> {
    assert!(a.shape() == b.shape() && out.shape() == (1, 1));
    if out.uses_cpu_kernels() {
        let (a, b) = (a.slice(), b.slice());
        out.slice()[0] = vectorized!(dot(a, b));
        return Ok(());
    }
    let partial_count = (a.len() / (CHUNK * WARP)).clamp(1, MAX_PARTIAL_COUNT);
    with_scratch(a.backend(), (partial_count, 1), Precision::F32, |mut partials| {
        let arguments = (partials.reborrow(), a.reshape(1), b.reshape(1));
        launch(
            Domain::Threads(partial_count * WARP),
            kernels::accumulate_inner_product,
            arguments,
        )?;
        launch(Domain::Threads(WARP), kernels::sum_partials, (out, partials.view(), 1.0_f32, false))
    })
}
