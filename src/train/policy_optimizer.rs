//! The configured optimizer, with a step size for each module of a policy.

use serde::{Deserialize, Serialize};

use super::step_config::{
    compute_first_order_config, compute_trust_region, select_first_order_algorithm,
};
use crate::{
    Result,
    archive::StateTensor,
    config::Config,
    distributed::ProcessGroup,
    env::builtin,
    kernels::{self, VarianceSpikeTracker},
    nn::{Graph, Network},
    ops::{self, Backend, ColumnMoments, Domain, Matrix, View},
    optim::{
        FirstOrder, FirstOrderStepConfig, Group, StepRequest,
        kfac::{self, Curvature, FactorStats, InversionSharing, Kfac, PendingRefresh, TrustRegion},
    },
    policy::{Module, Policy, Role},
};

/// What `kfac.inversion_delay = "auto"` stands for. A rollout on the host lasts long enough to hide an
/// inversion, and one on the device does not.
fn select_inversion_delay(config: &Config, backend: Backend) -> u64 {
    match backend {
        Backend::Cpu => 0,
        _ if builtin::find_resident(&config.env).is_some() => 4,
        _ => 1,
    }
}

/// An optimizer, and a group for each module.
#[derive(Debug)]
enum Method {
    Natural(Box<Kfac>, Vec<Group<TrustRegion>>),
    FirstOrder(Box<FirstOrder>, Vec<Group<FirstOrderStepConfig>>),
}

/// The state of a [`PolicyOptimizer`], apart from its matrices.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct OptimizerCounters {
    updates: u64,
    #[serde(rename = "health")]
    factor_stats: Vec<FactorStats>,
    /// The critic's steps on replayed batches.
    #[serde(default)]
    replays: u64,
    #[serde(default, rename = "surges")]
    variance_spikes: StoredSpikeTracker,
    #[serde(default, rename = "fade")]
    log_std_offset: f64,
    #[serde(default)]
    pending_refresh: Option<PendingRefresh>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
struct StoredSpikeTracker {
    last: Option<f64>,
    mean: f64,
}

/// Distributes the inversions of factors over the ranks, round-robin in the order of their cost.
struct RankSharing {
    ranks: ProcessGroup,
    cost_order_by_layer: Vec<usize>,
}

impl InversionSharing for RankSharing {
    fn is_local(&self, layer: usize) -> bool {
        self.cost_order_by_layer[layer] % self.ranks.world_size() == self.ranks.rank()
    }

    fn sum(&self, matrices: Vec<&mut Matrix>) -> Result<()> {
        self.ranks.all_reduce_sum(matrices)
    }
}

/// Steps each module of a policy on its own, as the settings say.
pub struct PolicyOptimizer {
    config: Config,
    /// The policy's modules, and last the layers that a replay trains.
    modules: Vec<Module>,
    method: Method,
    update_count: u64,
    replay_count: u64,
    /// Whether it has stepped since it was created or restored.
    has_stepped: bool,
    inversion_delay: u64,
    sharing: RankSharing,
    /// One element each: the spike tracker, and the factor that it gives the policy's step.
    variance_spikes: Matrix<VarianceSpikeTracker>,
    policy_step_scale: Matrix<f64>,
    /// The layers that are log standard deviations, and what `a2c.final_noise` has added to them.
    log_std_layers: Vec<usize>,
    log_std_offset: f64,
    /// The layers with their initial noise.
    initial_graph: Graph,
}

fn create_groups<StepConfig>(
    modules: &[Module],
    compute_config: impl Fn(Role) -> StepConfig,
) -> Vec<Group<StepConfig>> {
    let create_group = |module: &Module| Group {
        name: module.name.clone(),
        layers: module.layers.clone(),
        pace: compute_config(module.role),
    };
    modules.iter().map(create_group).collect()
}

impl PolicyOptimizer {
    /// The optimizer that `config` selects, for this policy. The ranks divide its inversions.
    pub fn new(config: &Config, policy: &Policy, ranks: ProcessGroup) -> Result<Self> {
        let (network, backend) = (&policy.network, policy.network.backend());
        let mut modules = policy.spec.modules(network.graph());
        modules.push(Module {
            name: "critic".into(),
            layers: policy.list_critic_only_layers(),
            role: Role::Critic,
        });
        let method = if let Some(algorithm) = select_first_order_algorithm(config) {
            let groups =
                create_groups(&modules, |role| compute_first_order_config(config, role, 0.0));
            Method::FirstOrder(FirstOrder::new(network, algorithm)?.into(), groups)
        } else {
            let crate::config::Kfac { damping, decay, refresh_every, max_block, .. } = config.kfac;
            let kfac =
                Kfac::new(network, kfac::Settings { damping, decay, refresh_every, max_block })?;
            Method::Natural(
                kfac.into(),
                create_groups(&modules, |role| compute_trust_region(config, role, 0.0)),
            )
        };
        let layers = &network.graph().layers;
        let compute_cost = |index: usize| (layers[index].fan_in().max(layers[index].width), index);
        let count_costlier = |own| {
            (0..layers.len()).filter(|&other| compute_cost(other) > compute_cost(own)).count()
        };
        let default_delay = select_inversion_delay(config, backend);
        Ok(Self {
            config: config.clone(),
            modules,
            method,
            update_count: 0,
            replay_count: 0,
            has_stepped: false,
            inversion_delay: config.kfac.inversion_delay.explicit_value().unwrap_or(default_delay),
            sharing: RankSharing {
                ranks,
                cost_order_by_layer: (0..layers.len()).map(count_costlier).collect(),
            },
            variance_spikes: Matrix::zeros(backend, 1, 1)?,
            policy_step_scale: Matrix::from_values(backend, 1, 1, &[1.0])?,
            log_std_layers: policy.spec.heads.iter().filter_map(|head| head.log_std).collect(),
            log_std_offset: 0.0,
            initial_graph: network.graph().clone(),
        })
    }

