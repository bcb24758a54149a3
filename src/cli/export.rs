//! `kronrl export`

use std::path::PathBuf;

use super::output::{ensure_not_run_file, print_status};
use crate::{Policy, Result, ops::Backend, report::onnx};

#[derive(clap::Args)]
pub struct Args {
    /// A policy file, or a run directory for its last policy
    #[arg(value_name = "RUN|POLICY")]
    policy: PathBuf,
    /// The ONNX file to write
    #[arg(long, value_name = "FILE")]
    onnx: PathBuf,
}

pub fn run(args: &Args) -> Result<()> {
    ensure_not_run_file(&args.onnx)?;
    let policy = Policy::load(&args.policy, Backend::Cpu)?;
    onnx::export(&policy, &args.onnx)?;
    let (observation, action) = policy.spaces().describe();
    print_status(format!(
        "wrote {}: observation {observation}, action {action}",
        args.onnx.display()
    ));
    Ok(())
}
