//! `kronrl train`

use std::path::{Path, PathBuf};

use super::{config, jobs, shutdown::ShutdownSignal};
use crate::{
    Config, Result, Run, Trainer,
    distributed::ProcessGroup,
    error::require,
    run::{
        Resume,
        directory::{self, RunDirectory},
    },
};

const MAX_SEEDS: u64 = 10_000;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    settings: config::Args,
    /// Train these seeds in parallel, each in its own directory: 1..10 (ten seeds) or 1,4,9
    #[arg(long, value_name = "A..B", conflicts_with = "seed", value_parser = parse_seeds)]
    seeds: Option<Seeds>,
    /// The run directory, which must be new or empty [default: a new one under runs/]
    #[arg(long = "out", value_name = "DIR")]
    output_directory: Option<PathBuf>,
    /// Print the result as one line of JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone)]
struct Seeds(Vec<u64>);

fn parse_seeds(text: &str) -> Result<Seeds, String> {
    let parse_seed = |text: &str| {
        text.trim()
            .parse::<i64>()
            .ok()
            .and_then(|seed| u64::try_from(seed).ok())
            .ok_or(format!("`{text}` is not a seed"))
    };
    let mut seeds = std::collections::BTreeSet::new();
    for item in text.split(',') {
        let (first, last) =
            item.split_once("..=").or(item.split_once("..")).unwrap_or((item, item));
        let (first, last) = (parse_seed(first)?, parse_seed(last)?);
        if first > last || last - first + seeds.len() as u64 >= MAX_SEEDS {
            return Err(format!(
                "expected from 1 to {MAX_SEEDS} seeds, with ranges in ascending order"
            ));
        }
        seeds.extend(first..=last);
    }
    Ok(Seeds(seeds.into_iter().collect()))
}

pub fn run(args: &Args, ranks: ProcessGroup) -> Result<u8> {
    let (config, overrides) = args.settings.load()?;
    require!(
        ranks.world_size() == 1 || args.seeds.is_none(),
        "--seeds cannot span ranks: start a job for each seed"
    );
    if let Some(output_directory) = args.output_directory.as_ref().filter(|_| ranks.rank() == 0) {
        directory::ensure_empty_directory(output_directory)?;
    }
    // The run directory is created only after the trainer has been constructed successfully.
    let mut trainer = Trainer::new_distributed(config, None, ranks)?;
    let config = trainer.config().clone();
    config.reject_unused_overrides(&overrides, Some(trainer.policy().spaces()))?;

    let shutdown = ShutdownSignal::install_handlers()?;
    if trainer.ranks().rank() > 0 {
        return trainer.run_worker_loop().map(|()| 0);
    }
    let output_directory = args
        .output_directory
        .clone()
        .map_or_else(|| directory::create_unique_directory(Path::new("runs"), &config), Ok)?;
    let Some(Seeds(seeds)) = &args.seeds else {
        return jobs::train_single_run(
            Run::create(trainer, &output_directory)?,
            &output_directory,
            &shutdown,
            args.json,
        );
    };
    drop(trainer);
    // All directories are created first, so that `resume` also finds runs that never started.
    let runs = seeds.iter().map(|&seed| {
        let path = output_directory.join(format!("seed-{seed}"));
        RunDirectory::create(&path, &Config { seed, ..config.clone() }).map(|_| path)
    });
    let options = Resume { threads: config.threads.explicit_value(), ..Resume::default() };
    jobs::train_multiple_runs(
        &runs.collect::<Result<Vec<_>>>()?,
        &options,
        &output_directory,
        &shutdown,
        args.json,
    )
}
