//! Groups runs by their settings, and compares the groups.

use std::path::{Path, PathBuf};

use rayon::prelude::*;
use serde::Serialize;
use toml::Value;

use super::{
    plot::{Figure, Panel, Series},
    statistics::{
        Bootstrap, Estimate, compute_interquartile_mean, estimate_improvement_probability,
    },
};
use crate::{
    Config, Error, Result,
    error::require,
    run::{directory, read_scalars},
};

const TABLE_RESAMPLES: usize = 10_000;
const CURVE_RESAMPLES: usize = 1000;
const CURVE_POINTS: usize = 200;
/// Indices into a point of a learning curve.
const STEP_AXIS: usize = 0;
const TIME_AXIS: usize = 1;
const RETURN_AXIS: usize = 2;

#[derive(Debug)]
struct RunRecord {
    path: PathBuf,
    config: Config,
    /// The settings that define its experiment.
    settings: Vec<(String, Value)>,
    /// Steps, seconds and mean return.
    curve: Vec<[f64; 3]>,
}

impl RunRecord {
    fn read(path: &Path) -> Result<Self> {
        let config = Config::read(&path.join(directory::CONFIG_FILE))?;
        let settings = config.grouping_entries()?;
        let points = read_scalars(path, ["time/time_elapsed", "rollout/ep_rew_mean"])?;
        let curve = points
            .into_iter()
            .map(|(step, [seconds, score])| [step as f64, seconds, score])
            .collect();
        Ok(Self { path: path.into(), config, settings, curve })
    }

    fn last_point(&self) -> [f64; 3] {
        self.curve[self.curve.len() - 1]
    }

    /// The mean return where coordinate `axis` is `x`, linearly interpolated. It is constant after
    /// the run's end.
    fn interpolate(&self, axis: usize, x: f64) -> f64 {
        let next_index = self.curve.partition_point(|point| point[axis] < x);
        let (a, b) = (
            self.curve[next_index.saturating_sub(1)],
            self.curve[next_index.min(self.curve.len() - 1)],
        );
        if b[axis] > a[axis] {
            a[RETURN_AXIS] + (b[RETURN_AXIS] - a[RETURN_AXIS]) * (x - a[axis]) / (b[axis] - a[axis])
        } else {
            b[RETURN_AXIS]
        }
    }
}

/// Runs that are repetitions of one experiment.
#[derive(Debug, Serialize)]
pub struct Group {
    /// The environment's id.
    pub env: String,
    /// The settings that distinguish it from the other groups on that environment.
    pub label: String,
    /// The run directories.
    pub runs: Vec<String>,
    /// Each run's mean return over its last 100 episodes.
    pub scores: Vec<f64>,
    /// The interquartile mean of `scores`.
    pub iqm: Estimate,
    /// The mean step count of the runs.
    pub steps: f64,
    /// The mean training time of the runs.
    pub seconds: f64,
    /// The number of runs that stopped before `total_timesteps`.
    #[serde(rename = "unfinished")]
    pub unfinished_count: usize,
    /// The learning curve: step counts, and the interquartile mean of the runs' returns at each.
    pub curve: Vec<(f64, f64)>,
    #[serde(skip)]
    records: Vec<RunRecord>,
}

/// The probability that a run of one group scores above a run of another on the same environment.
#[derive(Debug, Serialize)]
pub struct Improvement {
    /// The index of the group with the higher interquartile mean.
    pub group: usize,
    /// The index of the other group.
    #[serde(rename = "over")]
    pub baseline: usize,
    /// The probability of improvement.
    pub probability: Estimate,
    /// The steps that `group` needed to reach the final interquartile mean of `baseline`.
    pub steps_to_match: Option<f64>,
}

/// Groups of runs and their pairwise comparisons.
#[derive(Debug, Serialize)]
pub struct Comparison {
    /// The groups, sorted by environment and then in argument order.
    pub groups: Vec<Group>,
    /// Every pair of groups on one environment.
    pub improvements: Vec<Improvement>,
    /// Runs that were skipped because they have logged no episode.
    #[serde(rename = "empty")]
    pub empty_runs: Vec<String>,
}

impl Comparison {
    /// Reads the runs at or below `paths`. Duplicates are ignored.
    pub fn from_paths(paths: &[PathBuf]) -> Result<Self> {
        let mut runs = paths
            .iter()
            .map(|path| directory::find_runs(path))
            .collect::<Result<Vec<_>>>()?
            .concat();
        let mut seen = std::collections::HashSet::new();
        runs.retain(|run| seen.insert(run.canonicalize().unwrap_or_else(|_| run.clone())));
        let records =
            runs.par_iter().map(|run| RunRecord::read(run)).collect::<Result<Vec<_>, Error>>()?;
        let (records, empty_runs): (Vec<_>, Vec<_>) =
            records.into_iter().partition(|record| !record.curve.is_empty());
        require!(!records.is_empty(), "none of these runs has logged an episode");

        let mut record_groups: Vec<Vec<RunRecord>> = Vec::new();
        for record in records {
            match record_groups.iter_mut().find(|members| members[0].settings == record.settings) {
                Some(members) => members.push(record),
                None => record_groups.push(vec![record]),
            }
        }
        record_groups.sort_by(|a, b| a[0].config.env.id.cmp(&b[0].config.env.id));
        let labels: Vec<String> = record_groups
            .iter()
            .map(|members| create_label(&members[0], record_groups.iter().map(|other| &other[0])))
            .collect();
        let groups: Vec<Group> = record_groups
            .into_iter()
            .zip(labels)
            .map(|(records, label)| Group::new(records, label))
            .collect();

        let pairs: Vec<_> =
            (0..groups.len()).flat_map(|a| (a + 1..groups.len()).map(move |b| (a, b))).collect();
        let improvements =
            pairs.into_par_iter().filter(|&(a, b)| groups[a].env == groups[b].env).map(|(a, b)| {
                let (group, baseline) =
                    if groups[a].iqm.value >= groups[b].iqm.value { (a, b) } else { (b, a) };
                Improvement {
                    group,
                    baseline,
                    steps_to_match: groups[group].find_steps_to_reach(groups[baseline].iqm.value),
                    probability: estimate_improvement_probability(
                        &groups[group].scores,
                        &groups[baseline].scores,
                        TABLE_RESAMPLES,
                    ),
                }
            });
        let empty_runs =
            empty_runs.iter().map(|record| record.path.display().to_string()).collect();
        Ok(Self { improvements: improvements.collect(), groups, empty_runs })
    }

