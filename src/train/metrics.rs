//! Metrics of the last update, computed only when they are asked for.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

use super::{Trainer, shard::Shard};
use crate::{
    Result,
    ops::{self, ColumnMoments, Matrix, View},
    policy::Moments,
};

/// Hidden outputs are summarised from at most this many values.
const MAX_SUMMARY_VALUES: usize = 1 << 14;

/// The host's time in each phase of training so far. A GPU runs behind it.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Timings {
    /// Acting, stepping environments and computing values.
    pub collect: Duration,
    /// Backward passes and curvature.
    pub gradient: Duration,
    /// The optimizer, inversions included.
    pub optimizer: Duration,
    /// The critic's steps on replayed batches.
    #[serde(default)]
    pub replay: Duration,
}

fn compute_root_mean_square(values: View) -> Result<f64> {
    let Moments { mean, variance, .. } = Moments::compute(values)?;
    Ok((mean.iter().zip(variance).map(|(mean, variance)| variance + mean * mean).sum::<f64>()
        / mean.len() as f64)
        .sqrt())
}

/// The moments of each sample's policy loss, entropy, advantage and target.
fn compute_loss_moments(shard: &Shard) -> Result<Vec<ColumnMoments>> {
    let (batch, rollout) = (&shard.batch, &shard.batch.rollout);
    let backend = rollout.advantages.backend();
    let mut columns = Matrix::zeros(backend, rollout.row_count(), 4)?;
    let mut moments = Matrix::zeros(backend, 4, 1)?;
    batch.runner.add_log_probabilities_and_entropies(columns.view_mut().cols(0..2))?;
    let arguments = (
        columns.view_mut(),
        batch.log_prob_gradients.view(),
        rollout.advantages.view(),
        rollout.targets.view(),
    );
    ops::launch(
        ops::Domain::Rows(rollout.row_count()),
        crate::kernels::assemble_loss_terms,
        arguments,
    )?;
    ops::compute_moments(
        moments.view_mut(),
        columns.view(),
        Some(rollout.trajectories.valid.view()),
    )?;
    moments.to_vec()
}

impl Trainer {
    /// Metrics of the last update and the last 100 episodes, by TensorBoard tag.
    pub fn metrics(&self) -> Result<Vec<(String, f64)>> {
        let mut metrics = Vec::new();
        let mut report =
            |tag: String, value: f64| metrics.extend(value.is_finite().then_some((tag, value)));
        self.report_episodes(&mut report);
        self.report_losses(&mut report)?;
        report(
            "train/average_reward".into(),
            self.state.read_average_reward()?.unwrap_or(f64::NAN),
        );
        self.state.optimizer.report(&mut report)?;
        self.report_coagents(&mut report)?;

        let Timings { collect, gradient, optimizer, replay } = self.state.timings;
        let env = self.shards().map(|shard| shard.collector.env_time).sum::<Duration>()
            / self.shards().count() as u32;
        let compile = self
            .state
            .policy
            .network
            .backend()
            .is_gpu()
            .then(|| ("compile", self.queue_statistics().compile_time));
        let phases = [
            ("collect", collect),
            ("env", env),
            ("gradient", gradient),
            ("optimizer", optimizer),
            ("replay", replay),
        ];
        for (phase, time) in phases.into_iter().chain(compile) {
            report(format!("time/{phase}_seconds"), time.as_secs_f64());
        }
        Ok(metrics)
    }

    fn report_episodes(&self, report: &mut impl FnMut(String, f64)) {
        let Some(summary) = self.state.episodes.summarize() else { return };
        report("rollout/ep_rew_mean".into(), summary.mean_return);
        report("rollout/ep_len_mean".into(), summary.mean_length);
        let mut values_by_key: BTreeMap<&str, Vec<f64>> = BTreeMap::new();
        for (key, value) in self.state.episodes.recent().flat_map(|episode| &episode.info) {
            values_by_key.entry(key).or_default().push(*value);
        }
        for (key, values) in values_by_key {
            let tag = if key == "is_success" {
                "rollout/success_rate".into()
            } else {
                format!("rollout/info/{key}")
            };
            report(tag, values.iter().sum::<f64>() / values.len() as f64);
        }
    }

    fn report_losses(&self, report: &mut impl FnMut(String, f64)) -> Result<()> {
        let mut totals = [ColumnMoments::default(); 4];
        for shard in self.shards() {
            totals
                .iter_mut()
                .zip(compute_loss_moments(shard)?)
                .for_each(|(total, moments)| total.merge(moments));
        }
        let [policy_loss, entropy, advantages, targets] = totals;
        if entropy.count > 0 {
            // Each asynchronous worker has a whole loss, where shards and ranks have partial sums of one.
            let scale = self.ranks.world_size() as f64 / self.workers.len() as f64;
            report("train/policy_loss".into(), policy_loss.mean * policy_loss.count as f64 * scale);
            report("train/entropy_loss".into(), -entropy.mean);
            if self.state.policy.spec.value.is_some() {
                report("train/value_loss".into(), advantages.variance + advantages.mean.powi(2));
                report(
                    "train/explained_variance".into(),
                    1.0 - advantages.variance / targets.variance,
                );
            }
            let std = self.workers[0].group.shards[0].batch.runner.read_action_std()?;
            report("train/std".into(), f64::from(std.iter().sum::<f32>()) / std.len() as f64);
        }
        report("train/n_updates".into(), self.state.optimizer.update_count() as f64);
        Ok(())
    }

    fn report_coagents(&self, report: &mut impl FnMut(String, f64)) -> Result<()> {
        let (network, batch) = (&self.state.policy.network, &self.workers[0].group.shards[0].batch);
        for (index, layer) in
            network.graph().layers.iter().enumerate().filter(|(_, layer)| layer.is_stochastic())
        {
            let row_count =
                MAX_SUMMARY_VALUES.div_ceil(layer.output_count()).min(batch.rollout.row_count());
            let outputs = batch.runner.tape().output(index).rows(0..row_count);
            let total_variance: f64 = Moments::compute(outputs)?.variance.iter().sum();
            let mut report =
                |metric: &str, value| report(format!("coagent/{}/{metric}", layer.name), value);
            report("output_rms", compute_root_mean_square(outputs)?);
            report("output_std", (total_variance / layer.output_count() as f64).sqrt());
            report("weight_rms", compute_root_mean_square(network.weights()[index].view())?);
            report("gradient_rms", compute_root_mean_square(batch.gradient[index].view())?);
        }
        Ok(())
    }
}