    /// The policy's steps so far.
    pub fn update_count(&self) -> u64 {
        self.update_count
    }

    /// Whether the next step should come with its batch's curvature.
    pub fn is_curvature_due(&self) -> bool {
        matches!(self.method, Method::Natural(..))
            && self.update_count.is_multiple_of(self.config.kfac.measure_every)
    }

    /// Sets the scale of the policy's next step, from the moments of its batch's advantages.
    pub(super) fn update_step_scale(&mut self, advantages: View<ColumnMoments>) -> Result<()> {
        let arguments = (
            self.policy_step_scale.view_mut(),
            self.variance_spikes.view_mut(),
            advantages,
            self.config.advantage_decay(),
        );
        ops::launch(Domain::Rows(1), kernels::update_step_scale, arguments)
    }

    /// Steps every module against `gradient`, when `progress` of the run is done.
    ///
    /// After a gradient that is not finite, steps are skipped until [`Self::check_fault`] reports it.
    pub fn step(
        &mut self,
        network: &mut Network,
        gradient: &[Matrix],
        curvature: Option<&Curvature>,
        progress: f64,
    ) -> Result<()> {
        let (config, modules) = (&self.config, &self.modules);
        match &mut self.method {
            Method::Natural(kfac, groups) => {
                groups.iter_mut().zip(modules).for_each(|(group, module)| {
                    group.pace = compute_trust_region(config, module.role, progress)
                });
                kfac.update_factors(curvature, self.inversion_delay, &self.sharing)?;
            }
            Method::FirstOrder(_, groups) => {
                groups.iter_mut().zip(modules).for_each(|(group, module)| {
                    group.pace = compute_first_order_config(config, module.role, progress)
                });
            }
        }
        self.step_modules(network, gradient, 0..self.modules.len() - 1)?;
        (self.update_count, self.has_stepped) = (self.update_count.saturating_add(1), true);
        self.anneal_noise(network, progress)
    }

    /// Steps the layers that only the critic uses, with the schedule and curvature of the last step.
    pub(super) fn step_critic(&mut self, network: &mut Network, gradient: &[Matrix]) -> Result<()> {
        self.replay_count = self.replay_count.saturating_add(1);
        self.step_modules(network, gradient, self.modules.len() - 1..self.modules.len())
    }

    fn step_modules(
        &mut self,
        network: &mut Network,
        gradient: &[Matrix],
        indices: std::ops::Range<usize>,
    ) -> Result<()> {
        let (modules, first_result, step_scale) =
            (&self.modules[indices.clone()], indices.start, self.policy_step_scale.view());
        let step_scales =
            &|index: usize| (modules[index].role != Role::Critic).then_some(step_scale);
        match &mut self.method {
            Method::Natural(kfac, groups) => kfac.queue_step(
                network.weights_mut(),
                gradient,
                &StepRequest { groups: &groups[indices], first_result, step_scales },
            ),
            Method::FirstOrder(optimizer, groups) => optimizer.queue_step(
                network.weights_mut(),
                gradient,
                &StepRequest { groups: &groups[indices], first_result, step_scales },
            ),
        }
    }

    /// Moves the hidden units' noise along its schedule, and the actions' on top of what it has learned.
    ///
    /// The schedules go into the network, so that a saved policy acts as it did in training.
    fn anneal_noise(&mut self, network: &mut Network, progress: f64) -> Result<()> {
        let [hidden_offset, action_offset] =
            [self.config.coagent.hidden_final_noise, self.config.a2c.final_noise]
                .map(|last| last.ln() * progress.powi(3));
        network.set_noise_scale(&self.initial_graph, hidden_offset.exp() as f32);
        let change =
            (action_offset - std::mem::replace(&mut self.log_std_offset, action_offset)) as f32;
        self.log_std_layers.iter().try_for_each(|&layer| {
            ops::add_constant(network.weights_mut()[layer].view_mut(), change)
        })
    }

    /// Returns [`Error::Diverged`](crate::Error::Diverged) if a gradient was not finite. It waits for
    /// the device.
    pub fn check_fault(&mut self) -> Result<()> {
        let get_name = |index: usize| self.modules[index].name.clone();
        match &mut self.method {
            Method::Natural(kfac, _) => kfac.check_fault(get_name),
            Method::FirstOrder(optimizer, _) => optimizer.check_fault(get_name),
        }
    }

