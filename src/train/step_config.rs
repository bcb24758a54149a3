//! From the settings and the run's progress to the size of each module's step.

use crate::{
    config::{Config, Optimizer},
    optim::{FirstOrderAlgorithm, FirstOrderStepConfig, kfac::TrustRegion},
    policy::Role,
};

/// The configured algorithm, unless the optimizer is K-FAC.
pub(super) fn select_first_order_algorithm(config: &Config) -> Option<FirstOrderAlgorithm> {
    let Config { rmsprop, adam, sgd, .. } = config;
    match config.optimizer {
        Optimizer::Kfac => None,
        Optimizer::Rmsprop => {
            Some(FirstOrderAlgorithm::RmsProp { alpha: rmsprop.alpha, eps: rmsprop.eps })
        }
        Optimizer::Adam => {
            Some(FirstOrderAlgorithm::Adam { beta1: adam.beta1, beta2: adam.beta2, eps: adam.eps })
        }
        Optimizer::Sgd => Some(FirstOrderAlgorithm::Sgd { momentum: sgd.momentum }),
    }
}

/// The step of a module under the configured first-order optimizer.
pub(super) fn compute_first_order_config(
    config: &Config,
    role: Role,
    progress: f64,
) -> FirstOrderStepConfig {
    let Config { rmsprop, adam, sgd, .. } = config;
    let (learning_rate, max_grad_norm, schedule) = match config.optimizer {
        Optimizer::Adam => (adam.learning_rate, adam.max_grad_norm, adam.schedule),
        Optimizer::Sgd => (sgd.learning_rate, sgd.max_grad_norm, sgd.schedule),
        Optimizer::Rmsprop | Optimizer::Kfac => {
            (rmsprop.learning_rate, rmsprop.max_grad_norm, rmsprop.schedule)
        }
    };
    let scale =
        if matches!(role, Role::Hidden(_)) { config.coagent.hidden_rate_scale } else { 1.0 };
    FirstOrderStepConfig {
        learning_rate: learning_rate * scale * schedule.factor(progress),
        max_grad_norm,
    }
}

/// The step of a module under K-FAC.
pub(super) fn compute_trust_region(config: &Config, role: Role, progress: f64) -> TrustRegion {
    let Config { kfac, coagent, .. } = config;
    let (factor, max_step) = (kfac.schedule.factor(progress), kfac.max_step);
    match role {
        Role::Action => TrustRegion { kl: factor * kfac.kl, max_step, momentum: kfac.momentum },
        // Each unit explores independently, so a module's budget grows with its width.
        Role::Hidden(unit_count) => TrustRegion {
            kl: factor * coagent.hidden_kl * unit_count as f64,
            max_step,
            momentum: coagent.hidden_momentum,
        },
        Role::Critic => {
            TrustRegion { kl: kfac.critic_kl, max_step: kfac.critic_max_step, momentum: 0.0 }
        }
    }
}
