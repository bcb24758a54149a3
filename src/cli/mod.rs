//! The command-line interface. Every error is printed in [`main`].

mod check_env;
mod cluster;
mod compare;
mod config;
mod envs;
mod eval;
mod export;
mod jobs;
mod output;
mod progress;
mod resume;
mod shutdown;
mod study;
mod train;

use std::ffi::OsString;

use clap::{CommandFactory, Parser};

use self::output::{print_result, print_status};
use crate::Result;

/// Actor-critic training with K-FAC natural gradients and coagent networks.
#[derive(Parser)]
#[command(name = "kronrl", version)]
enum Command {
    /// Train a policy
    Train(train::Args),
    /// Continue a run from its checkpoint, or extend it
    Resume(resume::Args),
    /// Evaluate a policy, and print its mean return
    Eval(eval::Args),
    /// Write a policy's deterministic action as an ONNX graph
    Export(export::Args),
    /// Group runs by their settings, and compare the groups
    Compare(compare::Args),
    /// Reproduce a study from Thomas (2011)
    #[command(subcommand)]
    Study(study::Study),
    /// Print the settings that a run would use, each with its help
    Config(config::Args),
    /// List the environments
    Envs,
    /// Step an environment with random actions, and report its spaces, speed and contract
    /// violations
    CheckEnv(check_env::Args),
    /// Print a completion script for a shell
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

/// Runs the command in `arguments`, which start with the program's name, and returns its exit code.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    match Command::try_parse_from(arguments).map(run_command) {
        Ok(Ok(code)) => code,
        Ok(Err(error)) => {
            print_status(format!("error: {error}"));
            1
        }
        Err(usage) => {
            let _ = usage.print();
            usage.exit_code() as u8
        }
    }
}

fn run_command(command: Command) -> Result<u8> {
    match command {
        Command::Train(args) => return cluster::run_on_ranks(|ranks| train::run(&args, ranks)),
        Command::Resume(args) => return cluster::run_on_ranks(|ranks| resume::run(&args, ranks)),
        Command::Config(args) => config::run(&args)?,
        Command::CheckEnv(args) => return check_env::run(&args),
        Command::Eval(args) => eval::run(&args)?,
        Command::Export(args) => export::run(&args)?,
        Command::Compare(args) => compare::run(&args)?,
        Command::Study(study) => study::run(&study)?,
        Command::Envs => envs::run()?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "kronrl", &mut script);
            print_result(String::from_utf8_lossy(&script))?;
        }
    }
    Ok(0)
}