    pub(super) fn fault_flag(&self) -> View<'_, u32> {
        match &self.method {
            Method::Natural(kfac, _) => kfac.fault_flag(),
            Method::FirstOrder(optimizer, _) => optimizer.fault_flag(),
        }
    }

    pub(super) fn read_counters(&self) -> Result<OptimizerCounters> {
        let (factor_stats, pending_refresh) = match &self.method {
            Method::Natural(kfac, _) => (
                kfac.blocks().iter().map(|block| block.stats).collect(),
                kfac.pending_refresh().cloned(),
            ),
            Method::FirstOrder(..) => (Vec::new(), None),
        };
        let spikes = self.variance_spikes.view().read_first()?;
        Ok(OptimizerCounters {
            updates: self.update_count,
            factor_stats,
            replays: self.replay_count,
            variance_spikes: StoredSpikeTracker {
                last: (spikes.has_previous != 0).then_some(spikes.previous_variance),
                mean: spikes.mean_spike,
            },
            log_std_offset: self.log_std_offset,
            pending_refresh,
        })
    }

    /// Restores `counters`, and then each matrix through `restore_tensor`.
    pub(super) fn restore(
        &mut self,
        counters: OptimizerCounters,
        restore_tensor: impl FnMut(StateTensor) -> Result<()>,
    ) -> Result<()> {
        let OptimizerCounters {
            updates,
            factor_stats,
            replays,
            variance_spikes,
            log_std_offset,
            pending_refresh,
        } = counters;
        (self.update_count, self.replay_count, self.log_std_offset) =
            (updates, replays, log_std_offset);
        self.variance_spikes.view_mut().upload(&[VarianceSpikeTracker {
            has_previous: variance_spikes.last.is_some().into(),
            previous_variance: variance_spikes.last.unwrap_or(0.0),
            mean_spike: variance_spikes.mean,
        }])?;
        match &mut self.method {
            Method::Natural(kfac, _) => {
                kfac.blocks_mut()
                    .iter_mut()
                    .zip(factor_stats)
                    .for_each(|(block, stats)| block.stats = stats);
                pending_refresh.map_or(Ok(()), |pending| kfac.set_pending_refresh(pending))?;
            }
            Method::FirstOrder(optimizer, groups) => {
                optimizer.step_counts.fill(updates);
                for &layer in groups.last().iter().flat_map(|replayed| &replayed.layers) {
                    optimizer.step_counts[layer] = updates.saturating_add(replays);
                }
            }
        }
        self.list_state()?.into_iter().try_for_each(restore_tensor)?;
        match &mut self.method {
            Method::Natural(kfac, _) => kfac.start_pending_refresh(&self.sharing),
            Method::FirstOrder(..) => Ok(()),
        }
    }

    /// The matrices that carry over from step to step, named `optimizer.{layer}.{role}`.
    pub(super) fn list_state(&mut self) -> Result<Vec<StateTensor<'_>>> {
        let matrices = match &mut self.method {
            Method::Natural(kfac, _) => kfac.list_state()?,
            Method::FirstOrder(optimizer, _) => optimizer.list_state(),
        };
        let layers = &self.initial_graph.layers;
        let tensors = matrices.into_iter().map(|(layer, role, matrix)| {
            StateTensor::new(format!("optimizer.{}.{role}", layers[layer].name), matrix.view_mut())
        });
        Ok(tensors.collect())
    }

    /// Reports the last step, by TensorBoard tag.
    pub(super) fn report(&self, mut report: impl FnMut(String, f64)) -> Result<()> {
        let modules = &self.modules[..self.modules.len() - 1];
        let step_count = if self.has_stepped { modules.len() } else { 0 };
        match &self.method {
            Method::Natural(kfac, _) => {
                for (Module { name, layers, .. }, step) in
                    modules.iter().zip(kfac.read_steps(step_count)?)
                {
                    report(format!("kfac/{name}/kl"), step.kl);
                    report(format!("kfac/{name}/kl_budget"), step.kl_budget);
                    report(format!("kfac/{name}/step_scale"), step.scale);
                    for &layer in layers {
                        let (name, stats) =
                            (&self.initial_graph.layers[layer].name, kfac.blocks()[layer].stats);
                        report(format!("kfac/{name}/input_eigenvalue"), stats.input_scale);
                        report(format!("kfac/{name}/output_eigenvalue"), stats.output_scale);
                    }
                }
                report(
                    "kfac/failed_inversions".into(),
                    kfac.blocks().iter().map(|block| block.stats.failures as f64).sum(),
                );
            }
            Method::FirstOrder(optimizer, _) => {
                let first_action_module = modules.iter().find(|module| module.role == Role::Action);
                for (module, step) in modules.iter().zip(optimizer.read_steps(step_count)?) {
                    report(format!("train/grad_norm/{}", module.name), step.gradient_norm);
                    if first_action_module == Some(module) {
                        report("train/learning_rate".into(), step.learning_rate);
                    }
                }
            }
        }
        Ok(())
    }
}
