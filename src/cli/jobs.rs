//! Executes runs for `train` and `resume`, with progress output and a final report.

use std::{
    ops::ControlFlow,
    path::{Path, PathBuf},
    sync::{
        Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Instant,
};

use indicatif::MultiProgress;

use super::{
    output::{format_count, print_json, print_result, print_status, quote_path},
    progress::ProgressReporter,
    shutdown::ShutdownSignal,
};
use crate::{
    Result, Run, parallel,
    run::{Resume, StopReason, Summary},
};

fn train_with_progress(
    run: &mut Run,
    label: &str,
    bars: &MultiProgress,
    shutdown: &ShutdownSignal,
) -> Result<Summary> {
    let mut progress = ProgressReporter::new(bars, label, run.trainer());
    run.train(|trainer| {
        progress.update(trainer);
        if shutdown.is_requested() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    })
}

pub fn train_single_run(
    mut run: Run,
    path: &Path,
    shutdown: &ShutdownSignal,
    json: bool,
) -> Result<u8> {
    let (config, backend) = (run.trainer().config(), run.trainer().policy().network.backend());
    print_status(format!(
        "training {} with {} and {} on {backend}, in {}",
        config.env.id,
        config.update,
        config.optimizer,
        path.display()
    ));
    let summary = train_with_progress(&mut run, "", &MultiProgress::new(), shutdown)?;
    run.trainer().shutdown_workers()?;
    let exit_code = report_results(std::slice::from_ref(&summary), true, path, shutdown, json)?;
    if json {
        print_json(&summary)?;
    }
    Ok(exit_code)
}

/// Divides the threads among `runs`. A failed run does not stop the others.
pub fn train_multiple_runs(
    runs: &[PathBuf],
    options: &Resume,
    path: &Path,
    shutdown: &ShutdownSignal,
    json: bool,
) -> Result<u8> {
    let thread_count = options.threads.unwrap_or_else(parallel::available_threads);
    let worker_count = thread_count.min(runs.len());
    let options = Resume { threads: Some(thread_count / worker_count), ..options.clone() };
    print_status(format!(
        "training {} runs, {worker_count} at a time, in {}",
        runs.len(),
        path.display()
    ));

    let (start, bars, next_index, results) =
        (Instant::now(), MultiProgress::new(), AtomicUsize::new(0), Mutex::new(Vec::new()));
    let run_worker = || {
        while let Some(directory) =
            runs.get(next_index.fetch_add(1, Relaxed)).filter(|_| !shutdown.is_requested())
        {
            let label =
                format!("{}: ", directory.strip_prefix(path).unwrap_or(directory).display());
            let result = Run::resume(directory, options.clone())
                .and_then(|mut run| train_with_progress(&mut run, &label, &bars, shutdown));
            results.lock().expect("no worker panics").push((
                runs.iter().position(|run| run == directory),
                directory,
                result,
            ));
        }
    };
    std::thread::scope(|scope| (0..worker_count).for_each(|_| drop(scope.spawn(run_worker))));

    let mut results = results.into_inner().expect("no worker panics");
    results.sort_by_key(|(index, ..)| *index);
    let (all_started, mut summaries, mut failure_count) =
        (results.len() == runs.len(), Vec::new(), 0);
    for (_, directory, result) in results {
        match result {
            Ok(summary) => summaries.push(summary),
            Err(error) => {
                print_status(format!("error in {}: {error}", directory.display()));
                failure_count += 1;
            }
        }
    }
    let exit_code = report_results(&summaries, all_started, path, shutdown, json)?;
    if json {
        let (steps, seconds) =
            (summaries.iter().map(|run| run.steps).sum::<u64>(), start.elapsed().as_secs_f64());
        let returns: Vec<f64> = summaries.iter().filter_map(|run| run.mean_return).collect();
        print_json(&serde_json::json!({
            "steps": steps,
            "train_seconds": seconds,
            "steps_per_second": steps as f64 / seconds,
            "mean_return": returns.iter().sum::<f64>() / returns.len() as f64,
            "run_dir": path.to_string_lossy(),
            "runs": summaries,
        }))?;
    }
    Ok(if failure_count > 0 { 1 } else { exit_code })
}

/// Prints each run's summary and a follow-up command, and returns the exit code.
fn report_results(
    summaries: &[Summary],
    all_started: bool,
    path: &Path,
    shutdown: &ShutdownSignal,
    json: bool,
) -> Result<u8> {
    let print_line = |text: String| {
        if json {
            print_status(text);
            Ok(())
        } else {
            print_result(text)
        }
    };
    for Summary {
        steps, train_seconds, steps_per_second, mean_return, run_dir, stop_reason, ..
    } in summaries
    {
        let stop_reason = match stop_reason {
            StopReason::Finished => "finished",
            StopReason::ReachedTarget => "reached its target",
            StopReason::Interrupted => "stopped and saved",
        };
        let mean_return = mean_return
            .map_or("no episode has finished".into(), |mean| format!("mean return {mean:.2}"));
        print_line(format!(
            "{run_dir} {stop_reason}: {mean_return} after {steps} steps in {train_seconds:.2} s ({} steps/s)",
            format_count(*steps_per_second)
        ))?;
    }
    if !all_started || summaries.iter().any(|run| run.stop_reason == StopReason::Interrupted) {
        print_line(format!("to continue: kronrl resume {}", quote_path(path)))?;
        return Ok(shutdown.exit_code());
    }
    print_line(format!("to see the curves: tensorboard --logdir {}", quote_path(path)))?;
    Ok(0)
}
