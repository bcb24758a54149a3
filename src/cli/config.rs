//! `kronrl config`, and the settings arguments that it shares with `train`.

use super::output::print_result;
use crate::{
    Config, Result,
    config::{Optimizer, Override, Update},
    env::{self, Copies, EnvMode},
};

#[derive(clap::Args)]
#[group(id = "settings")]
pub struct Args {
    /// An environment's id, or a TOML file of settings
    #[arg(value_name = "ENV|CONFIG.toml")]
    source: String,
    /// The credit assignment rule [default: backprop]
    #[arg(long, ignore_case = true)]
    update: Option<Update>,
    /// The optimizer [default: kfac]
    #[arg(long, ignore_case = true)]
    optimizer: Option<Optimizer>,
    /// Environment steps to train for, such as 2e6
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    steps: Option<String>,
    /// The seed of every random stream [default: 0]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    seed: Option<String>,
    /// auto, cpu, cuda or cuda:N [default: auto]
    #[arg(long)]
    device: Option<String>,
    /// The maximum number of threads [default: all cores]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    threads: Option<String>,
    /// Start from the weights of this policy file or run
    #[arg(long, value_name = "POLICY")]
    init: Option<String>,
    /// Override a setting, such as a2c.gamma=0.98. `kronrl config ENV` lists them all
    #[arg(long, value_name = "KEY=VALUE", value_parser = Override::parse)]
    set: Vec<Override>,
}

impl Args {
    /// Returns the settings, and the overrides that were applied to them.
    pub fn load(&self) -> Result<(Config, Vec<Override>)> {
        let flags = [
            ("update", self.update.map(|update| update.to_string())),
            ("optimizer", self.optimizer.map(|optimizer| optimizer.to_string())),
            ("total_timesteps", self.steps.clone()),
            ("seed", self.seed.clone()),
            ("device", self.device.clone()),
            ("threads", self.threads.clone()),
        ];
        let mut overrides: Vec<_> = flags
            .into_iter()
            .filter_map(|(key, value)| Some(Override::new(key, &value?)))
            .collect();
        overrides.extend(
            self.init.clone().map(|path| Override { key: "init".into(), value: path.into() }),
        );
        overrides.extend_from_slice(&self.set);
        Ok((Config::load(&self.source, &overrides)?, overrides))
    }
}

pub fn run(args: &Args) -> Result<()> {
    let (config, _) = args.load()?;
    // Any string may be a Gymnasium id, so a typo would otherwise print the general defaults.
    if config.env.python_task().1 == args.source {
        env::create_env_factory(&config.env, EnvMode::Step)(Copies {
            seed: 0,
            first: 0,
            count: 1,
        })?;
    }
    print_result(config.to_toml()?.trim_end())
}
