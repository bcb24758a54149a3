//! `kronrl eval`

use std::path::PathBuf;

use super::output::{ensure_not_run_file, print_json, print_result, quote_path};
use crate::{
    Config, Error, Policy, Result,
    config::{Env, UntrustedCode},
    env::{self, EnvMode, EpisodeSummary},
    ops::Backend,
    report::{GifRecorder, statistics},
    rollout::Evaluation,
    run::directory,
};

#[derive(clap::Args)]
pub struct Args {
    /// A policy file, or a run directory for its last policy
    #[arg(value_name = "RUN|POLICY")]
    policy: PathBuf,
    /// The number of episodes
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    episodes: u32,
    /// Another environment with the same spaces, by id or by a file of settings
    #[arg(long, value_name = "ENV")]
    env: Option<String>,
    /// Select the most probable action, with no noise in hidden layers
    #[arg(long)]
    deterministic: bool,
    /// The seed of the episodes
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Also record one episode as a GIF
    #[arg(long, value_name = "FILE")]
    gif: Option<PathBuf>,
    /// Print the result as one line of JSON
    #[arg(long)]
    json: bool,
}

impl Args {
    /// The settings of the evaluation environment. Code runs only if the user named it, on the
    /// command line or in a settings file.
    fn resolve_env(&self, stored_env: &Env) -> Result<Env> {
        let run_config_path = self.policy.join(directory::CONFIG_FILE);
        let (stored_env, is_trusted) = if run_config_path.is_file() {
            (&Config::read(&run_config_path)?.env, true)
        } else {
            (stored_env, false)
        };
        let env = match &self.env {
            Some(source) if Config::is_file_name(source) => {
                return Ok(Config::load(source, &[])?.env);
            }
            Some(id) => Env { id: id.clone(), ..stored_env.clone() },
            None => stored_env.clone(),
        };
        match env.find_untrusted_code(self.env.is_some()).filter(|_| !is_trusted) {
            None => Ok(env),
            Some(UntrustedCode::Arguments) => Err(Error::Config(format!(
                "the policy's environment has wrappers or arguments that may run code, which a policy file is not trusted to do\n  if you trust the run's settings, add: --env {}",
                quote_path(&self.policy.with_file_name(directory::CONFIG_FILE))
            ))),
            Some(UntrustedCode::Id) => Err(Error::Config(format!(
                "the policy's environment is Python code, which a policy file is not trusted to run\n  if you trust it, add: --env {}",
                quote_path(env.id.as_ref())
            ))),
        }
    }
}

pub fn run(args: &Args) -> Result<()> {
    let policy = Policy::load(&args.policy, Backend::Cpu)?;
    let evaluation = Evaluation {
        episodes: args.episodes as usize,
        deterministic: args.deterministic,
        seed: args.seed,
    };
    let settings = Env { n_envs: evaluation.env_count(), ..args.resolve_env(&policy.config.env)? };
    if let Some(path) = &args.gif {
        ensure_not_run_file(path)?;
        let mut recorder = GifRecorder::default();
        Evaluation { episodes: 1, ..evaluation }.run_with_callback(
            &policy,
            &env::create_env_factory(&settings, EnvMode::Render),
            |env| recorder.capture_frame(env),
        )?;
        recorder.save(path)?;
    }
    let episodes = evaluation.run(&policy, &env::create_env_factory(&settings, EnvMode::Step))?;

    let returns: Vec<f64> = episodes.iter().map(|episode| episode.total_reward).collect();
    let mean = statistics::estimate_mean(&returns);
    let EpisodeSummary { mean_length, success_rate, .. } = EpisodeSummary::new(&episodes);
    if args.json {
        return print_json(&serde_json::json!({
            "env": settings.id,
            "episodes": returns.len(),
            "mean_return": mean.value,
            "interval": mean.interval,
            "mean_length": mean_length,
            "success_rate": success_rate,
            "returns": returns,
        }));
    }
    let interval = mean
        .interval
        .map(|(low, high)| format!(" (95% confidence interval {low:.2} to {high:.2})"))
        .unwrap_or_default();
    let success = success_rate.map(|rate| format!(", success rate {rate:.3}")).unwrap_or_default();
    print_result(format!(
        "{}: mean return {:.2}{interval} over {} episodes, mean length {mean_length:.1}{success}",
        settings.id,
        mean.value,
        returns.len()
    ))
}
