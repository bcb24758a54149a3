//! SGD, RMSProp and Adam, as PyTorch defines them, except that RMSProp's mean square is debiased.
//!
//! Otherwise its first step is 1/√(1 − α) times too long, which can saturate a wide layer permanently.

use super::{Group, StepRequest, StepState};
use crate::{
    Result,
    kernels::{self, FirstOrderConstants},
    nn::Network,
    ops::{self, Domain, Matrix, View},
};

/// How a gradient g becomes a step.
#[derive(Clone, Copy, Debug)]
pub enum FirstOrderAlgorithm {
    /// m ← momentum·m + g, and the step is m.
    Sgd {
        /// From 0 to below 1.
        momentum: f64,
    },
    /// s ← α·s + (1 − α)·g², debiased, and the step is g/(√s + ε).
    RmsProp {
        /// α
        alpha: f64,
        /// ε
        eps: f64,
    },
    /// Debiased running means of g and g², and the step is m/(√s + ε). Kingma and Ba (2015).
    Adam {
        /// The decay of m.
        beta1: f64,
        /// The decay of s.
        beta2: f64,
        /// ε
        eps: f64,
    },
}

impl FirstOrderAlgorithm {
    /// The constants of a layer's step number `step_count`, counted from 1.
    fn compute_constants(
        self,
        config: FirstOrderStepConfig,
        step_count: u64,
    ) -> FirstOrderConstants {
        let debias = |decay: f64| 1.0 - decay.powf(step_count as f64);
        let (mean_decay, mean_weight, mean_debias) = match self {
            Self::Sgd { momentum } => (momentum, 1.0, 1.0),
            Self::RmsProp { .. } => (0.0, 0.0, 1.0),
            Self::Adam { beta1, .. } => (beta1, 1.0 - beta1, debias(beta1)),
        };
        let (square_decay, epsilon) = match self {
            Self::Sgd { .. } => (0.0, 0.0),
            Self::RmsProp { alpha: decay, eps } | Self::Adam { beta2: decay, eps, .. } => {
                (decay, eps)
            }
        };
        let FirstOrderStepConfig { learning_rate, max_grad_norm } = config;
        let root_debias = debias(square_decay).sqrt();
        FirstOrderConstants {
            learning_rate,
            max_grad_norm,
            mean_decay,
            mean_weight,
            square_decay,
            mean_debias,
            root_debias,
            epsilon,
        }
    }
}

/// How far a first-order step goes.
#[derive(Clone, Copy, Debug)]
pub struct FirstOrderStepConfig {
    /// The step size.
    pub learning_rate: f64,
    /// A longer gradient is scaled down to this norm first.
    pub max_grad_norm: f64,
}

/// The result of one group's step.
#[derive(Clone, Copy, Debug)]
pub struct FirstOrderStep {
    /// The gradient's norm before clipping.
    pub gradient_norm: f64,
    /// The learning rate, after the step scale.
    pub learning_rate: f64,
}

/// A first-order optimizer and its running means.
#[derive(Debug)]
pub struct FirstOrder {
    algorithm: FirstOrderAlgorithm,
    /// By layer. Either is empty if the algorithm does not use it.
    means: Vec<Matrix>,
    squares: Vec<Matrix>,
    state: StepState,
    /// The steps that each layer has taken, for debiasing.
    pub step_counts: Vec<u64>,
}

impl FirstOrder {
    /// An optimizer for `network` that has taken no step.
    pub fn new(network: &Network, algorithm: FirstOrderAlgorithm) -> Result<Self> {
        let allocate_if =
            |is_needed: bool| if is_needed { network.zeros() } else { Ok(Vec::new()) };
        Ok(Self {
            algorithm,
            means: allocate_if(!matches!(algorithm, FirstOrderAlgorithm::RmsProp { .. }))?,
            squares: allocate_if(!matches!(algorithm, FirstOrderAlgorithm::Sgd { .. }))?,
            state: StepState::new(network)?,
            step_counts: vec![0; network.weights().len()],
        })
    }

    /// Takes one step. If a gradient is not finite, it changes no weight and returns an error.
    pub fn step(
        &mut self,
        weights: &mut [Matrix],
        gradient: &[Matrix],
        groups: &[Group<FirstOrderStepConfig>],
    ) -> Result<Vec<FirstOrderStep>> {
        self.queue_step(weights, gradient, &StepRequest::new(groups))?;
        self.check_fault(|index| groups[index].name.clone())?;
        self.read_steps(groups.len())
    }

    /// Takes one step without waiting for the device. After a gradient that is not finite, all steps
    /// are skipped until [`FirstOrder::check_fault`] is called.
    pub fn queue_step(
        &mut self,
        weights: &mut [Matrix],
        gradient: &[Matrix],
        request: &StepRequest<FirstOrderStepConfig>,
    ) -> Result<()> {
        let state = &mut self.state;
        state.sum_products(request, |layer| &gradient[layer], gradient)?;
        for (group_index, group) in request.groups.iter().enumerate() {
            let result = request.first_result + group_index;
            for &layer in &group.layers {
                self.step_counts[layer] = self.step_counts[layer].saturating_add(1);
                let arguments = (
                    state.coefficients.rows_mut(layer..layer + 1),
                    state.results.rows_mut(result..result + 1),
                    state.fault.view(),
                    (request.step_scales)(group_index),
                    self.algorithm.compute_constants(group.pace, self.step_counts[layer]),
                    !self.means.is_empty(),
                );
                ops::launch(Domain::Rows(1), kernels::plan_first_order_step, arguments)?;
            }
        }
        request.groups.iter().flat_map(|group| &group.layers).try_for_each(|&layer| {
            let [means, squares] = [&mut self.means, &mut self.squares]
                .map(|state| state.get_mut(layer).map(Matrix::view_mut));
            let coefficients = state.coefficients.rows(layer..layer + 1);
            ops::apply_step(
                weights[layer].view_mut(),
                means,
                squares,
                gradient[layer].view(),
                coefficients,
            )
        })
    }

    /// Returns [`Error::Diverged`](crate::Error::Diverged) if a gradient was not finite. `get_name`
    /// names a group by the index of its result.
    pub fn check_fault(&mut self, get_name: impl FnOnce(usize) -> String) -> Result<()> {
        self.state.check_fault(get_name)
    }

    /// One value, which is not zero while steps are being skipped.
    pub fn fault_flag(&self) -> View<'_, u32> {
        self.state.fault.view()
    }

    /// The first `count` results.
    pub fn read_steps(&self, count: usize) -> Result<Vec<FirstOrderStep>> {
        let results = self.state.results.rows(0..count).to_vec()?.into_iter();
        Ok(results
            .map(|step| FirstOrderStep {
                gradient_norm: step.inner_product.sqrt(),
                learning_rate: step.limit,
            })
            .collect())
    }

    /// The matrices that carry over from step to step, each with its layer and its role.
    pub fn list_state(&mut self) -> Vec<(usize, String, &mut Matrix)> {
        let roles = [("mean", &mut self.means), ("square", &mut self.squares)].into_iter();
        roles
            .flat_map(|(role, matrices)| {
                matrices
                    .iter_mut()
                    .enumerate()
                    .map(move |(layer, matrix)| (layer, role.into(), matrix))
            })
            .collect()
    }
}
