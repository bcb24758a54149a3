//! `kronrl compare`

use std::path::PathBuf;

use super::output::{format_count, format_table, print_json, print_result, print_status};
use crate::{
    Result,
    report::{Comparison, plot::PlotFormat},
};

#[derive(clap::Args)]
pub struct Args {
    /// Run directories, or directories of runs
    #[arg(value_name = "RUN", required = true)]
    runs: Vec<PathBuf>,
    /// Plot the learning curves, as .svg or .png
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
    /// Print the result as one line of JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<()> {
    args.plot.as_deref().map(PlotFormat::from_path).transpose()?;
    let comparison = Comparison::from_paths(&args.runs)?;
    for run in &comparison.empty_runs {
        print_status(format!("skipped {run}: it has logged no episode"));
    }
    if let Some(path) = &args.plot {
        comparison.to_figure().save(path)?;
    }
    if args.json {
        return print_json(&comparison);
    }

    let mut rows = vec![
        ["", "environment", "settings", "runs", "steps", "seconds", "return: IQM [95% interval]"]
            .map(String::from)
            .into(),
    ];
    for (number, group) in (1..).zip(&comparison.groups) {
        let unfinished_note = if group.unfinished_count > 0 {
            format!(" ({} stopped early)", group.unfinished_count)
        } else {
            String::new()
        };
        let runs = format!("{}{unfinished_note}", group.runs.len());
        rows.push(vec![
            number.to_string(),
            group.env.clone(),
            group.label.clone(),
            runs,
            format_count(group.steps),
            format!("{:.2}", group.seconds),
            group.iqm.to_string(),
        ]);
    }
    print_result(format_table(&rows))?;
    if !comparison.improvements.is_empty() {
        print_result("\nprobability of improvement [95% interval]")?;
    }
    comparison.improvements.iter().try_for_each(|pair| {
        let (group, baseline) = (pair.group + 1, pair.baseline + 1);
        let steps_note = pair.steps_to_match.map(|steps| {
            format!(", and reaches its final return in {} steps", format_count(steps))
        });
        print_result(format!(
            "{group} over {baseline}: {}{}",
            pair.probability,
            steps_note.unwrap_or_default()
        ))
    })
}
