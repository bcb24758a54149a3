//! The time-major buffer of one rollout: row = step·slot_count + slot.
//!
//! It is allocated once, and no shape depends on the data. Observations, actions and values have one
//! step more than the other columns, for what follows the last step.

use std::ops::Range;

use crate::{
    Result,
    archive::StateTensor,
    config::{Config, Returns},
    env::ObservationBuffer,
    kernels,
    ops::{self, Backend, Domain, Matrix, Transform, View},
    spaces::Spaces,
};

/// The constants of generalised advantage estimation.
#[derive(Clone, Copy, Debug)]
pub struct GaeParams {
    /// γ
    pub gamma: f32,
    /// λ
    pub lambda: f32,
}

impl GaeParams {
    /// Average returns have no discount, and episodic ones no bootstrapping.
    pub fn new(config: &Config) -> Self {
        let a2c = &config.a2c;
        Self {
            gamma: if a2c.returns == Returns::Average { 1.0 } else { a2c.gamma as f32 },
            lambda: if a2c.returns == Returns::Episodic { 1.0 } else { a2c.gae_lambda as f32 },
        }
    }
}

/// The columns that value targets can be computed from.
#[derive(Debug)]
pub struct Trajectories {
    /// Raw observations and action masks.
    pub observations: ObservationBuffer,
    /// The rewards that learning sees, before they are normalised.
    pub rewards: Matrix,
    /// 0 at a termination, a truncation, a lost life or an autoreset step, else 1.
    pub continuation: Matrix,
    /// The value of the final observation at a truncation, else 0.
    pub truncation_values: Matrix,
    /// 0 at an autoreset step, else 1.
    pub valid: Matrix,
}

impl Trajectories {
    pub(super) fn new(
        spaces: &Spaces,
        backend: Backend,
        observation_rows: usize,
        rows: usize,
    ) -> Result<Self> {
        Ok(Self {
            observations: ObservationBuffer::new(spaces, backend, observation_rows)?,
            rewards: Matrix::zeros(backend, rows, 1)?,
            continuation: Matrix::zeros(backend, rows, 1)?,
            truncation_values: Matrix::zeros(backend, rows, 1)?,
            valid: Matrix::zeros(backend, rows, 1)?,
        })
    }

    pub(super) fn list_columns(&self) -> [&Matrix; 4] {
        [&self.rewards, &self.continuation, &self.truncation_values, &self.valid]
    }

    pub(super) fn list_columns_mut(&mut self) -> [&mut Matrix; 4] {
        [&mut self.rewards, &mut self.continuation, &mut self.truncation_values, &mut self.valid]
    }

    /// The first `row_count` rows of each column. Masks are left out.
    pub(super) fn list_state(&mut self, row_count: usize) -> Vec<StateTensor<'_>> {
        let mut tensors = self.observations.list_state(0..row_count);
        tensors.pop();
        let columns = [
            ("rewards", &mut self.rewards),
            ("continuation", &mut self.continuation),
            ("truncation_values", &mut self.truncation_values),
            ("valid", &mut self.valid),
        ];
        tensors.extend(
            columns.map(|(name, column)| StateTensor::new(name, column.rows_mut(0..row_count))),
        );
        tensors
    }
}

/// Everything about one rollout that is not a network's activation.
#[derive(Debug)]
pub struct RolloutBuffer {
    slot_count: usize,
    /// What the environments returned.
    pub trajectories: Trajectories,
    /// The actions, as the environments received them.
    pub actions: Matrix,
    /// 1 where an episode was truncated, and its last observation there.
    pub needs_bootstrap: Matrix<u8>,
    /// Only rows that need a bootstrap are meaningful.
    pub final_observations: ObservationBuffer,
    /// Each slot's discounted return up to this step, whose magnitude normalises the rewards.
    pub discounted_returns: Matrix,
    /// The critic's value of each observation.
    pub values: Matrix,
    /// The target minus the value.
    pub advantages: Matrix,
    /// The λ-return.
    pub targets: Matrix,
}

impl RolloutBuffer {
    /// Zeros for `step_count` steps of `slot_count` slots.
    pub fn new(
        spaces: &Spaces,
        backend: Backend,
        step_count: usize,
        slot_count: usize,
    ) -> Result<Self> {
        let (rows, extended_rows) = (step_count * slot_count, (step_count + 1) * slot_count);
        Ok(Self {
            slot_count,
            trajectories: Trajectories::new(spaces, backend, extended_rows, rows)?,
            actions: Matrix::zeros(backend, extended_rows, spaces.actions().len())?,
            needs_bootstrap: Matrix::zeros(backend, rows, 1)?,
            final_observations: ObservationBuffer::new(spaces, backend, extended_rows)?,
            discounted_returns: Matrix::zeros(backend, rows, 1)?,
            values: Matrix::zeros(backend, extended_rows, 1)?,
            advantages: Matrix::zeros(backend, rows, 1)?,
            targets: Matrix::zeros(backend, rows, 1)?,
        })
    }

    /// About how many floats [`RolloutBuffer::new`] allocates for each row.
    pub(crate) fn estimate_floats_per_row(spaces: &Spaces) -> f64 {
        let byte_count: usize = spaces.images().map(|(_, shape)| shape.size()).sum();
        let observation =
            spaces.flat_observation_size() as f64 + (byte_count + spaces.mask_size()) as f64 / 4.0;
        2.0 * observation + spaces.actions().len() as f64 + 14.0
    }

    /// The number of slots.
    pub fn slot_count(&self) -> usize {
        self.slot_count
    }

    /// The rows of all steps, without the one that follows the last.
    pub fn row_count(&self) -> usize {
        self.advantages.shape().0
    }

    /// The rows of the step that starts at `first_row`.
    #[inline]
    pub fn get_step_rows(&self, first_row: usize) -> Range<usize> {
        first_row..first_row + self.slot_count
    }

    /// Computes `advantages` and `targets` from `values`. Each reward first goes through the one
    /// element of `reward_transform`.
    pub fn compute_advantages(
        &mut self,
        params: GaeParams,
        reward_transform: View<Transform>,
    ) -> Result<()> {
        let [rewards, continuation, truncation_values, valid] =
            self.trajectories.list_columns().map(Matrix::view);
        let (advantages, targets, values) =
            (self.advantages.view_mut(), self.targets.view_mut(), self.values.view());
        let arguments = (
            advantages,
            targets,
            rewards,
            continuation,
            truncation_values,
            valid,
            values,
            reward_transform,
            params.gamma,
            params.lambda,
        );
        ops::launch(Domain::Threads(self.slot_count), kernels::compute_gae, arguments)
    }
}
