//! When factors are inverted, and when the inverses come into use.
//!
//! A delayed inversion runs in the background, and is installed a fixed number of updates later,
//! however long it took. So results do not depend on timing.

use serde::{Deserialize, Serialize};

use super::{
    Curvature, Factors, Kfac,
    inversion::{InversionJob, InversionResult, Snapshot, invert_factors},
};
use crate::{
    Result,
    error::require,
    ops::{self, Matrix},
};

/// How several optimizers with the same state divide the inversions.
pub trait InversionSharing {
    /// Whether this optimizer inverts the factors of `layer`.
    fn is_local(&self, layer: usize) -> bool;
    /// Replaces each matrix by its sum over the optimizers.
    fn sum(&self, matrices: Vec<&mut Matrix>) -> Result<()>;
}

/// One optimizer alone.
impl InversionSharing for () {
    fn is_local(&self, _: usize) -> bool {
        true
    }

    fn sum(&self, _: Vec<&mut Matrix>) -> Result<()> {
        Ok(())
    }
}

/// An inversion that has started, and is not yet in use.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PendingRefresh {
    /// In ascending order.
    layers: Vec<usize>,
    remaining_updates: u64,
}

impl Kfac {
    /// Adds one batch's curvature to the running factors, and inverts them when that is due.
    pub fn observe(&mut self, curvature: &Curvature) -> Result<()> {
        self.update_factors(Some(curvature), 0, &())
    }

    /// Call this once for each update, with its curvature if that was measured.
    ///
    /// Inverses come into use `delay` updates after their inversion starts, or when the next one
    /// starts if that is sooner. A layer's first inversion is never delayed.
    pub fn update_factors(
        &mut self,
        curvature: Option<&Curvature>,
        delay: u64,
        sharing: &dyn InversionSharing,
    ) -> Result<()> {
        let settings = self.settings;
        let starts_refresh =
            curvature.is_some() && self.blocks.iter().any(|block| block.is_refresh_due(&settings));
        if let Some(pending) = &mut self.pending {
            pending.remaining_updates = pending.remaining_updates.saturating_sub(1);
        }
        if let Some(pending) =
            self.pending.take_if(|pending| pending.remaining_updates == 0 || starts_refresh)
        {
            self.install_pending(&pending.layers, sharing)?;
        }
        let Some(curvature) = curvature else { return Ok(()) };

        let layers: Vec<usize> = (0..self.blocks.len())
            .filter(|&layer| self.blocks[layer].is_refresh_due(&settings))
            .collect();
        let is_first = layers.iter().any(|&layer| self.blocks[layer].stats.measurements == 0);
        let mut pairs: Vec<_> = self.blocks.iter_mut().zip(&curvature.layers).collect();
        self.backend
            .try_for_each(&mut pairs, |(block, batch)| block.add_measurement(batch, &settings))?;
        if layers.is_empty() {
            Ok(())
        } else if delay == 0 || is_first {
            let results = invert_factors(&mut self.list_jobs(&layers, sharing), settings.damping)?;
            self.finish_refresh(&layers, &results, sharing)
        } else {
            let (snapshot, blocks) = self.prepare_snapshot()?;
            layers
                .iter()
                .try_for_each(|&layer| snapshot.factors[layer].copy_from(&blocks[layer].running))?;
            self.pending = Some(PendingRefresh { layers, remaining_updates: delay });
            self.start_pending_refresh(sharing)
        }
    }

    /// The inversion in progress, for a checkpoint.
    pub fn pending_refresh(&self) -> Option<&PendingRefresh> {
        self.pending.as_ref()
    }

    /// Restores the inversion in progress. Then restore [`Kfac::list_state`], and call
    /// [`Kfac::start_pending_refresh`].
    pub fn set_pending_refresh(&mut self, pending: PendingRefresh) -> Result<()> {
        let is_trainable = |&layer: &usize| {
            self.blocks.get(layer).is_some_and(|block| !block.running.inputs.is_empty())
        };
        require!(
            pending.layers.iter().all(is_trainable) && pending.layers.is_sorted_by(|a, b| a < b),
            "a pending inversion names an unknown layer"
        );
        self.pending = Some(pending);
        self.prepare_snapshot().map(drop)
    }

