//! The only kind of environment that the trainer sees: one that reads and writes matrices.

use std::ops::Range;

use super::{Observations, Spaces, VecEnv};
use crate::{
    Result,
    archive::StateTensor,
    kernels::Transition,
    ops::{self, Backend, Matrix, View, ViewMut},
};

/// Raw observations and action masks on a backend, with one in each row.
#[derive(Debug)]
pub struct ObservationBuffer {
    /// Every component that is not an image.
    pub values: Matrix,
    /// Each image's bytes, as the environment lays them out.
    pub images: Vec<Matrix<u8>>,
    /// 1 for each category that may be selected. It has no columns if nothing is masked.
    pub masks: Matrix<u8>,
}

impl ObservationBuffer {
    /// Zeros for `rows` observations.
    pub fn new(spaces: &Spaces, backend: Backend, rows: usize) -> Result<Self> {
        Ok(Self {
            values: Matrix::zeros(backend, rows, spaces.flat_observation_size())?,
            images: spaces
                .images()
                .map(|(_, shape)| Matrix::zeros(backend, rows, shape.size()))
                .collect::<Result<_>>()?,
            masks: Matrix::zeros(backend, rows, spaces.mask_size())?,
        })
    }

    /// Copies an observation for each of `rows` from the host. Empty `masks` are not copied.
    pub fn upload(
        &mut self,
        rows: Range<usize>,
        observations: &Observations,
        masks: &[bool],
    ) -> Result<()> {
        self.values.rows_mut(rows.clone()).upload(&observations.values)?;
        for (matrix, pixels) in self.images.iter_mut().zip(&observations.images) {
            matrix.rows_mut(rows.clone()).upload(pixels)?;
        }
        if masks.is_empty() {
            Ok(())
        } else {
            self.masks.rows_mut(rows).upload(bytemuck::cast_slice(masks))
        }
    }

    /// Copies `count` rows from row `from` to row `to`. The two ranges must not overlap.
    pub(crate) fn copy_within(&mut self, from: usize, to: usize, count: usize) -> Result<()> {
        self.values.copy_within(from, to, count)?;
        self.images
            .iter_mut()
            .chain([&mut self.masks])
            .try_for_each(|matrix| matrix.copy_within(from, to, count))
    }

    /// [`ops::copy_rows`] of the values and images.
    pub(crate) fn copy_rows_from(
        &mut self,
        offset: usize,
        source: &Self,
        count: usize,
    ) -> Result<()> {
        ops::copy_rows(self.values.view_mut(), offset, source.values.view(), 0, count)?;
        self.images.iter_mut().zip(&source.images).try_for_each(|(own, other)| {
            ops::copy_rows(own.view_mut(), offset, other.view(), 0, count)
        })
    }

    /// [`ops::gather_rows`] of the values and images, into the first `count` rows.
    pub(crate) fn gather_rows_from(
        &mut self,
        count: usize,
        source: &Self,
        indices: View<u32>,
    ) -> Result<()> {
        ops::gather_rows(self.values.rows_mut(0..count), source.values.view(), indices)?;
        self.images.iter_mut().zip(&source.images).try_for_each(|(own, other)| {
            ops::gather_rows(own.rows_mut(0..count), other.view(), indices)
        })
    }

    /// These rows of the values, of each image, and then of the masks.
    pub(crate) fn list_state(&mut self, rows: Range<usize>) -> Vec<StateTensor<'_>> {
        let mut tensors = vec![StateTensor::new("values", self.values.rows_mut(rows.clone()))];
        let images = self.images.iter_mut().enumerate();
        tensors.extend(images.map(|(index, image)| {
            StateTensor::new(format!("image.{index}"), image.rows_mut(rows.clone()))
        }));
        tensors.push(StateTensor::new("masks", self.masks.rows_mut(rows)));
        tensors
    }
}

/// A value that an environment reported at the end of an episode.
#[derive(Clone, Debug)]
pub(crate) struct EpisodeInfo {
    /// The row of the episode's last step.
    pub row: usize,
    pub key: String,
    pub value: f64,
}

/// Where one step of every slot is written.
pub(crate) struct TransitionRowsMut<'a> {
    /// The step's own rows, which are those of its final observations and its infos.
    pub rows: Range<usize>,
    /// The rows of the observations to act on next.
    pub next_rows: Range<usize>,
    pub observations: &'a mut ObservationBuffer,
    /// Only the rows whose transition needs a bootstrap have to be written.
    pub final_observations: &'a mut ObservationBuffer,
    /// A row for each slot.
    pub transitions: ViewMut<'a, Transition>,
    pub infos: &'a mut Vec<EpisodeInfo>,
    /// The run's step count afterwards, for error messages.
    pub step_count: u64,
}

/// How a [`TensorEnv`] is saved.
pub(crate) enum EnvState<'a> {
    /// It cannot be. A resumed run starts new episodes.
    Unavailable,
    Json(serde_json::Value),
    Tensors(Vec<StateTensor<'a>>),
}

/// A batch of environments on a backend. A slot is one environment, and resets within a step.
pub(crate) trait TensorEnv: Send {
    fn name(&self) -> &str;

    fn spaces(&self) -> &Spaces;

    /// Starts an episode in every slot, and writes its observation to `rows`.
    fn reset(&mut self, observations: &mut ObservationBuffer, rows: Range<usize>) -> Result<()>;

    /// Steps every slot, and returns how many of those steps were not autoreset steps.
    fn step(&mut self, actions: View, out: TransitionRowsMut) -> Result<usize>;

    /// If the host never sees the transitions: the fewest steps between two truncations of a slot.
    fn resident_time_limit(&self) -> Option<u64> {
        None
    }

    /// Its state, to save it or to restore its tensors.
    fn get_state(&mut self) -> EnvState<'_>;

    /// Restores a state from [`VecEnv::save`].
    fn restore_json(&mut self, state: serde_json::Value) -> Result<()>;

    /// The environment on the host, if there is one.
    fn as_host_env(&mut self) -> Option<&mut dyn VecEnv> {
        None
    }
}