    /// For each environment, the groups' learning curves against steps and against seconds.
    pub fn to_figure(&self) -> Figure {
        let rows = self.groups.chunk_by(|a, b| a.env == b.env).map(|groups| {
            let make_panel = |axis: usize, x_label: &str| Panel {
                title: groups[0].env.clone(),
                x_label: x_label.into(),
                y_label: "return (IQM, 95% interval)".into(),
                series: groups.iter().map(|group| group.to_series(axis)).collect(),
                ..Panel::default()
            };
            [
                make_panel(STEP_AXIS, "environment steps"),
                make_panel(TIME_AXIS, "seconds of training"),
            ]
        });
        Figure { rows: rows.collect() }
    }
}

impl Group {
    fn new(records: Vec<RunRecord>, label: String) -> Self {
        let scores: Vec<f64> =
            records.iter().map(|record| record.last_point()[RETURN_AXIS]).collect();
        let mean_at_end = |axis: usize| {
            super::statistics::compute_mean(records.iter().map(|record| record.last_point()[axis]))
        };
        Self {
            env: records[0].config.env.id.clone(),
            label,
            runs: records.iter().map(|record| record.path.display().to_string()).collect(),
            iqm: Bootstrap::new(scores.len(), TABLE_RESAMPLES, 0)
                .estimate_interquartile_mean(&scores),
            scores,
            steps: mean_at_end(STEP_AXIS),
            seconds: mean_at_end(TIME_AXIS),
            unfinished_count: records
                .iter()
                .filter(|record| {
                    record.last_point()[STEP_AXIS] < record.config.total_timesteps as f64
                })
                .count(),
            curve: resample_curves(&records, STEP_AXIS)
                .map(|(x, scores)| (x, compute_interquartile_mean(&scores)))
                .collect(),
            records,
        }
    }

    /// The steps at which its curve first reaches `score`, if it does.
    pub fn find_steps_to_reach(&self, score: f64) -> Option<f64> {
        self.curve.iter().find(|(_, value)| *value >= score).map(|(steps, _)| *steps)
    }

    fn to_series(&self, axis: usize) -> Series {
        let bootstrap = Bootstrap::new(self.records.len(), CURVE_RESAMPLES, 0);
        let points = resample_curves(&self.records, axis)
            .map(|(x, scores)| (x, bootstrap.estimate_interquartile_mean(&scores)));
        let runs =
            if self.runs.len() == 1 { "1 run".into() } else { format!("{} runs", self.runs.len()) };
        Series { label: format!("{} ({runs})", self.label), points: points.collect() }
    }
}

/// Every run's return at evenly spaced coordinates on `axis`, from the latest first point to the
/// latest last point.
fn resample_curves(
    records: &[RunRecord],
    axis: usize,
) -> impl ParallelIterator<Item = (f64, Vec<f64>)> {
    let max_coordinate = |select_point: fn(&RunRecord) -> [f64; 3]| {
        records.iter().map(|record| select_point(record)[axis]).fold(0.0, f64::max)
    };
    let (start, end) =
        (max_coordinate(|record| record.curve[0]), max_coordinate(RunRecord::last_point));
    (0..=CURVE_POINTS).into_par_iter().map(move |point| {
        let x = start + (end - start) * point as f64 / CURVE_POINTS as f64;
        (x, records.iter().map(|record| record.interpolate(axis, x)).collect())
    })
}

/// The settings in which `record` differs from another group on its environment that also uses
/// them.
fn create_label<'a>(
    record: &RunRecord,
    records: impl Iterator<Item = &'a RunRecord> + Clone,
) -> String {
    let other_settings = records
        .filter(|other| other.config.env.id == record.config.env.id)
        .flat_map(|other| &other.settings);
    let distinguishing = record.settings.iter().filter(|(key, value)| {
        other_settings.clone().any(|(other, other_value)| other == key && other_value != value)
    });
    let assignments = distinguishing.map(|(key, value)| {
        format!("{key}={}", value.as_str().map_or_else(|| value.to_string(), String::from))
    });
    let assignments: Vec<String> = assignments.collect();
    if assignments.is_empty() {
        format!("update={}, optimizer={}", record.config.update, record.config.optimizer)
    } else {
        assignments.join(", ")
    }
}
