//! `kronrl check-env`

use super::output::{format_count, format_table, print_result};
use crate::{
    Config, Result,
    config::Override,
    env::{self, EnvMode, EpisodeSummary},
};

#[derive(clap::Args)]
pub struct Args {
    /// An environment's id, or a TOML file of settings
    #[arg(value_name = "ENV|CONFIG.toml")]
    source: String,
    /// Override a setting, such as env.kwargs.gravity=-5
    #[arg(long, value_name = "KEY=VALUE", value_parser = Override::parse)]
    set: Vec<Override>,
}

/// Returns exit code 1 if the environment violates the contract.
pub fn run(args: &Args) -> Result<u8> {
    let settings = Config::load(&args.source, &args.set)?.env;
    let report = env::check_env(
        &env::create_env_factory(&settings, EnvMode::Step),
        &env::create_env_factory(&settings, EnvMode::Check),
    )?;

    let (observation, action) = report.spaces.describe();
    let episodes = if report.episodes.is_empty() {
        "none finished".into()
    } else {
        let EpisodeSummary { mean_return, mean_length, .. } = EpisodeSummary::new(&report.episodes);
        let count = report.episodes.len();
        format!("{count}, with mean return {mean_return:.2} and mean length {mean_length:.1}")
    };
    let mut rows = vec![
        ("environment", settings.id),
        ("observation", observation),
        ("action", action),
        (
            "speed",
            format!(
                "{} steps/s over {} random steps",
                format_count(report.steps_per_second),
                report.step_count
            ),
        ),
        ("episodes", episodes),
    ];
    rows.extend(report.violations.iter().map(|violation| ("violation", format!("it {violation}"))));
    rows.extend(report.violations.is_empty().then(|| ("contract", "no violation found".into())));
    print_result(format_table(
        &rows.into_iter().map(|(name, value)| vec![name.into(), value]).collect::<Vec<_>>(),
    ))?;
    Ok(u8::from(!report.violations.is_empty()))
}
