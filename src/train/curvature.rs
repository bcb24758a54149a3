//! The Kronecker factors of a policy, on a window of a rollout's rows.

use std::ops::Range;

use rand::RngExt;

use crate::{
    Result,
    config::Config,
    ops::{self, Backend},
    optim::kfac::Curvature,
    policy::{Policy, PolicyRunner},
    random::Stream,
};

/// Measures `weight` times the Fisher matrix on these rows, where `runner` has acted and valued.
///
/// It is the Fisher of the joint sample of all modules, with the critic as a unit Gaussian. The
/// advantage plays no part, so this must come before [`PolicyRunner::compute_gradient`].
pub fn estimate_curvature(
    runner: &mut PolicyRunner,
    policy: &Policy,
    rows: Range<usize>,
    weight: f32,
    curvature: &mut Curvature,
) -> Result<()> {
    runner.set_head_scores(policy, rows.clone())?;
    curvature.measure(&policy.network, runner.tape_mut(), rows.clone(), weight)?;
    // A head's G is known exactly, which is better than the estimate from its samples.
    for (index, head) in policy.spec.heads.iter().enumerate() {
        runner.compute_head_fisher(
            index,
            rows.clone(),
            weight,
            curvature.layers[head.layer].outputs.view_mut(),
        )?;
        if let Some(layer) = head.log_std {
            let fisher = &mut curvature.layers[layer].outputs;
            ops::fill(fisher.view_mut(), 0.0)?;
            ops::fill(fisher.view_mut().diagonal(), 2.0 * weight * head.exploration_probability)?;
        }
    }
    Ok(())
}

/// One shard's partial sum of the curvature.
pub(super) struct CurvatureEstimator {
    pub curvature: Curvature,
    row_count: usize,
    max_sample_count: usize,
    /// On a device, a copy of the window. Its addresses are fixed, which a graph needs, and it is
    /// independent of the gradient's backward pass, which can then run beside it.
    window: Option<PolicyRunner>,
}

impl CurvatureEstimator {
    /// For rollouts of `row_count` rows.
    pub fn new(config: &Config, policy: &Policy, row_count: usize) -> Result<Self> {
        let (max_sample_count, is_on_device) =
            (config.kfac.samples, policy.network.backend() != Backend::Cpu);
        Ok(Self {
            curvature: Curvature::new(&policy.network, config.kfac.max_block)?,
            row_count,
            max_sample_count,
            window: is_on_device
                .then(|| PolicyRunner::new(policy, max_sample_count.min(row_count)))
                .transpose()?,
        })
    }

    /// `weight` is this shard's fraction of the batch.
    pub fn estimate(
        &mut self,
        runner: &mut PolicyRunner,
        policy: &Policy,
        weight: f32,
        rng: &mut Stream,
    ) -> Result<()> {
        // Adjacent rows are different environments, so a window of them is a fair sample.
        let count = ((self.max_sample_count as f32 * weight).ceil() as usize)
            .min(self.max_sample_count)
            .min(self.row_count);
        let first = rng.random_range(0..=self.row_count - count);
        let Some(window) = &mut self.window else {
            return estimate_curvature(
                runner,
                policy,
                first..first + count,
                weight,
                &mut self.curvature,
            );
        };
        window.copy_rows_from(policy, runner, first..first + count)?;
        estimate_curvature(window, policy, 0..count, weight, &mut self.curvature)
    }
}
