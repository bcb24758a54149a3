//! Environments: the [`VecEnv`] contract, the built-in tasks, the Python workers, and the
//! matrix interface that the trainer sees.

pub mod builtin;
mod check;
mod episode;
mod factory;
mod host;
mod python;
mod render;
mod tensor;

pub use crate::spaces::{
    Action, ActionKind, Discrete, ObservationKind, SpaceComponent, Spaces, compute_action_scale,
    scale_to_bounds,
};
pub use check::{EnvCheckReport, check_env};
pub use episode::{Episode, EpisodeSummary};
pub use factory::{EnvMode, create_env_factory};
pub(crate) use host::HostEnv;
pub use host::{Batch, Observations, Step, Task, wrap_frame_stack};
#[cfg(feature = "python")]
pub(crate) use python::read_step_result;
pub use python::{find_interpreter, set_preferred_interpreter};
pub use render::{Frame, Stroke};
pub use tensor::ObservationBuffer;
pub(crate) use tensor::{EnvState, EpisodeInfo, TensorEnv, TransitionRowsMut};

use crate::{
    Result,
    ops::{Backend, Generator, Matrix},
    random::{Purpose, Stream, create_stream, to_generator},
};

/// A vectorized environment: several instances of one environment that step together.
///
/// The caller owns the buffers, which have one entry or row for each environment. An environment
/// whose episode ends is reset within the same step. For a single simple environment, implement
/// [`Task`].
pub trait VecEnv: Send {
    /// The name used in errors.
    fn name(&self) -> &str;

    /// The observation and action spaces of one environment.
    fn spaces(&self) -> &Spaces;

    /// Starts a new episode in every environment, and writes `out.observations` and `out.masks`.
    fn reset(&mut self, out: &mut Step) -> Result<()>;

    /// Steps every environment, and writes the results to `out`, whose flags are cleared
    /// beforehand.
    ///
    /// `actions` has a row for each environment, with a value for each of [`Spaces::actions`].
    /// Continuous values are within their bounds, and discrete ones are integers.
    fn step(&mut self, actions: &[f32], out: &mut Step) -> Result<()>;

    /// The state of every environment, if it can be saved. Without it, a resumed run starts new
    /// episodes.
    fn save(&self) -> Option<serde_json::Value> {
        None
    }

    /// Restores a state from [`VecEnv::save`].
    fn restore(&mut self, _state: serde_json::Value) -> Result<()> {
        Err(crate::Error::env(self.name(), "cannot restore a saved state"))
    }

    /// Renders the first environment.
    fn render(&mut self) -> Result<Frame> {
        Err(crate::Error::env(self.name(), "cannot be rendered"))
    }
}

/// The range of a run's environments that one [`VecEnv`] contains.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Copies {
    /// The seed that all their randomness must derive from.
    pub seed: u64,
    /// The index of the first environment, among all those of the run.
    pub first: usize,
    /// The number of environments.
    pub count: usize,
}

impl Copies {
    /// A random stream for each environment, independent of how the run is partitioned.
    pub fn streams(self, purpose: Purpose) -> Vec<Stream> {
        (self.first..self.first + self.count)
            .map(|index| create_stream(self.seed, purpose, index as u64))
            .collect()
    }

    /// The same streams, as a column on `backend`.
    pub fn create_generators(
        self,
        purpose: Purpose,
        backend: Backend,
    ) -> Result<Matrix<Generator>> {
        let generators: Vec<_> = self.streams(purpose).iter().map(to_generator).collect();
        Matrix::from_values(backend, self.count, 1, &generators)
    }

    /// A seed for each environment, for simulators that have their own random generator.
    pub fn seeds(self) -> Vec<u64> {
        self.streams(Purpose::Env).iter_mut().map(rand::Rng::next_u64).collect()
    }

    /// Splits the range into at most `partition_count` ranges of nearly equal size.
    pub fn split(self, partition_count: usize) -> Vec<Self> {
        let partition_count = partition_count.clamp(1, self.count.max(1));
        let compute_offset = |index: usize| self.count * index / partition_count;
        (0..partition_count)
            .map(|index| Self {
                first: self.first + compute_offset(index),
                count: compute_offset(index + 1) - compute_offset(index),
                ..self
            })
            .collect()
    }
}

/// Creates a run's environments. It is called for each shard and each evaluation.
pub type EnvFactory = dyn Fn(Copies) -> Result<Box<dyn VecEnv>> + Send + Sync;
