//! The flat buffers that an environment writes to, and the validation of their contents.

use serde::{Deserialize, Serialize};

use crate::spaces::{ObservationKind, Spaces, format_label};

/// One observation for each environment.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Observations {
    /// A row of [`Spaces::flat_observation_size`] values for each environment.
    pub values: Vec<f32>,
    /// For each image component, the pixels of all environments, concatenated.
    pub images: Vec<Vec<u8>>,
}

impl Observations {
    /// Zeros for `env_count` environments.
    pub fn zeros(spaces: &Spaces, env_count: usize) -> Self {
        Self {
            values: vec![0.0; env_count * spaces.flat_observation_size()],
            images: spaces.images().map(|(_, shape)| vec![0; env_count * shape.size()]).collect(),
        }
    }

    /// Appends observation `index` of `other`, which has `env_count` observations.
    pub fn push(&mut self, other: &Self, index: usize, env_count: usize) {
        self.values.extend_from_slice(get_row(&other.values, index, env_count));
        for (pixels, other) in self.images.iter_mut().zip(&other.images) {
            pixels.extend_from_slice(get_row(other, index, env_count));
        }
    }

    /// Copies observation `index` from `other`, which has `env_count` observations.
    pub fn set(&mut self, other: &Self, index: usize, env_count: usize) {
        fn copy_row<T: Copy>(target: &mut [T], source: &[T], index: usize, env_count: usize) {
            let source = get_row(source, index, env_count);
            target[index * source.len()..][..source.len()].copy_from_slice(source);
        }
        copy_row(&mut self.values, &other.values, index, env_count);
        self.images
            .iter_mut()
            .zip(&other.images)
            .for_each(|(pixels, other)| copy_row(pixels, other, index, env_count));
    }

    /// Whether every buffer is as long as that of `other`.
    pub fn has_same_size(&self, other: &Self) -> bool {
        self.values.len() == other.values.len()
            && self.images.iter().map(Vec::len).eq(other.images.iter().map(Vec::len))
    }

    /// Removes all observations.
    pub fn clear(&mut self) {
        self.values.clear();
        self.images.iter_mut().for_each(Vec::clear);
    }

    /// Describes the first value of observation `index` that is invalid for its space.
    fn find_contract_violation(
        &self,
        spaces: &Spaces,
        index: usize,
        env_count: usize,
    ) -> Option<String> {
        let mut values = get_row(&self.values, index, env_count).iter();
        spaces.flat_components().find_map(|component| {
            let (position, value) =
                values.by_ref().take(component.size()).enumerate().find(|(position, value)| {
                    match &component.kind {
                        ObservationKind::Discrete(ranges) => {
                            ranges[*position].index(**value).is_none()
                        }
                        _ => !value.is_finite(),
                    }
                })?;
            let range_note = if value.is_finite() { ", outside its space," } else { "" };
            Some(format!(
                "{value}{range_note} at index {position} of its {}",
                format_label("observation", &component.name)
            ))
        })
    }
}

/// Row `index` of `env_count` equal rows.
pub fn get_row<T>(rows: &[T], index: usize, env_count: usize) -> &[T] {
    let width = rows.len() / env_count;
    &rows[index * width..][..width]
}

/// The result of one step of every environment.
#[derive(Clone, Debug, PartialEq)]
pub struct Step {
    /// The next observations. After an episode ends, the initial observation of the next one.
    pub observations: Observations,
    /// For each environment, whether each category of each discrete action is valid next. Empty
    /// unless [`Spaces::masked`] is set.
    pub masks: Vec<bool>,
    /// The final observation of a truncated episode. Other environments' rows are ignored.
    pub final_observations: Observations,
    /// The raw rewards.
    pub rewards: Vec<f64>,
    /// The episode reached a terminal state. This takes precedence over `truncated`.
    pub terminated: Vec<bool>,
    /// The episode was truncated, for example by a time limit.
    pub truncated: Vec<bool>,
    /// Training treats this step as terminal, but the logged episode continues.
    pub life_lost: Vec<bool>,
    /// For environments with next-step autoreset: this step only reset the environment, and is
    /// excluded from training. The preceding step may return any valid observation.
    pub is_autoreset_step: Vec<bool>,
    /// The environment index, key and value of each metric of a finished episode, such as
    /// `is_success`.
    pub info: Vec<(usize, String, f64)>,
    /// Violations that the extra checks of [`EnvMode::Check`](crate::env::EnvMode::Check) found.
    pub contract_violations: Vec<String>,
}

