//! Table 1: the four algorithms, with the actor of Figure 1, on the gridworld.

use std::{collections::BTreeMap, fs, path::Path};

use rand::RngExt;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::{ActorCritic, Algorithm, ModularActor, Rates, Tabular};
use crate::{
    Error, Result,
    env::{Task, builtin::Gridworld},
    error::require,
    random::{Purpose, Stream, create_stream},
    report::statistics::compute_mean_and_standard_error,
};

/// Episodes in a lifetime.
pub const EPISODES_PER_LIFETIME: u32 = 75;
/// A lifetime that takes more steps has a mean return below −200, and is an outlier.
pub const MAX_STEPS: u32 = 15_000;
const GRID_SIZE: usize = Gridworld::SIDE as usize;

impl Tabular for Gridworld {
    const STATES: usize = GRID_SIZE * GRID_SIZE;

    fn state(&self) -> usize {
        usize::from(self.0[0] - 1) * GRID_SIZE + usize::from(self.0[1] - 1)
    }
}

/// The encoding of the position for modules 1 and 2, which the paper does not specify.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Features {
    /// One-hot x and one-hot y, with ten inputs each.
    OneHot,
    /// x and y.
    Coordinates,
}

impl Features {
    /// The index and value of each nonzero input.
    pub fn encode(self, Gridworld([x, y]): &Gridworld) -> [(usize, f32); 2] {
        match self {
            Self::OneHot => [(usize::from(x - 1), 1.0), (GRID_SIZE + usize::from(y - 1), 1.0)],
            Self::Coordinates => [(0, f32::from(*x)), (1, f32::from(*y))],
        }
    }

    /// The actor of Figure 1, with weights uniform within ±`max_weight`.
    pub fn create_actor(
        self,
        tau12: f32,
        tau3: f32,
        max_weight: f32,
        rng: &mut Stream,
    ) -> ModularActor {
        let mut actor = ModularActor::new(
            if self == Self::OneHot { 2 * GRID_SIZE } else { 2 },
            &[(2, tau12); 2],
            (4, tau3),
        );
        actor.theta.fill_with(|| max_weight * rng.random_range(-1.0..1.0));
        actor
    }
}

/// The hyperparameters of one row of Table 1.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Hyperparameters {
    /// α, the critic's step size.
    pub alpha: f64,
    /// β, the actor's step size.
    pub beta: f64,
    /// c, the average reward's step size divided by α.
    pub c: f64,
    /// τ of modules 1 and 2.
    pub tau12: f64,
    /// τ of module 3.
    pub tau3: f64,
}

/// An interpretation of the paper, and each algorithm's hyperparameters under it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Parameters {
    /// How the position is encoded.
    pub features: Features,
    /// Initial weights are uniform within ± this value.
    pub initial_spread: f64,
    /// The critic's initial value for every state. The terminal state's value is always zero.
    pub initial_value: f64,
    /// The hyperparameters of each algorithm.
    pub settings: BTreeMap<Algorithm, Hyperparameters>,
}

/// An algorithm's performance over many lifetimes.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct StudyResult {
    /// The mean return of an episode, without the outliers, as in the paper.
    pub mean_return: f64,
    /// Its standard error over lifetimes.
    pub standard_error: f64,
    /// The number of lifetimes with a mean return below −200.
    #[serde(rename = "outliers")]
    pub outlier_count: usize,
}

impl Parameters {
    /// The parameters that [`search_hyperparameters`](super::search::search_hyperparameters) found.
    pub fn tuned() -> Self {
        toml::from_str(include_str!("../../configs/studies/gridworld.toml"))
            .expect("the embedded file is valid")
    }

    /// The parameters printed in Table 1, under the same interpretation.
    pub fn printed() -> Self {
        toml::from_str(include_str!("../../configs/studies/gridworld-printed.toml"))
            .expect("the embedded file is valid")
    }

    /// Reads the parameters from a TOML file.
    pub fn read(path: &Path) -> Result<Self> {
        let text = fs::read_to_string(path).map_err(Error::io("read", path))?;
        let parameters: Self = toml::from_str(&text)
            .map_err(|cause| Error::Config(format!("{}: {cause}", path.display())))?;
        let settings = parameters.settings.values().flat_map(|hyperparameters| {
            [
                hyperparameters.alpha,
                hyperparameters.beta,
                hyperparameters.c,
                hyperparameters.tau12,
                hyperparameters.tau3,
            ]
        });
        require!(
            settings
                .chain([parameters.initial_spread, parameters.initial_value.abs()])
                .all(|value| (0.0..=1e6).contains(&value)),
            "every number in {} must be from 0 to 1e6, or from -1e6 for `initial_value`",
            path.display()
        );
        Ok(parameters)
    }

    /// The mean return in lifetime number `index` under `seed`, or `None` for an outlier.
    ///
    /// # Panics
    /// If there are no hyperparameters for the algorithm.
    pub fn run_lifetime(&self, algorithm: Algorithm, seed: u64, index: u64) -> Option<f64> {
        let Hyperparameters { alpha, beta, c, tau12, tau3 } = self.settings[&algorithm];
        let mut rng = create_stream(seed, Purpose::Study, index);
        let actor = self.features.create_actor(
            tau12 as f32,
            tau3 as f32,
            self.initial_spread as f32,
            &mut rng,
        );
        let rates = Rates { alpha: alpha as f32, beta: beta as f32, c: c as f32, decay: None };
        let mut learner = ActorCritic::new(algorithm, actor, Gridworld::STATES, rates);

        learner.critic.values.fill(self.initial_value as f32);
        let (mut task, mut episode_count, mut total_reward) = (Gridworld::start(&mut rng), 0, 0.0);
        for _ in 0..MAX_STEPS {
            let features = self.features.encode(&task);
            let (reward, terminated, delta) = learner.act(&mut task, &features, &mut rng);
            learner.learn(delta);
            (episode_count, total_reward) =
                (episode_count + u32::from(terminated), total_reward + reward);
            if episode_count == EPISODES_PER_LIFETIME {
                return Some(total_reward / f64::from(EPISODES_PER_LIFETIME));
            }
        }
        None
    }

    /// Runs `lifetime_count` lifetimes in parallel. The result does not depend on the thread count.
    pub fn evaluate(&self, algorithm: Algorithm, seed: u64, lifetime_count: usize) -> StudyResult {
        let means: Vec<f64> = (0..lifetime_count as u64)
            .into_par_iter()
            .filter_map(|index| self.run_lifetime(algorithm, seed, index))
            .collect();
        let (mean_return, standard_error) = compute_mean_and_standard_error(&means);
        StudyResult { mean_return, standard_error, outlier_count: lifetime_count - means.len() }
    }
}
