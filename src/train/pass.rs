//! An update is a list of passes. Each takes a batch, backpropagates an objective, and steps.

use crate::{
    Result,
    config::Config,
    kernels,
    ops::{self, Domain, Matrix, Transform, View},
    policy::{LossGradients, Policy, PolicyRunner},
    rollout::RolloutBuffer,
};

/// Where a pass gets its samples and their activations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum PassSource {
    /// The last rollout, with the activations from when it was collected.
    CachedTape,
    /// A sample of the replay buffer, valued by the current critic.
    Replay,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Objective {
    /// mean(−Â·log P(samples) − ent_coef·H + vf_coef·(V − target)²), for every module.
    PolicyGradient,
    /// mean(vf_coef·(V − target)²), for the layers that only the critic uses.
    ValueOnly,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Pass {
    pub source: PassSource,
    pub objective: Objective,
}

/// A2C's one pass, and then the critic's replays.
pub(super) fn list_passes(config: &Config) -> impl Iterator<Item = Pass> + use<> {
    let replay = Pass { source: PassSource::Replay, objective: Objective::ValueOnly };
    [Pass { source: PassSource::CachedTape, objective: Objective::PolicyGradient }]
        .into_iter()
        .chain(std::iter::repeat_n(replay, config.replay_count()))
}

/// What all shards must agree on for their gradients to add up to that of one loss.
#[derive(Clone, Copy, Debug)]
pub(super) struct LossCoefficients<'a> {
    /// From an advantage A to Â.
    pub advantage_transform: View<'a, Transform>,
    pub ent_coef: f32,
    pub vf_coef: f32,
    /// The samples that the mean is over.
    pub sample_count: f32,
}

/// A batch, its activations, and one shard's partial sum of its gradient.
pub(super) struct PassBuffers {
    pub rollout: RolloutBuffer,
    pub runner: PolicyRunner,
    /// ∂loss/∂log P(samples) and ∂loss/∂V.
    pub log_prob_gradients: Matrix,
    value_gradients: Matrix,
    /// By layer.
    pub gradient: Vec<Matrix>,
}

impl PassBuffers {
    pub fn new(policy: &Policy, step_count: usize, slot_count: usize) -> Result<Self> {
        let (backend, row_count) = (policy.network.backend(), step_count * slot_count);
        Ok(Self {
            rollout: RolloutBuffer::new(policy.spaces(), backend, step_count, slot_count)?,
            runner: PolicyRunner::new(policy, row_count + slot_count)?,
            log_prob_gradients: Matrix::zeros(backend, row_count, 1)?,
            value_gradients: Matrix::zeros(backend, row_count, 1)?,
            gradient: policy.network.zeros()?,
        })
    }

    /// Runs the critic on every observation of the batch.
    pub fn compute_values(&mut self, policy: &Policy) -> Result<()> {
        let rows = 0..self.rollout.values.shape().0;
        self.runner.encode_observations(
            policy,
            rows.clone(),
            &self.rollout.trajectories.observations,
            0,
        )?;
        self.runner.compute_values(policy, rows, 0, self.rollout.values.view_mut())
    }

    /// Writes the gradient of `objective`, for the layers that it trains.
    pub fn backpropagate(
        &mut self,
        policy: &Policy,
        objective: Objective,
        loss: LossCoefficients,
    ) -> Result<()> {
        let (advantages, valid) =
            (self.rollout.advantages.view(), self.rollout.trajectories.valid.view());
        match objective {
            Objective::PolicyGradient => {
                let (log_probabilities, values) =
                    (self.log_prob_gradients.view_mut(), self.value_gradients.view_mut());
                let arguments = (
                    log_probabilities,
                    values,
                    advantages,
                    valid,
                    loss.advantage_transform,
                    loss.vf_coef,
                    loss.sample_count,
                );
                ops::launch(
                    Domain::Rows(self.rollout.row_count()),
                    kernels::compute_loss_gradients,
                    arguments,
                )?;
                let gradients = LossGradients {
                    log_probabilities: self.log_prob_gradients.view(),
                    entropy: -loss.ent_coef / loss.sample_count,
                    values: self.value_gradients.view(),
                    valid: Some(valid),
                };
                self.runner.compute_gradient(policy, gradients, &mut self.gradient)
            }
            Objective::ValueOnly => {
                ops::axpby(
                    self.value_gradients.view_mut(),
                    0.0,
                    advantages,
                    -2.0 * loss.vf_coef / loss.sample_count,
                )?;
                self.runner.compute_critic_gradient(
                    policy,
                    self.value_gradients.view(),
                    &mut self.gradient,
                )
            }
        }
    }
}
