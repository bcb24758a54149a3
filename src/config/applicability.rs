//! The conditions under which a setting has an effect.
//!
//! A file may contain settings with no effect, so that `update` or `optimizer` can change with no
//! other edit. An override of such a setting is an error.

use super::{
    Config, Device, HiddenUnits, ModuleSpec, Optimizer, Override, Returns, Update, keys::list_keys,
    schema::resolve_field_path,
};
use crate::{
    Error, Result,
    spaces::{Action, ObservationKind, Spaces},
};

/// A condition that a field of the schema can require. One that depends on the environment's spaces
/// holds while they are unknown.
#[derive(Clone, Copy, Debug)]
pub(super) enum Requirement {
    OptimizerIs(Optimizer),
    UpdateIs(Update),
    NonCpuDevice,
    ExternalEnv,
    Images,
    NormalizableObservation,
    ObservationNormalization,
    ContinuousActions,
    Discounting,
    AverageReturns,
    AdvantageNormalization,
    EntropyBonus,
    Evaluation,
    HasCritic,
    CriticReplays,
    /// `alternative` is the key to use with a shared trunk.
    SeparateTrunks {
        alternative: &'static str,
    },
    NoModuleGraph,
    /// The policy or the critic takes its widths from `policy.net_arch`.
    PolicyWidthsUsed,
    HiddenLayers,
    HiddenUnfrozen,
    HiddenKfacStep,
    HiddenFirstOrderStep,
    GaussianUnits,
    /// A hidden module takes its distribution from `coagent.units`.
    DefaultUnitsUsed,
    /// A Gaussian module takes its σ from `coagent.sigma`.
    DefaultSigmaUsed,
}

impl Requirement {
    fn is_met(self, config: &Config, spaces: Option<&Spaces>) -> bool {
        let Config { env, a2c, critic, coagent, .. } = config;
        let is_met = |other: Self| other.is_met(config, spaces);
        let has_graph = config.update == Update::Coagent && !coagent.modules.is_empty();
        let hidden_modules = || coagent.modules.iter().filter(|spec| spec.output.is_none());
        let has_gaussian_module = |predicate: fn(&ModuleSpec) -> bool| {
            if !has_graph {
                return coagent.units == HiddenUnits::Gaussian;
            }
            hidden_modules().any(|spec| {
                spec.distribution.unwrap_or(coagent.units) == HiddenUnits::Gaussian
                    && predicate(spec)
            })
        };
        match self {
            Self::OptimizerIs(optimizer) => config.optimizer == optimizer,
            Self::UpdateIs(update) => config.update == update,
            Self::NonCpuDevice => config.device != Device::Cpu,
            Self::ExternalEnv => !env.is_builtin(),
            Self::Images => spaces.is_none_or(|spaces| spaces.images().next().is_some()),
            Self::NormalizableObservation => {
                let mut components = spaces.iter().flat_map(|spaces| &spaces.observation);
                is_met(Self::Images)
                    || components.any(|component| component.kind == ObservationKind::Real)
            }
            Self::ObservationNormalization => env.norm_obs,
            Self::ContinuousActions => spaces.is_none_or(|spaces| {
                spaces.actions().iter().any(|action| matches!(action, Action::Real(..)))
            }),
            Self::Discounting => a2c.returns != Returns::Average,
            Self::AverageReturns => a2c.returns == Returns::Average,
            Self::AdvantageNormalization => a2c.normalize_advantage,
            Self::EntropyBonus => a2c.ent_coef != 0.0,
            Self::Evaluation => config.eval.episodes > 0,
            Self::HasCritic => a2c.returns != Returns::Episodic,
            Self::CriticReplays => critic.replays > 0,
            Self::SeparateTrunks { .. } => !config.shares_trunk(),
            Self::NoModuleGraph => !has_graph,
            Self::PolicyWidthsUsed => {
                !has_graph
                    || (is_met(Self::HasCritic) && critic.net_arch.explicit_value().is_none())
            }
            Self::HiddenLayers => {
                !config.policy_widths().is_empty()
                    || is_met(Self::Images)
                    || !coagent.modules.is_empty()
            }
            Self::HiddenUnfrozen => !coagent.freeze_hidden,
            Self::HiddenKfacStep => config.optimizer == Optimizer::Kfac,
            Self::HiddenFirstOrderStep => config.optimizer != Optimizer::Kfac,
            Self::GaussianUnits => has_gaussian_module(|_| true),
            Self::DefaultUnitsUsed => {
                !has_graph || hidden_modules().any(|spec| spec.distribution.is_none())
            }
            Self::DefaultSigmaUsed => has_gaussian_module(|spec| spec.sigma.is_none()),
        }
    }

