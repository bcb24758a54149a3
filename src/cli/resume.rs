//! `kronrl resume`

use std::path::PathBuf;

use super::{jobs, shutdown::ShutdownSignal};
use crate::{
    Config, Result, Run,
    config::{Device, Override},
    distributed::ProcessGroup,
    error::require,
    run::{Resume, directory},
};

#[derive(clap::Args)]
pub struct Args {
    /// A run directory, or a directory of runs such as `train --seeds` creates
    #[arg(value_name = "RUN")]
    run: PathBuf,
    /// The new total of environment steps. Schedules are rescaled to it
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    steps: Option<String>,
    /// auto, cpu, cuda or cuda:N [default: the run's]
    #[arg(long)]
    device: Option<Device>,
    /// The maximum number of threads [default: the run's]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// Print the result as one line of JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args, ranks: ProcessGroup) -> Result<u8> {
    let steps = args.steps.as_ref().map(|steps| {
        let mut config = Config::default();
        config.set_all(&[Override::new("total_timesteps", steps)]).map(|()| config.total_timesteps)
    });
    let options = Resume {
        steps: steps.transpose()?,
        device: args.device,
        threads: args.threads.map(usize::from),
        make_env: None,
        ranks,
    };
    let runs = directory::find_runs(&args.run)?;
    let shutdown = ShutdownSignal::install_handlers()?;
    let is_single_run = runs == [args.run.as_path()];
    require!(
        is_single_run || options.ranks.world_size() == 1,
        "several runs cannot span ranks: start a job for each"
    );
    if options.ranks.rank() > 0 {
        options.run_worker_loop(&args.run).map(|()| 0)
    } else if is_single_run {
        jobs::train_single_run(Run::resume(&args.run, options)?, &args.run, &shutdown, args.json)
    } else {
        jobs::train_multiple_runs(&runs, &options, &args.run, &shutdown, args.json)
    }
}
