//! The average-reward critic of equations 3 to 5, with a value for each state.

/// A table of differential values, and an estimate of the reward per step. All start at zero.
#[derive(Clone, Debug)]
pub struct TabularCritic {
    /// The state values v.
    pub values: Vec<f32>,
    /// The average-reward estimate Ĵ.
    pub average_reward: f32,
}

impl TabularCritic {
    /// A critic for `state_count` states.
    pub fn new(state_count: usize) -> Self {
        Self { values: vec![0.0; state_count], average_reward: 0.0 }
    }

    /// Updates the critic on one transition, and returns the TD error. `next` is `None` for a
    /// terminal state, whose value is 0.
    ///
    /// Ĵ ← Ĵ + cα·(r − Ĵ), then δ = r − Ĵ + v(s′) − v(s), then v(s) ← v(s) + αδ.
    pub fn learn(
        &mut self,
        state: usize,
        reward: f32,
        next: Option<usize>,
        alpha: f32,
        c: f32,
    ) -> f32 {
        self.average_reward += c * alpha * (reward - self.average_reward);
        let delta = reward - self.average_reward + next.map_or(0.0, |next| self.values[next])
            - self.values[state];
        self.values[state] += alpha * delta;
        delta
    }
}