    /// Completes the sentence "`key` has no effect ..." for an unmet requirement.
    fn describe_failure(self, config: &Config, key: &str) -> String {
        let Config { update, optimizer, .. } = config;
        // The setting of the same name in the selected table, if there is one.
        let find_counterpart = |table: String| {
            let counterpart = format!("{table}.{}", key.split_once('.')?.1);
            list_keys().find(|key| *key == counterpart)
        };
        let description = match self {
            Self::OptimizerIs(_) => {
                let step_size = if *optimizer == Optimizer::Kfac { "kl" } else { "learning_rate" };
                let alternative = find_counterpart(optimizer.to_string())
                    .unwrap_or_else(|| format!("{optimizer}.{step_size}"));
                &format!("under optimizer = \"{optimizer}\": use `{alternative}`")
            }
            Self::UpdateIs(required) => {
                let alternative = find_counterpart(update.to_string())
                    .unwrap_or_else(|| format!("--update {required}"));
                &format!("under update = \"{update}\": use `{alternative}`")
            }
            Self::NonCpuDevice => "with device = \"cpu\"",
            Self::ExternalEnv => "with a built-in environment",
            Self::Images => "without images",
            Self::NormalizableObservation => {
                "without continuous values or images in the observation"
            }
            Self::ObservationNormalization => "unless `env.norm_obs` is true",
            Self::ContinuousActions => "without continuous actions: use `a2c.ent_coef`",
            Self::Discounting => "with average returns",
            Self::AverageReturns => "unless `a2c.returns` is \"average\"",
            Self::AdvantageNormalization => "unless `a2c.normalize_advantage` is true",
            Self::EntropyBonus => "while `a2c.ent_coef` is 0",
            Self::Evaluation => "while `eval.episodes` is 0",
            Self::HasCritic => "with episodic returns, which need no critic",
            Self::CriticReplays => "while `critic.replays` is 0",
            Self::SeparateTrunks { alternative } => {
                &format!("with a shared trunk: use `{alternative}`")
            }
            Self::NoModuleGraph | Self::PolicyWidthsUsed => {
                "with a graph of modules: use `coagent.modules`"
            }
            Self::HiddenLayers => "without hidden layers",
            Self::HiddenUnfrozen => "while hidden layers are frozen",
            Self::HiddenKfacStep => "without K-FAC: use `coagent.hidden_rate_scale`",
            Self::HiddenFirstOrderStep => "under K-FAC: use `coagent.hidden_kl`",
            Self::GaussianUnits => "without Gaussian units",
            Self::DefaultUnitsUsed => "while every module sets its own `distribution`",
            Self::DefaultSigmaUsed => "without Gaussian units that use the default `sigma`",
        };
        description.into()
    }
}

impl Config {
    /// Rejects an override that has no effect. Some are detected only if `spaces` is given.
    pub fn reject_unused_overrides(
        &self,
        overrides: &[Override],
        spaces: Option<&Spaces>,
    ) -> Result<()> {
        overrides.iter().try_for_each(|Override { key, .. }| {
            self.find_unmet_requirement(key, spaces).map_or(Ok(()), |requirement| {
                let reason = requirement.describe_failure(self, key);
                Err(Error::Config(format!("`{key}` has no effect {reason}")))
            })
        })
    }

    /// Every key that has an effect on the run. Without `spaces`, every key that may have one.
    pub fn active_keys(&self, spaces: Option<&Spaces>) -> Vec<String> {
        list_keys().filter(|key| self.find_unmet_requirement(key, spaces).is_none()).collect()
    }

    fn find_unmet_requirement(&self, key: &str, spaces: Option<&Spaces>) -> Option<Requirement> {
        let path = resolve_field_path(Self::FIELDS, key);
        path.iter()
            .flat_map(|field| field.requires)
            .copied()
            .find(|requirement| !requirement.is_met(self, spaces))
    }
}
