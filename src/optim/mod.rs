//! Optimizers: from the gradient of a loss to a step that lowers it.
//!
//! Layers are stepped in groups. Each group has its own norm clip or trust region, so nothing in
//! one group's gradient affects another's step. Step sizes are computed on the device: `queue_step`
//! returns nothing, and `step` also reads the result.

mod first_order;
pub mod kfac;

pub use first_order::{FirstOrder, FirstOrderAlgorithm, FirstOrderStep, FirstOrderStepConfig};

use crate::{
    Error, Result,
    kernels::{self, GroupStep, StepCoefficients},
    nn::Network,
    ops::{self, Domain, Matrix, View},
};

/// Layers that are stepped together, and how far.
#[derive(Clone, Debug)]
pub struct Group<StepConfig> {
    /// Its name in logs and errors.
    pub name: String,
    /// Its layers' indices.
    pub layers: Vec<usize>,
    /// What limits its step.
    pub pace: StepConfig,
}

/// One step of some groups.
pub struct StepRequest<'a, StepConfig> {
    /// The groups. A layer is in at most one.
    pub groups: &'a [Group<StepConfig>],
    /// Where the first group's result is kept. Those of the others follow it.
    pub first_result: usize,
    /// One factor of at most 1 for the length of each group's step, for the groups that have one.
    pub step_scales: &'a dyn Fn(usize) -> Option<View<'a, f64>>,
}

impl<'a, StepConfig> StepRequest<'a, StepConfig> {
    fn new(groups: &'a [Group<StepConfig>]) -> Self {
        Self { groups, first_result: 0, step_scales: &|_| None }
    }
}

/// The device's part of a step: inner products, each group's result, and the fault flag.
#[derive(Debug)]
struct StepState {
    products: Matrix,
    results: Matrix<GroupStep>,
    /// By layer.
    coefficients: Matrix<StepCoefficients>,
    /// Zero, or one more than the index of the first result whose gradient was not finite.
    fault: Matrix<u32>,
}

impl StepState {
    fn new(network: &Network) -> Result<Self> {
        let (backend, layer_count) = (network.backend(), network.weights().len());
        Ok(Self {
            products: Matrix::zeros(backend, layer_count, 1)?,
            // Each layer may be a group, and a further request may repeat one.
            results: Matrix::zeros(backend, layer_count + 1, 1)?,
            coefficients: Matrix::zeros(backend, layer_count, 1)?,
            fault: Matrix::zeros(backend, 1, 1)?,
        })
    }

    /// Computes each group's inner product of `directions` and `gradient`.
    fn sum_products<'a, StepConfig>(
        &mut self,
        request: &StepRequest<StepConfig>,
        directions: impl Fn(usize) -> &'a Matrix,
        gradient: &[Matrix],
    ) -> Result<()> {
        for (row, &layer) in request.groups.iter().flat_map(|group| &group.layers).enumerate() {
            ops::inner_product(
                self.products.rows_mut(row..row + 1),
                directions(layer).view(),
                gradient[layer].view(),
            )?;
        }
        let mut first_row = 0;
        for (index, group) in (request.first_result..).zip(request.groups) {
            let products = self.products.rows(first_row..first_row + group.layers.len());
            first_row += group.layers.len();
            let arguments = (
                self.results.rows_mut(index..index + 1),
                self.fault.view_mut(),
                products,
                index as u32,
            );
            ops::launch(Domain::Rows(1), kernels::sum_group_products, arguments)?;
        }
        Ok(())
    }

    /// Reports and clears a fault. `get_name` names a group by the index of its result.
    fn check_fault(&mut self, get_name: impl FnOnce(usize) -> String) -> Result<()> {
        let Some(index) = self.fault.view().read_first()?.checked_sub(1) else { return Ok(()) };
        self.fault.view_mut().upload(&[0])?;
        Err(Error::Diverged(get_name(index as usize)))
    }
}