impl Step {
    /// Buffers for `env_count` environments.
    pub fn new(spaces: &Spaces, env_count: usize) -> Self {
        Self {
            observations: Observations::zeros(spaces, env_count),
            masks: vec![true; env_count * spaces.mask_size()],
            final_observations: Observations::zeros(spaces, env_count),
            rewards: vec![0.0; env_count],
            terminated: vec![false; env_count],
            truncated: vec![false; env_count],
            life_lost: vec![false; env_count],
            is_autoreset_step: vec![false; env_count],
            info: Vec::new(),
            contract_violations: Vec::new(),
        }
    }

    /// The number of environments.
    pub fn env_count(&self) -> usize {
        self.rewards.len()
    }

    /// Whether the logged episode of environment `env_index` ended.
    pub fn is_done(&self, env_index: usize) -> bool {
        self.terminated[env_index] | self.truncated[env_index]
    }

    /// Whether the return of environment `env_index` bootstraps from its final observation.
    pub fn needs_bootstrap(&self, env_index: usize) -> bool {
        self.truncated[env_index] && !self.terminated[env_index] && !self.life_lost[env_index]
    }

    /// Clears the flags, `info` and `contract_violations`, as
    /// [`VecEnv::step`](crate::env::VecEnv::step) expects.
    pub fn clear_flags(&mut self) {
        [
            &mut self.terminated,
            &mut self.truncated,
            &mut self.life_lost,
            &mut self.is_autoreset_step,
        ]
        .into_iter()
        .for_each(|flags| flags.fill(false));
        self.info.clear();
        self.contract_violations.clear();
    }

    /// The index of the first environment that violated the contract, and the invalid value's
    /// description.
    pub fn find_contract_violation(&self, spaces: &Spaces) -> Option<(usize, String)> {
        let env_count = self.env_count();
        // Folds vectorize, unlike short-circuiting searches. Most steps need no further check.
        let is_finite =
            self.observations.values.iter().fold(true, |all, value| all & value.is_finite())
                & self.rewards.iter().fold(true, |all, reward| all & (*reward as f32).is_finite());
        let has_discrete_components =
            spaces.flat_components().any(|component| component.kind != ObservationKind::Real);
        if is_finite
            && !has_discrete_components
            && !spaces.masked
            && !self.truncated.contains(&true)
        {
            return None;
        }
        (0..env_count).find_map(|env_index| {
            let reward = self.rewards[env_index];
            let violation = (!(reward as f32).is_finite())
                .then(|| format!("{reward:e} as its reward"))
                .or_else(|| {
                    (!is_finite || has_discrete_components).then(|| {
                        self.observations.find_contract_violation(spaces, env_index, env_count)
                    })?
                })
                .or_else(|| {
                    self.needs_bootstrap(env_index).then(|| {
                        self.final_observations
                            .find_contract_violation(spaces, env_index, env_count)
                    })?
                })
                .or_else(|| self.find_mask_violation(spaces, env_index))?;
            Some((env_index, violation))
        })
    }

    fn find_mask_violation(&self, spaces: &Spaces, env_index: usize) -> Option<String> {
        let mut mask = spaces.masked.then(|| get_row(&self.masks, env_index, self.env_count()))?;
        let action_index = spaces.discrete_actions().position(|range| {
            !mask.split_off(..range.n).is_some_and(|categories| categories.contains(&true))
        })?;
        Some(format!("an action mask that allows no category of discrete action {action_index}"))
    }
}
