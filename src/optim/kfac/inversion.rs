//! Inverts the damped factors of some layers: at once, or in the background for later use.

use super::Factors;
use crate::{
    Result,
    ops::{self, BackgroundTask, Inversion, Matrix},
};

/// How often a failed inversion is retried, with ten times the damping each time.
const RETRY_COUNT: usize = 8;
/// The bounds of π. A vanishing factor would otherwise leave the other undamped.
const BALANCE_RANGE: (f64, f64) = (1e-3, 1e3);

/// One layer's factors, and where their inverses go.
pub(super) struct InversionJob<'a> {
    pub factors: &'a Factors,
    pub inverses: &'a mut Factors,
    /// If not set, another optimizer inverts them, and only their scales are computed.
    pub is_local: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct InversionResult {
    /// The mean eigenvalues of A and G, unless a factor is not finite and nothing was inverted.
    pub scales: Option<(f64, f64)>,
    pub failure_count: u64,
}

/// Inverts A + π√λ·I and G + √λ/π·I, where π² is the ratio of their mean eigenvalues. An inverse
/// that cannot be computed is left unchanged.
pub(super) fn invert_factors(
    jobs: &mut [InversionJob],
    damping: f64,
) -> Result<Vec<InversionResult>> {
    let matrices: Vec<_> =
        jobs.iter().flat_map(|job| job.factors.matrices().map(Matrix::view)).collect();
    let mut traces = ops::compute_traces(&matrices)?.into_iter();
    let (mut results, mut inversions, mut owners) = (Vec::new(), Vec::new(), Vec::new());
    for (index, InversionJob { factors, inverses, is_local }) in jobs.iter_mut().enumerate() {
        let [input_scale, output_scale] =
            [&factors.inputs[..], std::slice::from_ref(&factors.outputs)].map(|blocks| {
                let side: usize = blocks.iter().map(|block| block.shape().0).sum();
                traces.by_ref().take(blocks.len()).sum::<f64>() / side as f64
            });
        let is_finite = (input_scale + output_scale).is_finite();
        results.push(InversionResult {
            scales: is_finite.then_some((input_scale, output_scale)),
            failure_count: u64::from(!is_finite),
        });
        if !(is_finite && *is_local) {
            continue;
        }
        let pi = (input_scale / output_scale).sqrt();
        let pi = if pi.is_nan() { 1.0 } else { pi.clamp(BALANCE_RANGE.0, BALANCE_RANGE.1) };
        let weights = std::iter::repeat_n(pi, factors.inputs.len()).chain([pi.recip()]);
        for ((factor, inverse), weight) in
            factors.matrices().zip(inverses.matrices_mut()).zip(weights)
        {
            inversions.push(Inversion {
                out: inverse.view_mut(),
                matrix: factor.view(),
                damping: 0.0,
                has_succeeded: false,
            });
            owners.push((index, weight * damping.sqrt()));
        }
    }
    for retry in 0..=RETRY_COUNT as i32 {
        for (inversion, (_, damping)) in inversions.iter_mut().zip(&owners) {
            inversion.damping = (damping * 10_f64.powi(retry)) as f32;
        }
        ops::invert_all(&mut inversions)?;
        for (inversion, &(index, _)) in inversions.iter().zip(&owners) {
            results[index].failure_count += u64::from(!inversion.has_succeeded);
        }
    }
    Ok(results)
}

/// Every layer's factors as they were when an inversion started, and its inverses.
#[derive(Debug)]
pub(super) struct Snapshot {
    pub factors: Vec<Factors>,
    pub inverses: Vec<Factors>,
}

/// An inversion that runs beside training, on a snapshot.
#[derive(Debug, Default)]
pub(super) struct BackgroundInversion {
    /// Absent before the first inversion, and while the task has it.
    pub snapshot: Option<Snapshot>,
    task: Option<BackgroundTask<(Snapshot, Vec<InversionResult>)>>,
    results: Vec<InversionResult>,
}

impl BackgroundInversion {
    /// Starts to invert the snapshot's `layers`, each with whether it is local.
    pub fn start(&mut self, layers: Vec<(usize, bool)>, damping: f64) -> Result<()> {
        let mut snapshot = self.snapshot.take().expect("a snapshot was taken");
        let backend = snapshot.factors[0].outputs.backend();
        self.task = Some(BackgroundTask::spawn(backend, move || {
            let pairs = snapshot.factors.iter().zip(&mut snapshot.inverses).enumerate();
            let jobs = pairs.filter_map(|(index, (factors, inverses))| {
                let &(_, is_local) = layers.iter().find(|(layer, _)| *layer == index)?;
                Some(InversionJob { factors, inverses, is_local })
            });
            let results = invert_factors(&mut jobs.collect::<Vec<_>>(), damping)?;
            Ok((snapshot, results))
        })?);
        Ok(())
    }

    /// Waits for the last inversion. Returns the snapshot and a result for each of its layers, unless
    /// there was none or it ended in an error.
    pub fn wait(&mut self) -> Result<Option<(&mut Snapshot, &[InversionResult])>> {
        if let Some(task) = self.task.take() {
            let (snapshot, results) = task.join()?;
            (self.snapshot, self.results) = (Some(snapshot), results);
        }
        Ok(self.snapshot.as_mut().map(|snapshot| (snapshot, &self.results[..])))
    }
}
