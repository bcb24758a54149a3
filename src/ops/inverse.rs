//! Traces and damped inverses of symmetric matrices, which are given by their lower triangles.
//!
//! These return results to the host, so they wait for the queue. On a device they run in LibTorch,
//! in `f64`, which no TF32 switch of the process affects.

use faer::{
    MatMut, MatRef, Par,
    dyn_stack::{MemBuffer, MemStack},
    linalg::cholesky::llt,
};
use tch::{Kind, Tensor};

use super::{Backend, View, ViewMut, synchronize};
use crate::{Result, parallel};

/// Matrices up to this side are padded to a common side and inverted in one batch.
const MAX_BATCHED_SIDE: usize = 640;

/// out ← (matrix + damping·I)⁻¹.
#[derive(Debug)]
pub struct Inversion<'a> {
    /// It is left unchanged if the inversion fails.
    pub out: ViewMut<'a>,
    /// Only its lower triangle is read.
    pub matrix: View<'a>,
    /// Added to the diagonal.
    pub damping: f32,
    /// Set if the damped matrix was finite and positive definite.
    pub has_succeeded: bool,
}

/// The trace of each matrix.
pub fn compute_traces(matrices: &[View]) -> Result<Vec<f64>> {
    let Some(backend) = matrices.first().map(|matrix| matrix.backend()) else {
        return Ok(Vec::new());
    };
    let diagonals = matrices.iter().map(|matrix| matrix.diagonal());
    let values: Vec<f32> = if backend == Backend::Cpu {
        diagonals.map(View::to_vec).collect::<Result<Vec<_>>>()?.concat()
    } else {
        synchronize()?;
        let diagonals = diagonals.map(|diagonal| diagonal.to_operand(false).to_tensor(backend));
        Tensor::f_cat(&diagonals.collect::<Result<Vec<_>>>()?, 0)?.f_view([-1])?.try_into()?
    };
    let mut values = values.into_iter().map(f64::from);
    Ok(matrices.iter().map(|matrix| values.by_ref().take(matrix.shape().0).sum()).collect())
}

/// Carries out, by Cholesky, every inversion that has not yet succeeded.
pub fn invert_all(inversions: &mut [Inversion]) -> Result<()> {
    let mut pending: Vec<_> =
        inversions.iter_mut().filter(|inversion| !inversion.has_succeeded).collect();
    let Some(backend) = pending.first().map(|inversion| inversion.matrix.backend()) else {
        return Ok(());
    };
    if backend == Backend::Cpu {
        return parallel::try_for_each(
            &mut pending,
            |Inversion { out, matrix, damping, has_succeeded }| {
                *has_succeeded = invert_on_cpu(out.reborrow().faer(), matrix.faer(), *damping);
                Ok(())
            },
        );
    }
    synchronize()?;
    let get_side = |inversion: &Inversion| inversion.matrix.shape().0;
    pending.sort_by_key(|inversion| get_side(inversion));
    let mut batches = pending.chunk_by_mut(|_, larger| get_side(larger) <= MAX_BATCHED_SIDE);
    batches.try_for_each(|batch| invert_batch(batch, backend))
}

/// `batch` is in the order of its sides. Padding is a block of damping·I, which changes nothing.
fn invert_batch(batch: &mut [&mut Inversion], backend: Backend) -> Result<()> {
    let side = batch.last().map_or(0, |largest| largest.matrix.shape().0) as i64;
    let options = (Kind::Double, backend.device());
    let select_corner = |matrices: &Tensor, index: usize, inversion: &Inversion| {
        let size = [inversion.matrix.shape().0 as i64; 2];
        let strides = matrices.stride();
        matrices.f_as_strided(size, &strides[1..], index as i64 * strides[0])
    };
    let padded = Tensor::f_zeros([batch.len() as i64, side, side], options)?;
    for (index, inversion) in batch.iter().enumerate() {
        let matrix = inversion.matrix.to_operand(false).to_tensor(backend)?;
        select_corner(&padded, index, inversion)?.f_copy_(&matrix)?;
    }
    let dampings: Vec<f64> = batch.iter().map(|inversion| inversion.damping.into()).collect();
    let dampings = Tensor::f_from_slice(&dampings)?.f_view([-1, 1])?.f_to_device(options.1)?;
    let _ = padded.f_diagonal(0, 1, 2)?.f_add_(&dampings)?;

    let (roots, failures) = padded.f_linalg_cholesky_ex(false, false)?;
    let identity = Tensor::f_eye(side, options)?.f_expand_as(&roots)?;
    let inverse_roots = roots.f_linalg_solve_triangular(&identity, false, true, false)?;
    let inverses =
        inverse_roots.f_transpose(1, 2)?.f_bmm(&inverse_roots)?.f_to_kind(Kind::Float)?;
    // No element of a positive definite matrix exceeds the largest on its diagonal.
    let traces = inverses.f_diagonal(0, 1, 2)?.f_add(&roots.f_diagonal(0, 1, 2)?)?;
    let is_finite = traces.f_sum_dim_intlist(1, false, Kind::Double)?.f_isfinite()?;
    let successes: Vec<bool> = is_finite.f_logical_and(&failures.f_eq(0)?)?.try_into()?;
    for (index, inversion) in batch.iter_mut().enumerate().filter(|(index, _)| successes[*index]) {
        let mut out = inversion.out.view().to_operand(true).to_tensor(backend)?;
        out.f_copy_(&select_corner(&inverses, index, inversion)?)?;
        inversion.has_succeeded = true;
    }
    // Reading a value waits for the copies, whichever stream LibTorch queued them on.
    failures.f_int64_value(&[0])?;
    Ok(())
}

fn invert_on_cpu(mut out: MatMut<f32>, a: MatRef<f32>, damping: f32) -> bool {
    let side = a.nrows();
    let mut root = faer::Mat::zeros(side, side);
    root.copy_from_triangular_lower(a);
    (0..side).for_each(|i| root[(i, i)] += damping);
    let mut scratch = MemBuffer::new(llt::inverse::inverse_scratch::<f32>(side, Par::Seq));
    let scratch = MemStack::new(&mut scratch);
    if llt::factor::cholesky_in_place(
        root.as_mut(),
        Default::default(),
        Par::Seq,
        scratch,
        Default::default(),
    )
    .is_err()
    {
        return false;
    }
    let mut inverse = faer::Mat::zeros(side, side);
    llt::inverse::inverse(inverse.as_mut(), root.as_ref(), Par::Seq, scratch);
    // No element of a positive definite matrix exceeds the largest on its diagonal.
    let is_finite = (0..side).all(|i| inverse[(i, i)].is_finite());
    if is_finite {
        out.copy_from_triangular_lower(inverse.as_ref());
        out.transpose_mut().copy_from_triangular_lower(inverse.as_ref());
    }
    is_finite
}
