//! K-FAC (Martens and Grosse 2015) with the trust region of ACKTR (Wu et al. 2017).
//!
//! A layer's block of the Fisher matrix is approximated by A ⊗ G, where A = `E[xxᵀ]` with x ending in
//! a one, and G = `E[ggᵀ]` with g the score of a sampled output, backpropagated to that layer. The
//! natural gradient is then A⁻¹·∇W·G⁻¹.
//!
//! Measure a [`Curvature`] on a batch, let [`Kfac::observe`] it, and [`Kfac::step`].
//! `examples/supervised.rs` does so for a regression.

mod block;
mod curvature;
mod inversion;
mod refresh;

pub use block::{Block, FactorStats};
pub use curvature::{Curvature, Factors};
pub use refresh::{InversionSharing, PendingRefresh};

use self::inversion::BackgroundInversion;
use super::{Group, StepRequest, StepState};
use crate::{
    Result,
    error::require,
    kernels,
    nn::Network,
    ops::{self, Backend, Domain, Matrix, View},
};

/// How curvature is averaged and inverted.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// λ, which stands in for curvature that the factors miss. It must be positive.
    pub damping: f64,
    /// The fraction of the running factors that is kept at each measurement.
    pub decay: f64,
    /// Measurements between inversions of the factors.
    pub refresh_every: u64,
    /// An input factor with a longer side is split into diagonal blocks.
    pub max_block: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self { damping: 0.01, decay: 0.9, refresh_every: 4, max_block: 4096 }
    }
}

/// How far a natural-gradient step goes.
#[derive(Clone, Copy, Debug)]
pub struct TrustRegion {
    /// The KL divergence that one step may cause, by the quadratic model.
    pub kl: f64,
    /// The largest multiple of the natural gradient that is taken.
    pub max_step: f64,
    /// Steps are smoothed by m ← momentum·m + (1 − momentum)·step, which does not lengthen them.
    pub momentum: f64,
}

/// The result of one group's step, before smoothing.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    /// η, the multiple of the natural gradient.
    pub scale: f64,
    /// Its KL divergence, by the quadratic model.
    pub kl: f64,
    /// The KL budget, after the step scale.
    pub kl_budget: f64,
}

/// The K-FAC optimizer.
#[derive(Debug)]
pub struct Kfac {
    settings: Settings,
    backend: Backend,
    blocks: Vec<Block>,
    state: StepState,
    background: BackgroundInversion,
    pending: Option<PendingRefresh>,
}

impl Kfac {
    /// An optimizer for `network`. Until it observes curvature, it follows the plain gradient.
    pub fn new(network: &Network, settings: Settings) -> Result<Self> {
        require!(settings.damping > 0.0, "K-FAC's damping must be positive");
        require!((0.0..1.0).contains(&settings.decay), "K-FAC's decay must be from 0 to below 1");
        require!(
            settings.refresh_every > 0 && settings.max_block > 0,
            "K-FAC's refresh period and block size must be positive"
        );
        let backend = network.backend();
        let float_count = Block::FACTOR_COPY_COUNT
            * Curvature::estimate_float_count(network.graph(), settings.max_block);
        backend.check_memory(4.0 * float_count, "use narrower layers or smaller K-FAC blocks")?;
        let blocks = network
            .graph()
            .layers
            .iter()
            .map(|layer| Block::new(layer, backend, settings.max_block));
        let mut kfac = Self {
            settings,
            backend,
            blocks: blocks.collect::<Result<_>>()?,
            state: StepState::new(network)?,
            background: BackgroundInversion::default(),
            pending: None,
        };
        if backend.is_gpu() {
            kfac.load_solver()?;
        }
        Ok(kfac)
    }

