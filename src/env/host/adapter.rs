//! A [`VecEnv`], checked against its contract and adapted to the trainer's matrices.

use std::ops::Range;

use crate::{
    Error, Result,
    env::{
        Copies, EnvState, EpisodeInfo, ObservationBuffer, Spaces, Step, TensorEnv,
        TransitionRowsMut, VecEnv,
    },
    kernels::Transition,
    ops::View,
};

pub(crate) struct HostEnv {
    env: Box<dyn VecEnv>,
    first_index: usize,
    /// The last result, and the actions of the next step.
    pub step: Step,
    pub actions: Vec<f32>,
    pub transitions: Vec<Transition>,
}

impl HostEnv {
    pub fn new(env: Box<dyn VecEnv>, copies: Copies) -> Self {
        Self {
            step: Step::new(env.spaces(), copies.count),
            actions: vec![0.0; copies.count * env.spaces().actions().len()],
            transitions: vec![bytemuck::Zeroable::zeroed(); copies.count],
            first_index: copies.first,
            env,
        }
    }

    /// Starts an episode in every environment.
    pub fn reset_envs(&mut self) -> Result<()> {
        self.env.reset(&mut self.step)?;
        self.check_contract(0)
    }

    /// Takes `actions`, and updates `step` and `transitions`. `step_count` is the run's afterwards.
    pub fn step_envs(&mut self, step_count: u64) -> Result<()> {
        self.step.clear_flags();
        self.env.step(&self.actions, &mut self.step)?;
        self.check_contract(step_count)?;
        for (index, transition) in self.transitions.iter_mut().enumerate() {
            *transition = Transition {
                reward: self.step.rewards[index],
                is_done: self.step.is_done(index).into(),
                needs_bootstrap: self.step.needs_bootstrap(index).into(),
                is_life_lost: self.step.life_lost[index].into(),
                is_autoreset_step: self.step.is_autoreset_step[index].into(),
                padding: 0,
            };
        }
        Ok(())
    }

    fn check_contract(&self, step_count: u64) -> Result<()> {
        let Some((index, violation)) = self.step.find_contract_violation(self.env.spaces()) else {
            return Ok(());
        };
        let index = self.first_index + index;
        Err(Error::env(
            self.env.name(),
            format!("returned {violation} (environment index {index}, step {step_count})"),
        ))
    }
}

impl TensorEnv for HostEnv {
    fn name(&self) -> &str {
        self.env.name()
    }

    fn spaces(&self) -> &Spaces {
        self.env.spaces()
    }

    fn reset(&mut self, observations: &mut ObservationBuffer, rows: Range<usize>) -> Result<()> {
        self.reset_envs()?;
        observations.upload(rows, &self.step.observations, &self.step.masks)
    }

    fn step(&mut self, actions: View, out: TransitionRowsMut) -> Result<usize> {
        actions.download(&mut self.actions)?;
        self.step_envs(out.step_count)?;
        out.observations.upload(out.next_rows, &self.step.observations, &self.step.masks)?;
        out.transitions.upload(&self.transitions)?;
        if self.transitions.iter().any(|transition| transition.needs_bootstrap != 0) {
            out.final_observations.upload(out.rows.clone(), &self.step.final_observations, &[])?;
        }
        let infos = self
            .step
            .info
            .drain(..)
            .filter(|(index, _, value)| *index < out.rows.len() && value.is_finite());
        out.infos.extend(infos.map(|(index, key, value)| EpisodeInfo {
            row: out.rows.start + index,
            key,
            value,
        }));
        Ok(self.transitions.iter().filter(|transition| transition.is_autoreset_step == 0).count())
    }

    fn get_state(&mut self) -> EnvState<'_> {
        self.env.save().map_or(EnvState::Unavailable, EnvState::Json)
    }

    fn restore_json(&mut self, state: serde_json::Value) -> Result<()> {
        self.env.restore(state)
    }

    fn as_host_env(&mut self) -> Option<&mut dyn VecEnv> {
        Some(&mut *self.env)
    }
}
