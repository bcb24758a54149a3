//! Runs a policy on batches of observations, and keeps what learning from them needs.
//!
//! Training, evaluation and prediction all select their actions here.

use std::ops::Range;

use super::{Policy, distribution::ActionHeadState};
use crate::{
    Result,
    env::ObservationBuffer,
    nn::{Sampling, Tape},
    ops::{self, Generator, Matrix, View, ViewMut},
    random::Stream,
    spaces::ObservationKind,
};

/// How actions are selected.
#[derive(Debug)]
pub enum ActionSelection<'a> {
    /// Every module samples. Actions come from this column of generators, one for each row, and
    /// hidden samples from the noise of [`PolicyRunner::sample_noise`].
    Sample(ViewMut<'a, Generator>),
    /// Hidden modules output their mean, and the action is the mode.
    Mode,
}

/// The derivatives of a loss, as columns with a row for each sample.
#[derive(Clone, Copy, Debug)]
pub struct LossGradients<'a> {
    /// With respect to the log-probability of all the modules' samples.
    pub log_probabilities: View<'a>,
    /// With respect to each action's entropy.
    pub entropy: f32,
    /// With respect to the value.
    pub values: View<'a>,
    /// Zero for the rows whose actions are left out.
    pub valid: Option<View<'a>>,
}

/// The buffers for running one policy, with a row for each sample.
#[derive(Debug)]
pub struct PolicyRunner {
    tape: Tape,
    heads: Vec<ActionHeadState>,
    /// The layers that an action needs, those that a value needs, and the latter less the former.
    actor_layers: Vec<usize>,
    critic_layers: Vec<usize>,
    critic_only_layers: Vec<usize>,
}

impl PolicyRunner {
    /// Buffers for `rows` samples.
    pub fn new(policy: &Policy, rows: usize) -> Result<Self> {
        let (graph, spec) = (policy.network.graph(), &policy.spec);
        let heads = spec
            .heads
            .iter()
            .map(|head| ActionHeadState::new(&spec.spaces, head, policy.network.backend(), rows));
        Ok(Self {
            tape: Tape::new(&policy.network, rows)?,
            heads: heads.collect::<Result<_>>()?,
            actor_layers: graph.collect_dependencies(spec.heads.iter().map(|head| head.layer)),
            critic_layers: graph.collect_dependencies(spec.value),
            critic_only_layers: policy.list_critic_only_layers(),
        })
    }

    /// Every layer's outputs and output gradients.
    pub fn tape(&self) -> &Tape {
        &self.tape
    }

    /// The same, for a backward pass of the caller's own.
    pub fn tape_mut(&mut self) -> &mut Tape {
        &mut self.tape
    }

    /// Prepares to sample in these rows with the policy's current weights.
    pub fn sample_noise(
        &mut self,
        policy: &Policy,
        rows: Range<usize>,
        rng: &mut Stream,
    ) -> Result<()> {
        for state in &mut self.heads {
            if let Some(layer) = state.head.log_std {
                state.set_log_std(policy.network.weights()[layer].view())?;
            }
        }
        self.tape.sample_noise(policy.network.graph(), rows, rng)
    }

    /// Writes the network's inputs in `rows`, from as many observations starting at `first_source_row`.
    pub fn encode_observations(
        &mut self,
        policy: &Policy,
        rows: Range<usize>,
        observations: &ObservationBuffer,
        first_source_row: usize,
    ) -> Result<()> {
        let source_rows = first_source_row..first_source_row + rows.len();
        policy.normalizer.encode(
            observations.values.rows(source_rows.clone()),
            self.tape.input_mut(0).rows(rows.clone()),
        )?;
        for (index, (pixels, (image, shape))) in
            observations.images.iter().zip(policy.spaces().images()).enumerate()
        {
            let ObservationKind::Image { channels_first, max } = image.kind else { continue };
            let normalizer = policy.image_normalizers.get(index);
            let scale = normalizer.map_or(1.0, |normalizer| normalizer.scale) / f32::from(max);
            let mut out = self.tape.input_mut(1 + index).rows(rows.clone());
            ops::load_pixels(
                out.reborrow(),
                pixels.rows(source_rows.clone()),
                shape,
                channels_first,
                scale,
            )?;
            if let Some(normalizer) = normalizer {
                ops::add_row(out, normalizer.offsets.view())?;
            }
        }
        Ok(())
    }

    /// Writes an action for each of these encoded rows. `masks` has no columns if nothing is masked.
    pub fn select_actions(
        &mut self,
        policy: &Policy,
        rows: Range<usize>,
        masks: View<u8>,
        selection: ActionSelection,
        mut actions: ViewMut,
    ) -> Result<()> {
        let (sampling, mut generators) = match selection {
            ActionSelection::Sample(generators) => (Sampling::Sample, Some(generators)),
            ActionSelection::Mode => (Sampling::Mean, None),
        };
        policy.network.forward_layers(
            &mut self.tape,
            rows.clone(),
            &self.actor_layers,
            sampling,
        )?;
        self.heads.iter_mut().try_for_each(|state| {
            let outputs = self.tape.output(state.head.layer).rows(rows.clone());
            state.select_actions(
                rows.clone(),
                actions.reborrow(),
                outputs,
                masks,
                generators.as_mut().map(ViewMut::reborrow),
            )
        })
    }