    /// Takes one natural-gradient step within each group's trust region. If a gradient is not finite,
    /// it changes no weight and returns an error.
    pub fn step(
        &mut self,
        weights: &mut [Matrix],
        gradient: &[Matrix],
        groups: &[Group<TrustRegion>],
    ) -> Result<Vec<Step>> {
        self.queue_step(weights, gradient, &StepRequest::new(groups))?;
        self.check_fault(|index| groups[index].name.clone())?;
        self.read_steps(groups.len())
    }

    /// Takes one step without waiting for the device. After a gradient that is not finite, all steps
    /// are skipped until [`Kfac::check_fault`] is called.
    pub fn queue_step(
        &mut self,
        weights: &mut [Matrix],
        gradient: &[Matrix],
        request: &StepRequest<TrustRegion>,
    ) -> Result<()> {
        let (blocks, state) = (&mut self.blocks, &mut self.state);
        for &layer in request.groups.iter().flat_map(|group| &group.layers) {
            blocks[layer].precondition(&gradient[layer])?;
        }
        state.sum_products(request, |layer| &blocks[layer].natural_gradient, gradient)?;
        for (index, group) in request.groups.iter().enumerate() {
            let (TrustRegion { kl, max_step, momentum }, result) =
                (group.pace, request.first_result + index);
            let (coefficients, result) = (
                state.coefficients.rows_mut(index..index + 1),
                state.results.rows_mut(result..result + 1),
            );
            let arguments = (
                coefficients,
                result,
                state.fault.view(),
                (request.step_scales)(index),
                kl,
                max_step,
                momentum,
            );
            ops::launch(Domain::Rows(1), kernels::plan_natural_step, arguments)?;
        }
        for (index, group) in request.groups.iter().enumerate() {
            for &layer in &group.layers {
                let Block { natural_gradient, momentum_buffer, .. } = &mut blocks[layer];
                let (means, coefficients) =
                    (Some(momentum_buffer.view_mut()), state.coefficients.rows(index..index + 1));
                ops::apply_step(
                    weights[layer].view_mut(),
                    means,
                    None,
                    natural_gradient.view(),
                    coefficients,
                )?;
            }
        }
        Ok(())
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
    pub fn read_steps(&self, count: usize) -> Result<Vec<Step>> {
        let results = self.state.results.rows(0..count).to_vec()?.into_iter();
        let steps = results.map(|step| Step {
            scale: step.scale,
            kl: 0.5 * step.scale * step.scale * step.inner_product,
            kl_budget: step.limit,
        });
        Ok(steps.collect())
    }

    /// Each layer's block.
    pub fn blocks(&self) -> &[Block] {
        &self.blocks
    }

    /// Each layer's block, to restore its counters.
    pub fn blocks_mut(&mut self) -> &mut [Block] {
        &mut self.blocks
    }

    /// The matrices that carry over from step to step, each with its layer and its role. If a refresh
    /// is pending, they end with the factors that it inverts.
    pub fn list_state(&mut self) -> Result<Vec<(usize, String, &mut Matrix)>> {
        fn name_factors<'a>(
            layer: usize,
            role: &'a str,
            factors: &'a mut Factors,
        ) -> impl Iterator<Item = (usize, String, &'a mut Matrix)> {
            let inputs = factors.inputs.iter_mut().enumerate();
            let inputs =
                inputs.map(move |(index, matrix)| (layer, format!("input_{role}.{index}"), matrix));
            inputs.chain([(layer, format!("output_{role}"), &mut factors.outputs)])
        }
        let mut state = Vec::new();
        for (layer, block) in self.blocks.iter_mut().enumerate() {
            state.extend(name_factors(layer, "factor", &mut block.running));
            state.extend(name_factors(layer, "inverse", &mut block.inverse));
            state.push((layer, "momentum".into(), &mut block.momentum_buffer));
        }
        if let (Some(_), Some((snapshot, _))) = (&self.pending, self.background.wait()?) {
            let factors = snapshot.factors.iter_mut().enumerate();
            state.extend(
                factors.flat_map(|(layer, factors)| name_factors(layer, "pending_factor", factors)),
            );
        }
        Ok(state)
    }
}
