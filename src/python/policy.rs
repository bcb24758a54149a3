//! A policy for inference from Python.

use std::{path::PathBuf, sync::Mutex};

use pyo3::{exceptions::PyValueError, prelude::*, types::PyByteArray};

use crate::{
    Policy, Result,
    env::Step,
    ops::Backend,
    policy::Predictor,
    random::{Purpose, create_stream},
};

/// A policy on the CPU. It has its own random streams, so inference does not affect training.
#[pyclass(frozen, module = "kronrl._native")]
pub struct InferencePolicy {
    policy: Policy,
    scratch: Mutex<Scratch>,
}

struct Scratch {
    predictor: Predictor,
    /// The host's buffers for the last size of batch.
    step: Step,
}

impl InferencePolicy {
    /// The random streams derive from the run's seed and `steps`.
    pub fn new(policy: Policy, steps: u64) -> Self {
        let predictor =
            Predictor::new(create_stream(policy.config.seed, Purpose::Prediction, steps));
        let step = Step::new(policy.spaces(), 0);
        Self { policy, scratch: Mutex::new(Scratch { predictor, step }) }
    }

    pub fn policy(&self) -> &Policy {
        &self.policy
    }
}

#[pymethods]
impl InferencePolicy {
    #[staticmethod]
    fn load(path: PathBuf) -> Result<Self> {
        Ok(Self::new(Policy::load(&path, Backend::Cpu)?, 0))
    }

    fn save(&self, path: PathBuf) -> Result<()> {
        self.policy.save(&path)
    }

    /// The observation and action spaces, as JSON.
    fn spaces(&self) -> String {
        serde_json::json!(self.policy.spaces()).to_string()
    }

    /// The training settings, as TOML.
    fn settings(&self) -> Result<String> {
        self.policy.config.to_toml()
    }

    /// A row of `f32` actions for each of `count` observations, laid out as in [`Step`].
    fn act<'py>(
        &self,
        py: Python<'py>,
        count: usize,
        values: &[u8],
        images: Vec<Bound<'py, pyo3::types::PyBytes>>,
        masks: &[u8],
        deterministic: bool,
    ) -> PyResult<Bound<'py, PyByteArray>> {
        let (policy, spaces) = (&self.policy, self.policy.spaces());
        let Scratch { predictor, step } = &mut *self.scratch.lock().expect("acting does not panic");
        if step.env_count() != count {
            *step = Step::new(spaces, count);
        }
        let mut buffers = vec![(bytemuck::cast_slice_mut(&mut step.observations.values), values)];
        buffers.extend(
            step.observations
                .images
                .iter_mut()
                .zip(&images)
                .map(|(own, passed)| (&mut own[..], passed.as_bytes())),
        );
        if count == 0
            || buffers.iter().any(|(own, passed)| own.len() != passed.len())
            || ![0, step.masks.len()].contains(&masks.len())
        {
            return Err(PyValueError::new_err(
                "the observation or the action mask does not match the policy's spaces",
            ));
        }
        buffers.into_iter().for_each(|(own, passed)| own.copy_from_slice(passed));
        step.masks
            .iter_mut()
            .enumerate()
            .for_each(|(index, allowed)| *allowed = masks.get(index) != Some(&0));
        if let Some((index, violation)) = step.find_contract_violation(spaces) {
            return Err(PyValueError::new_err(format!("observation {index} has {violation}")));
        }

        let actions = predictor.select_actions(
            policy,
            count,
            &step.observations,
            &step.masks,
            deterministic,
        )?;
        Ok(PyByteArray::new(py, bytemuck::cast_slice(&actions)))
    }
}