    /// Writes the critic's value of each of these encoded rows, or zero if there is no critic.
    ///
    /// Actions were selected in the tape's first `acted_row_count` rows, so a shared trunk has run there.
    pub fn compute_values(
        &mut self,
        policy: &Policy,
        rows: Range<usize>,
        acted_row_count: usize,
        values: ViewMut,
    ) -> Result<()> {
        let Some(layer) = policy.spec.value else { return ops::fill(values, 0.0) };
        let has_shared_trunk = self.critic_layers != self.critic_only_layers;
        let split =
            if has_shared_trunk { acted_row_count.clamp(rows.start, rows.end) } else { rows.start };
        policy.network.forward_layers(
            &mut self.tape,
            rows.start..split,
            &self.critic_only_layers,
            Sampling::Mean,
        )?;
        policy.network.forward_layers(
            &mut self.tape,
            split..rows.end,
            &self.critic_layers,
            Sampling::Mean,
        )?;
        ops::copy(values, self.tape.output(layer).rows(rows))
    }

    /// Sets the output gradients of the heads to the scores of their samples, and the critic's to 1.
    ///
    /// With the hidden layers' scores, a backward pass then measures the Fisher matrix of the joint
    /// sample of all modules, with the critic as a unit Gaussian.
    pub fn set_head_scores(&mut self, policy: &Policy, rows: Range<usize>) -> Result<()> {
        for state in &self.heads {
            state.compute_gradients(
                rows.clone(),
                self.tape.seeds_mut(state.head.layer, state.head.log_std),
                None,
                0.0,
                None,
            )?;
        }
        policy
            .spec
            .value
            .map_or(Ok(()), |layer| ops::fill(self.tape.seed_mut(layer).rows(rows), 1.0))
    }

    /// Writes `weight` times the mean over `rows` of the exact Fisher matrix of one head's outputs.
    pub fn compute_head_fisher(
        &self,
        head_index: usize,
        rows: Range<usize>,
        weight: f32,
        out: ViewMut,
    ) -> Result<()> {
        self.heads[head_index].compute_fisher(rows, weight, out)
    }

    /// Writes the gradient of a loss over the first rows.
    ///
    /// This scales the hidden layers' scores in place, so it can be done once for each rollout.
    pub fn compute_gradient(
        &mut self,
        policy: &Policy,
        loss: LossGradients,
        gradient: &mut [Matrix],
    ) -> Result<()> {
        let rows = 0..loss.values.shape().0;
        for state in &self.heads {
            let out = self.tape.seeds_mut(state.head.layer, state.head.log_std);
            state.compute_gradients(
                rows.clone(),
                out,
                Some(loss.log_probabilities),
                loss.entropy,
                loss.valid,
            )?;
        }
        self.set_value_gradients(policy, loss.values)?;
        self.tape.scale_scores(policy.network.graph(), loss.log_probabilities)?;
        policy.network.gradient(&mut self.tape, rows, gradient)
    }

    /// Writes the gradient of a loss of the first rows' values, for the layers that only the critic uses.
    pub fn compute_critic_gradient(
        &mut self,
        policy: &Policy,
        value_gradients: View,
        gradient: &mut [Matrix],
    ) -> Result<()> {
        self.set_value_gradients(policy, value_gradients)?;
        policy.network.gradient_of_layers(
            &mut self.tape,
            0..value_gradients.shape().0,
            &self.critic_only_layers,
            gradient,
        )
    }

    fn set_value_gradients(&mut self, policy: &Policy, gradients: View) -> Result<()> {
        policy.spec.value.map_or(Ok(()), |layer| {
            ops::copy(self.tape.seed_mut(layer).rows(0..gradients.shape().0), gradients)
        })
    }

    /// Adds each of the first rows' log-probability and entropy to the two columns of `out`.
    pub fn add_log_probabilities_and_entropies(&self, mut out: ViewMut) -> Result<()> {
        self.heads
            .iter()
            .try_for_each(|state| state.add_log_probabilities_and_entropies(out.reborrow()))
    }

    /// The standard deviation of each continuous value of the action.
    pub fn read_action_std(&self) -> Result<Vec<f32>> {
        Ok(self.heads.iter().map(|state| state.std.to_vec()).collect::<Result<Vec<_>>>()?.concat())
    }

    /// Copies what a backward pass reads, for these `rows` of `source`, to the first rows.
    pub(crate) fn copy_rows_from(
        &mut self,
        policy: &Policy,
        source: &Self,
        rows: Range<usize>,
    ) -> Result<()> {
        self.tape.copy_rows_from(policy.network.graph(), &source.tape, rows.clone())?;
        self.heads
            .iter_mut()
            .zip(&source.heads)
            .try_for_each(|(own, other)| own.copy_rows_from(other, rows.clone()))
    }
}
