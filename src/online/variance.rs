//! Figure 3: the variance of VAC's and VCN's updates, for actors whose weights stay fixed.

use std::ops::Range;

use rayon::prelude::*;
use serde::Serialize;

use super::{ActorCritic, Algorithm, Rates, Tabular, gridworld::Features};
use crate::{
    env::{Task, builtin::Gridworld},
    random::{Purpose, create_stream},
    report::{
        plot::{Figure, Panel, Series},
        statistics::{Estimate, compute_mean, compute_mean_and_standard_error},
    },
};

/// Steps for the critic to converge, and steps that are then measured.
const WARMUP_STEPS: usize = 5000;
const MEASURED_STEPS: usize = 20_000;
/// Every policy has a reward of −1 per step, so estimating the average would only drive δ to zero.
/// Hence c = 0.
const RATES: Rates = Rates { alpha: 0.1, beta: 0.0, c: 0.0, decay: None };
const EPSILONS: [f32; 6] = [0.05, 0.2, 0.4, 0.6, 0.8, 1.0];
const FEATURES: Features = Features::OneHot;

/// A mean over actors, and its standard error.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Measurement {
    /// The mean.
    pub mean: f64,
    /// Its standard error.
    pub standard_error: f64,
}

/// The variance of one weight's update δψ, averaged over each module's weights.
#[derive(Clone, Debug, Serialize)]
pub struct Variances {
    /// VAC's, by module.
    pub vac: [Measurement; 3],
    /// VCN's, on the same steps.
    pub vcn: [Measurement; 3],
    /// VCN's at each ε.
    pub by_epsilon: Vec<(f32, [Measurement; 3])>,
    /// By module: the difference between VCN's and VAC's mean update of a weight, in standard
    /// errors, as a root mean square over weights and actors. Sampling error alone makes it one.
    #[serde(rename = "mean_gap")]
    pub mean_difference: [f64; 3],
}

/// The sum and the sum of squares of a statistic, for each weight.
struct MomentSums(Vec<(f64, f64)>);

impl MomentSums {
    fn select(&self, weights: &Range<usize>) -> impl Iterator<Item = (f64, f64)> {
        self.0[weights.clone()].iter().copied()
    }

    fn add(&mut self, values: impl Iterator<Item = f32>) {
        for ((sum, squares), value) in self.0.iter_mut().zip(values.map(f64::from)) {
            (*sum, *squares) = (*sum + value, *squares + value * value);
        }
    }
}

/// For one actor and each module: VAC's variance, VCN's variance, and the mean squared difference.
fn measure_actor(seed: u64, index: u64, epsilon: f32) -> [[f64; 3]; 3] {
    let mut rng = create_stream(seed, Purpose::Study, index);
    let actor = FEATURES.create_actor(1.0, 1.0, 1.0, &mut rng);
    let weights = actor.theta.len();
    let mut learner = ActorCritic::new(Algorithm::Vcn, actor, Gridworld::STATES, RATES);

    let (mut task, mut exact, mut local) =
        (Gridworld::start(&mut rng), vec![0.0; weights], vec![0.0; weights]);
    let [mut vac, mut vcn, mut difference] =
        [(); 3].map(|()| MomentSums(vec![(0.0, 0.0); weights]));
    for step in 0..WARMUP_STEPS + MEASURED_STEPS {
        if step == WARMUP_STEPS {
            // The critic was trained at ε = 1 and is now frozen, so that ε affects only the actor.
            (learner.epsilon, learner.rates.alpha) = (epsilon, 0.0);
        }
        let features = FEATURES.encode(&task);
        let (_, _, delta) = learner.act(&mut task, &features, &mut rng);
        if step < WARMUP_STEPS {
            continue;
        }
        learner.actor.write_local_score(&mut local);
        vcn.add(local.iter().map(|psi| delta * psi));
        if epsilon == 1.0 {
            learner.actor.write_exact_score(&mut exact);
            vac.add(exact.iter().map(|psi| delta * psi));
            difference.add(local.iter().zip(&exact).map(|(local, exact)| delta * (local - exact)));
        }
    }
    let modules: Vec<_> = learner.actor.modules().collect();
    std::array::from_fn(|module| {
        let weights = &modules[module].weights;
        let variance = |sums: &MomentSums| {
            compute_mean(sums.select(weights).map(|(sum, squares)| {
                squares / MEASURED_STEPS as f64 - (sum / MEASURED_STEPS as f64).powi(2)
            }))
        };
        // Given the past, each step's difference has mean zero, so the squares estimate the sum's
        // variance.
        let squared_difference = compute_mean(
            difference
                .select(weights)
                .filter(|(_, squares)| *squares > 0.0)
                .map(|(sum, squares)| sum * sum / squares),
        );
        [variance(&vac), variance(&vcn), squared_difference]
    })
}

impl Variances {
    /// Measures `actor_count` actors, with weights uniform on (−1, 1) and τ = 1.
    pub fn measure(seed: u64, actor_count: usize) -> Self {
        let measure_at = |epsilon: f32| -> Vec<_> {
            (0..actor_count as u64)
                .into_par_iter()
                .map(|index| measure_actor(seed, index, epsilon))
                .collect()
        };
        let summarize = |results: &[[[f64; 3]; 3]], statistic: usize| -> [Measurement; 3] {
            std::array::from_fn(|module| {
                let (mean, standard_error) = compute_mean_and_standard_error(
                    &results.iter().map(|actor| actor[module][statistic]).collect::<Vec<_>>(),
                );
                Measurement { mean, standard_error }
            })
        };
        let results = EPSILONS.map(measure_at);
        let [.., full_exploration] = &results;
        Self {
            vac: summarize(full_exploration, 0),
            vcn: summarize(full_exploration, 1),
            by_epsilon: EPSILONS
                .into_iter()
                .zip(results.iter().map(|results| summarize(results, 1)))
                .collect(),
            mean_difference: summarize(full_exploration, 2).map(|squared| squared.mean.sqrt()),
        }
    }

    /// Figure 3, with error bars of one standard error.
    pub fn to_figure(&self) -> Figure {
        let make_series = |label: &str, points: Vec<(f64, Measurement)>| {
            let estimate = |Measurement { mean, standard_error: error }| Estimate {
                value: mean,
                interval: error.is_finite().then_some((mean - error, mean + error)),
            };
            Series {
                label: label.into(),
                points: points.into_iter().map(|(x, y)| (x, estimate(y))).collect(),
            }
        };
        let make_panel = |title: &str, x_label: &str, series| Panel {
            title: title.into(),
            x_label: x_label.into(),
            y_label: "variance of a weight's update".into(),
            series,
            uses_error_bars: true,
        };
        let by_module = [("VAC", self.vac), ("VCN", self.vcn)].map(|(name, modules)| {
            make_series(name, [1.0, 2.0, 3.0].into_iter().zip(modules).collect())
        });
        let by_epsilon = [0, 1, 2].map(|module| {
            make_series(
                &format!("module {}", module + 1),
                self.by_epsilon
                    .iter()
                    .map(|(epsilon, modules)| (f64::from(*epsilon), modules[module]))
                    .collect(),
            )
        });
        Figure {
            rows: vec![[
                make_panel("(a) VAC and VCN", "module", by_module.into()),
                make_panel("(b) VCN", "ε", by_epsilon.into()),
            ]],
        }
    }
}
