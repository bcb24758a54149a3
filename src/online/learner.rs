//! VAC, NAC, VCN and NCN: two kinds of score, each with two kinds of step.

use serde::{Deserialize, Serialize};

use super::{ModularActor, TabularCritic};
use crate::{env::Task, random::Stream};

/// A task with a finite state space and one discrete action.
pub trait Tabular: Task {
    /// The number of states.
    const STATES: usize;
    /// The index of the current state.
    fn state(&self) -> usize;
}

/// One of the four algorithms.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Algorithm {
    /// The vanilla actor-critic: θ ← θ + βδψ, with the whole actor's exact score.
    Vac,
    /// The vanilla coagent network: the same, with each module's local score.
    Vcn,
    /// The natural actor-critic (Bhatnagar et al. 2009): w ← w + α(δ − ψᵀw)ψ, then θ ← θ + βw.
    Nac,
    /// The natural coagent network: each module runs NAC independently.
    Ncn,
}

impl Algorithm {
    /// All four, in the order of Table 1.
    pub const ALL: [Self; 4] = [Self::Vac, Self::Vcn, Self::Nac, Self::Ncn];

    /// Its name in the paper.
    pub fn name(self) -> String {
        format!("{self:?}").to_uppercase()
    }
}

/// Step sizes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rates {
    /// α, for the critic and for w.
    pub alpha: f32,
    /// β, for θ.
    pub beta: f32,
    /// c, the average reward's step size over α.
    pub c: f32,
    /// α_C and β_C, for the schedules α·α_C/(α_C + t^⅔) and β·β_C/(β_C + t). Without them the step
    /// sizes are constant.
    pub decay: Option<(f32, f32)>,
}

impl Rates {
    /// α and β at step `t`.
    pub fn at(self, t: u64) -> (f32, f32) {
        let Some((alpha_c, beta_c)) = self.decay else { return (self.alpha, self.beta) };
        (
            self.alpha * alpha_c / (alpha_c + (t as f32).powf(2.0 / 3.0)),
            self.beta * beta_c / (beta_c + t as f32),
        )
    }
}

/// An actor and a critic that learn at every step.
#[derive(Clone, Debug)]
pub struct ActorCritic {
    /// The actor.
    pub actor: ModularActor,
    /// The critic.
    pub critic: TabularCritic,
    /// The probability that a module explores and learns at a step. VAC and NAC always explore.
    pub epsilon: f32,
    /// Its step sizes.
    pub rates: Rates,
    algorithm: Algorithm,
    step_count: u64,
    /// ψ, and the estimate w of the natural gradient.
    score: Vec<f32>,
    natural_gradient: Vec<f32>,
}

impl ActorCritic {
    /// An actor-critic for a task with `state_count` states.
    pub fn new(
        algorithm: Algorithm,
        actor: ModularActor,
        state_count: usize,
        rates: Rates,
    ) -> Self {
        let zeros = vec![0.0; actor.theta.len()];
        Self {
            actor,
            critic: TabularCritic::new(state_count),
            epsilon: 1.0,
            algorithm,
            rates,
            step_count: 0,
            score: zeros.clone(),
            natural_gradient: zeros,
        }
    }

    /// Takes one action given `features`, and updates the critic. Returns the reward, whether the
    /// episode terminated, and the TD error. A terminated `task` is reset.
    pub fn act<T: Tabular>(
        &mut self,
        task: &mut T,
        features: &[(usize, f32)],
        rng: &mut Stream,
    ) -> (f64, bool, f32) {
        let is_local = matches!(self.algorithm, Algorithm::Vcn | Algorithm::Ncn);
        let (state, action) = (
            task.state(),
            self.actor.act(features, if is_local { self.epsilon } else { 1.0 }, rng),
        );
        let (reward, terminated) = task.step(&[action as f32], rng);
        let alpha = self.rates.at(self.step_count).0;
        let delta = self.critic.learn(
            state,
            reward as f32,
            (!terminated).then(|| task.state()),
            alpha,
            self.rates.c,
        );
        if terminated {
            *task = T::start(rng);
        }
        (reward, terminated, delta)
    }

    /// Updates the actor with the TD error `delta` of its last action.
    pub fn learn(&mut self, delta: f32) {
        let (alpha, beta) = self.rates.at(self.step_count);
        self.step_count += 1;
        let Self { actor, score, natural_gradient, .. } = self;
        match self.algorithm {
            Algorithm::Vac | Algorithm::Nac => drop(actor.write_exact_score(score)),
            Algorithm::Vcn | Algorithm::Ncn => actor.write_local_score(score),
        }
        let mut theta = std::mem::take(&mut actor.theta);
        let mut natural_step = |weights: std::ops::Range<usize>| {
            let (psi, w) = (&score[weights.clone()], &mut natural_gradient[weights.clone()]);
            let error = delta - psi.iter().zip(&*w).map(|(psi, w)| psi * w).sum::<f32>();
            add_scaled(w, psi, alpha * error);
            add_scaled(&mut theta[weights], w, beta);
        };
        match self.algorithm {
            Algorithm::Nac => natural_step(0..score.len()),
            Algorithm::Ncn => actor
                .modules()
                .filter(|module| module.has_explored())
                .for_each(|module| natural_step(module.weights.clone())),
            Algorithm::Vac | Algorithm::Vcn => add_scaled(&mut theta, score, beta * delta),
        }
        actor.theta = theta;
    }
}

fn add_scaled(out: &mut [f32], x: &[f32], scale: f32) {
    out.iter_mut().zip(x).for_each(|(out, x)| *out += scale * x);
}