    /// Starts the pending inversion, if there is one, on the factors of the snapshot.
    pub fn start_pending_refresh(&mut self, sharing: &dyn InversionSharing) -> Result<()> {
        let Some(layers) = self.pending.as_ref().map(|pending| pending.layers.clone()) else {
            return Ok(());
        };
        // An inverse that cannot be computed keeps its current value.
        let (snapshot, blocks) = self.prepare_snapshot()?;
        layers
            .iter()
            .try_for_each(|&layer| snapshot.inverses[layer].copy_from(&blocks[layer].inverse))?;
        let layers = layers.into_iter().map(|layer| (layer, sharing.is_local(layer))).collect();
        self.background.start(layers, self.settings.damping).inspect_err(|_| self.pending = None)
    }

    /// Inverts the initial factors, which are zero, into the initial inverses, which are I. That loads
    /// a GPU's solver, and finds any shortage of its memory, before training starts.
    pub(super) fn load_solver(&mut self) -> Result<()> {
        let layers: Vec<_> = (0..self.blocks.len())
            .filter(|&layer| self.blocks[layer].is_refresh_due(&self.settings))
            .collect();
        invert_factors(&mut self.list_jobs(&layers, &()), 1.0).map(drop)
    }

    fn list_jobs(
        &mut self,
        layers: &[usize],
        sharing: &dyn InversionSharing,
    ) -> Vec<InversionJob<'_>> {
        let blocks = self.blocks.iter_mut().enumerate().filter(|(layer, _)| layers.contains(layer));
        blocks
            .map(|(layer, block)| InversionJob {
                factors: &block.running,
                inverses: &mut block.inverse,
                is_local: sharing.is_local(layer),
            })
            .collect()
    }

    fn prepare_snapshot(&mut self) -> Result<(&mut Snapshot, &[super::Block])> {
        let allocate =
            || self.blocks.iter().map(|block| block.running.zeros_like()).collect::<Result<_>>();
        let snapshot = match self.background.snapshot.take() {
            Some(snapshot) => snapshot,
            None => Snapshot { factors: allocate()?, inverses: allocate()? },
        };
        Ok((self.background.snapshot.insert(snapshot), &self.blocks))
    }

    fn install_pending(&mut self, layers: &[usize], sharing: &dyn InversionSharing) -> Result<()> {
        let Some((snapshot, results)) = self.background.wait()? else { return Ok(()) };
        layers.iter().try_for_each(|&layer| {
            self.blocks[layer].inverse.copy_from(&snapshot.inverses[layer])
        })?;
        let results = results.to_vec();
        self.finish_refresh(layers, &results, sharing)
    }

    /// Records the results, and completes the inverses that other optimizers computed.
    fn finish_refresh(
        &mut self,
        layers: &[usize],
        results: &[InversionResult],
        sharing: &dyn InversionSharing,
    ) -> Result<()> {
        let mut refreshed: Vec<&mut Factors> = Vec::new();
        let blocks = self.blocks.iter_mut().enumerate().filter(|(layer, _)| layers.contains(layer));
        for ((layer, block), result) in blocks.zip(results) {
            block.stats.failures = block.stats.failures.saturating_add(result.failure_count);
            let Some(scales) = result.scales else {
                // No later batch could repair the running mean, so it restarts.
                block.stats.measurements = 0;
                continue;
            };
            (block.stats.input_scale, block.stats.output_scale) = scales;
            if !sharing.is_local(layer) {
                block
                    .inverse
                    .matrices_mut()
                    .try_for_each(|matrix| ops::fill(matrix.view_mut(), 0.0))?;
            }
            refreshed.push(&mut block.inverse);
        }
        sharing.sum(refreshed.into_iter().flat_map(Factors::matrices_mut).collect())
    }
}
