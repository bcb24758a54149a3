//! `kronrl study`

use std::{collections::BTreeMap, path::PathBuf};

use super::output::{format_table, print_json, print_result, print_status};
use crate::{
    Result,
    online::{
        Algorithm,
        gridworld::{Hyperparameters, Parameters},
        search::search_hyperparameters,
        variance::{Measurement, Variances},
    },
    report::plot::PlotFormat,
};

/// The mean returns of Table 1, in the order of [`Algorithm::ALL`].
const PUBLISHED_MEAN_RETURNS: [f64; 4] = [-23.13, -29.15, -24.91, -28.32];

#[derive(clap::Subcommand)]
pub enum Study {
    /// Table 1: VAC, VCN, NAC and NCN over lifetimes of 75 episodes
    Gridworld {
        /// Lifetimes for each algorithm
        #[arg(long, value_name = "N", default_value_t = 10_000, value_parser = clap::value_parser!(u32).range(1..=10_000_000))]
        lifetimes: u32,
        /// `tuned`, `paper` for those printed in Table 1, or a TOML file
        #[arg(long, value_name = "WHICH", default_value = "tuned")]
        parameters: PathBuf,
        /// Search for the parameters first, which takes minutes
        #[arg(long)]
        search: bool,
        #[command(flatten)]
        common: CommonArgs,
    },
    /// Figure 3: the variance of VAC's and VCN's updates, and its dependence on ε
    Variance {
        /// The number of random actors
        #[arg(long, value_name = "N", default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
        lifetimes: u32,
        /// Plot the figure, as .svg or .png
        #[arg(long, value_name = "FILE")]
        plot: Option<PathBuf>,
        #[command(flatten)]
        common: CommonArgs,
    },
}

#[derive(clap::Args)]
pub struct CommonArgs {
    /// The seed of every random stream
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Print the result as one line of JSON
    #[arg(long)]
    json: bool,
}

pub fn run(study: &Study) -> Result<()> {
    match study {
        Study::Gridworld { lifetimes, parameters, search: should_search, common } => {
            let mut parameters = match parameters.to_str() {
                Some("tuned") => Parameters::tuned(),
                Some("paper") => Parameters::printed(),
                _ => Parameters::read(parameters)?,
            };
            let algorithms: Vec<Algorithm> =
                parameters.settings.keys().copied().filter(|_| *should_search).collect();
            for algorithm in algorithms {
                print_status(format!("searching for {}", algorithm.name()));
                let best_setting = search_hyperparameters(&parameters, algorithm, common.seed);
                parameters.settings.insert(algorithm, best_setting);
            }
            run_gridworld_study(&parameters, *lifetimes as usize, common)
        }
        Study::Variance { lifetimes, plot, common } => {
            plot.as_deref().map(PlotFormat::from_path).transpose()?;
            let variances = Variances::measure(common.seed, *lifetimes as usize);
            if let Some(path) = plot {
                variances.to_figure().save(path)?;
            }
            if common.json {
                print_json(&variances)
            } else {
                print_result(format_variance_table(&variances))
            }
        }
    }
}

fn run_gridworld_study(
    parameters: &Parameters,
    lifetimes: usize,
    common: &CommonArgs,
) -> Result<()> {
    let mut rows = vec![
        ["", "α", "β", "c", "τ12", "τ3", "mean return", "standard error", "outliers", "Table 1"]
            .map(String::from)
            .into(),
    ];
    let mut json = BTreeMap::new();
    for (&algorithm, setting) in &parameters.settings {
        let result = parameters.evaluate(algorithm, common.seed, lifetimes);
        let Hyperparameters { alpha, beta, c, tau12, tau3 } = setting;
        let mut row = vec![algorithm.name()];
        row.extend([alpha, beta, c, tau12, tau3].map(f64::to_string));
        row.extend([result.mean_return, result.standard_error].map(|value| format!("{value:.2}")));
        row.extend([
            format!("{} of {lifetimes}", result.outlier_count),
            PUBLISHED_MEAN_RETURNS[algorithm as usize].to_string(),
        ]);
        rows.push(row);

        let mut entry = serde_json::json!(result);
        entry["parameters"] = serde_json::json!(setting);
        json.insert(algorithm, entry);
    }
    if common.json { print_json(&json) } else { print_result(format_table(&rows)) }
}

fn format_variance_table(variances: &Variances) -> String {
    let make_row =
        |name: String, cells: [String; 3]| [name].into_iter().chain(cells).collect::<Vec<_>>();
    let format_cells = |modules: [Measurement; 3]| {
        modules.map(|value| format!("{:.5} ± {:.5}", value.mean, value.standard_error))
    };
    let mut rows = vec![
        make_row(
            "variance of an update".into(),
            [1, 2, 3].map(|module| format!("module {module}")),
        ),
        make_row("VAC".into(), format_cells(variances.vac)),
    ];
    rows.extend(
        variances.by_epsilon.iter().rev().map(|(epsilon, modules)| {
            make_row(format!("VCN, ε = {epsilon}"), format_cells(*modules))
        }),
    );
    rows.push(make_row(
        "difference of the means, in standard errors".into(),
        variances.mean_difference.map(|difference| format!("{difference:.2}")),
    ));
    format_table(&rows)
}
