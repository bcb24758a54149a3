//! A built-in task whose state stays on the backend, and whose step is one kernel.

use std::ops::Range;

use serde::Deserialize;

use crate::{
    Error, Result,
    archive::StateTensor,
    env::{Copies, EnvState, ObservationBuffer, Spaces, Task, TensorEnv, TransitionRowsMut},
    kernels::{self, Dynamics},
    ops::{self, Backend, Domain, Generator, Matrix, View},
    random::Purpose,
};

pub(super) struct ResidentEnv<T> {
    spaces: Spaces,
    time_limit: u64,
    /// Each has a row for each slot.
    tasks: Matrix<T>,
    step_counts: Matrix<u64>,
    generators: Matrix<Generator>,
}

impl<T: Task + Dynamics> ResidentEnv<T> {
    /// It produces the same episodes as a [`Batch`](crate::env::Batch) of the same task.
    pub fn create(
        copies: Copies,
        time_limit: Option<u64>,
        backend: Backend,
    ) -> Result<Box<dyn TensorEnv>> {
        let mut env = Self {
            spaces: T::spaces(),
            time_limit: time_limit.unwrap_or(T::TIME_LIMIT),
            tasks: Matrix::zeros(backend, copies.count, 1)?,
            step_counts: Matrix::zeros(backend, copies.count, 1)?,
            generators: copies.create_generators(Purpose::Env, backend)?,
        };
        // A `Batch` also samples an initial state before its first reset.
        env.reset(
            &mut ObservationBuffer::new(&env.spaces, backend, copies.count)?,
            0..copies.count,
        )?;
        Ok(Box::new(env))
    }
}

impl<T: Task + Dynamics> TensorEnv for ResidentEnv<T> {
    fn name(&self) -> &str {
        T::NAME
    }

    fn spaces(&self) -> &Spaces {
        &self.spaces
    }

    fn reset(&mut self, observations: &mut ObservationBuffer, rows: Range<usize>) -> Result<()> {
        let domain = Domain::Rows(rows.len());
        let arguments = (
            self.tasks.view_mut(),
            self.step_counts.view_mut(),
            self.generators.view_mut(),
            observations.values.rows_mut(rows),
        );
        ops::launch(domain, kernels::reset_task::<T>, arguments)
    }

    fn step(&mut self, actions: View, out: TransitionRowsMut) -> Result<usize> {
        let slot_count = out.rows.len();
        let arguments = (
            self.tasks.view_mut(),
            self.step_counts.view_mut(),
            self.generators.view_mut(),
            out.observations.values.rows_mut(out.next_rows),
            out.final_observations.values.rows_mut(out.rows),
            out.transitions,
            actions,
            self.time_limit,
        );
        ops::launch(Domain::Rows(slot_count), kernels::step_task::<T>, arguments)
            .map(|()| slot_count)
    }

    fn resident_time_limit(&self) -> Option<u64> {
        (self.tasks.backend() != Backend::Cpu).then_some(self.time_limit)
    }

    fn get_state(&mut self) -> EnvState<'_> {
        EnvState::Tensors(vec![
            StateTensor::new("tasks", self.tasks.view_mut()),
            StateTensor::new("step_counts", self.step_counts.view_mut()),
            StateTensor::new("generators", self.generators.view_mut()),
        ])
    }

    fn restore_json(&mut self, state: serde_json::Value) -> Result<()> {
        /// What a `Batch` saves for each environment.
        #[derive(Deserialize)]
        struct Slot<T> {
            task: T,
            steps: u64,
            random: Generator,
        }

        let slots = serde_json::from_value::<Vec<Slot<T>>>(state)
            .ok()
            .filter(|slots| slots.len() == self.tasks.shape().0);
        let slots = slots.ok_or_else(|| Error::env(T::NAME, "does not match its saved state"))?;
        self.tasks.view_mut().upload(&slots.iter().map(|slot| slot.task).collect::<Vec<_>>())?;
        self.step_counts
            .view_mut()
            .upload(&slots.iter().map(|slot| slot.steps).collect::<Vec<_>>())?;
        self.generators.view_mut().upload(&slots.iter().map(|slot| slot.random).collect::<Vec<_>>())
    }
}
