//! Values that are derived from several settings.

use super::{Config, Returns, Update};
use crate::kernels::Activation;

impl Config {
    /// Environment steps in one update.
    pub fn batch_size(&self) -> usize {
        self.env.n_envs * self.a2c.n_steps
    }

    /// The widths of the policy's hidden layers, under the selected update rule.
    pub fn policy_widths(&self) -> Vec<usize> {
        let widths =
            self.coagent.net_arch.explicit_value().filter(|_| self.update == Update::Coagent);
        widths.unwrap_or_else(|| self.policy.net_arch.clone())
    }

    /// The activation of the policy's hidden layers, under the selected update rule.
    pub fn policy_activation(&self) -> Activation {
        let activation =
            self.coagent.activation.explicit_value().filter(|_| self.update == Update::Coagent);
        activation.unwrap_or(self.policy.activation)
    }

    /// The number of critic replay steps after each update.
    pub fn replay_count(&self) -> usize {
        if self.a2c.returns == Returns::Episodic { 0 } else { self.critic.replays }
    }

    /// `a2c.advantage_decay`, with "auto" resolved.
    ///
    /// Replays reduce the critic's error a thousandfold within a few dozen batches. Relative to an
    /// earlier variance spike, every later batch would get a small step, and the policy would
    /// stall.
    pub fn advantage_decay(&self) -> f64 {
        let default_decay = if self.replay_count() > 0 { 0.0 } else { 0.99 };
        self.a2c.advantage_decay.explicit_value().unwrap_or(default_decay)
    }

    /// The capacity of the critic's replay buffer, in batches.
    pub fn replay_capacity_batches(&self) -> usize {
        self.critic.memory.div_ceil(self.batch_size())
    }

    /// Whether the critic reads the policy's hidden layers.
    pub fn shares_trunk(&self) -> bool {
        self.update == Update::Backprop
            && self.backprop.shared_trunk
            && self.a2c.returns != Returns::Episodic
    }
}
