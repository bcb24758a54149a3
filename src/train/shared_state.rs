//! What all shards share, and how an update reaches it: directly, or through A3C's lock.

use std::sync::Mutex;

use super::{PolicyOptimizer, Timings};
use crate::{
    Result,
    kernels::AverageReward,
    ops::{self, Matrix},
    policy::Policy,
    rollout::EpisodeStats,
};

/// The policy, its optimizer, and the run's counts.
pub(super) struct SharedTrainingState {
    pub policy: Policy,
    pub optimizer: PolicyOptimizer,
    /// Environment steps so far.
    pub steps: u64,
    /// One element, which stays zero unless returns are averages.
    pub average_reward: Matrix<AverageReward>,
    pub episodes: EpisodeStats,
    pub timings: Timings,
}

impl SharedTrainingState {
    pub fn read_average_reward(&self) -> Result<Option<f64>> {
        let average = self.average_reward.view().read_first()?;
        Ok((average.is_initialized != 0).then_some(average.estimate))
    }
}

/// An update's access to the shared state.
pub(super) enum StateAccess<'a, 'b> {
    /// A2C: the update acts with the shared policy itself.
    Exclusive(&'a mut SharedTrainingState),
    /// A3C (Mnih et al. 2016): it acts and backpropagates with a snapshot, while other workers step
    /// the shared weights.
    Locked { state: &'a Mutex<&'b mut SharedTrainingState>, snapshot: &'a mut Policy },
}

impl StateAccess<'_, '_> {
    /// The policy to act and backpropagate with.
    pub fn policy(&self) -> &Policy {
        match self {
            Self::Exclusive(state) => &state.policy,
            Self::Locked { snapshot, .. } => snapshot,
        }
    }

    /// Runs `work` while no other update uses the shared state.
    pub fn lock<R>(
        &mut self,
        work: impl FnOnce(&mut SharedTrainingState) -> Result<R>,
    ) -> Result<R> {
        match self {
            Self::Exclusive(state) => work(state),
            Self::Locked { state, .. } => run_locked(state, work),
        }
    }

    /// Makes [`StateAccess::policy`] the current shared policy.
    pub fn refresh_snapshot(&mut self) -> Result<()> {
        match self {
            Self::Exclusive(_) => Ok(()),
            Self::Locked { state, snapshot } => {
                run_locked(state, |state| snapshot.sync_from(&state.policy))
            }
        }
    }
}

fn run_locked<R>(
    state: &Mutex<&mut SharedTrainingState>,
    work: impl FnOnce(&mut SharedTrainingState) -> Result<R>,
) -> Result<R> {
    let mut state = state.lock().expect("no worker panics");
    // A thread that waited for other threads here could pick up another worker, and the lock.
    let result = crate::parallel::run_sequentially(|| work(&mut state));
    // All workers use the default stream, so launching the commands orders them.
    ops::flush().and(result)
}
