//! Selects actions for observations that are on the host.

use rand::Rng;

use super::{ActionSelection, Policy, PolicyRunner};
use crate::{
    Result,
    env::{Copies, ObservationBuffer, Observations},
    ops::{Generator, Matrix},
    random::{Purpose, Stream},
};

/// The buffers for one size of batch.
struct Batch {
    runner: PolicyRunner,
    observations: ObservationBuffer,
    actions: Matrix,
}

/// Runs one policy on batches of any size, with random numbers of its own.
pub struct Predictor {
    batch: Option<Batch>,
    rng: Stream,
    generators: Option<Matrix<Generator>>,
}

impl Predictor {
    /// All its random numbers derive from `rng`.
    pub fn new(rng: Stream) -> Self {
        Self { batch: None, rng, generators: None }
    }

    /// A row of action values for each of `count` observations. `masks` is empty if nothing is masked.
    pub fn select_actions(
        &mut self,
        policy: &Policy,
        count: usize,
        observations: &Observations,
        masks: &[bool],
        is_deterministic: bool,
    ) -> Result<Vec<f32>> {
        let (spaces, backend) = (policy.spaces(), policy.network.backend());
        let batch = match self.batch.take().filter(|batch| batch.actions.shape().0 == count) {
            Some(batch) => batch,
            None => Batch {
                runner: PolicyRunner::new(policy, count)?,
                observations: ObservationBuffer::new(spaces, backend, count)?,
                actions: Matrix::zeros(backend, count, spaces.actions().len())?,
            },
        };
        let Batch { runner, observations: buffer, actions } = self.batch.insert(batch);
        let selection = if is_deterministic {
            ActionSelection::Mode
        } else {
            let generators =
                match self.generators.take().filter(|generators| generators.shape().0 >= count) {
                    Some(generators) => generators,
                    None => Copies { seed: self.rng.next_u64(), first: 0, count }
                        .create_generators(Purpose::Action, backend)?,
                };
            runner.sample_noise(policy, 0..count, &mut self.rng)?;
            ActionSelection::Sample(self.generators.insert(generators).rows_mut(0..count))
        };
        buffer.upload(0..count, observations, masks)?;
        runner.encode_observations(policy, 0..count, buffer, 0)?;
        runner.select_actions(
            policy,
            0..count,
            buffer.masks.view(),
            selection,
            actions.view_mut(),
        )?;
        actions.to_vec()
    }
}
