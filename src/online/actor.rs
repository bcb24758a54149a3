//! A modular actor of linear softmax modules (equation 15), and its two kinds of score.

use std::ops::Range;

use rand::RngExt;

use crate::{
    ops::{sample_category, softmax_row},
    random::Stream,
};

/// π(a | x) ∝ exp(τ·θₐ·x).
#[derive(Clone, Debug)]
pub struct LinearSoftmax {
    /// The range of its weights in [`ModularActor::theta`]: a row of `input_count` for each
    /// category.
    pub weights: Range<usize>,
    input_count: usize,
    tau: f32,
    /// The probabilities at the last step.
    probabilities: Vec<f32>,
    output: usize,
    has_explored: bool,
}

impl LinearSoftmax {
    fn new(start: usize, input_count: usize, category_count: usize, tau: f32) -> Self {
        Self {
            weights: start..start + input_count * category_count,
            input_count,
            tau,
            probabilities: vec![0.0; category_count],
            output: 0,
            has_explored: false,
        }
    }

    /// Its last output.
    pub fn output(&self) -> usize {
        self.output
    }

    /// Whether the last output was sampled. A module that acts greedily does not learn.
    pub fn has_explored(&self) -> bool {
        self.has_explored
    }

    /// Computes the probabilities for input `x`, and returns the mode.
    fn compute_probabilities(&mut self, theta: &[f32], x: &[(usize, f32)]) -> usize {
        for (logit, row) in self
            .probabilities
            .iter_mut()
            .zip(theta[self.weights.clone()].chunks_exact(self.input_count))
        {
            *logit = x.iter().map(|&(input, value)| row[input] * value).sum();
        }
        softmax_row(&mut self.probabilities, self.tau)
    }

    fn select_output(&mut self, theta: &[f32], x: &[(usize, f32)], epsilon: f32, rng: &mut Stream) {
        let mode = self.compute_probabilities(theta, x);
        self.has_explored = epsilon >= 1.0 || rng.random::<f32>() < epsilon;
        self.output = if self.has_explored {
            sample_category(&mut self.probabilities, rng.random(), mode)
        } else {
            mode
        };
    }

    /// Adds `weight`·∇ log π(`category` | x) to `score`, using the last computed probabilities.
    fn add_score(&self, x: &[(usize, f32)], category: usize, weight: f32, score: &mut [f32]) {
        for (index, (row, p)) in score[self.weights.clone()]
            .chunks_exact_mut(self.input_count)
            .zip(&self.probabilities)
            .enumerate()
        {
            let scale = weight * self.tau * (f32::from(index == category) - p);
            x.iter().for_each(|&(input, value)| row[input] += scale * value);
        }
    }
}

/// Hidden modules that read the state, and an action module that reads their outputs, one-hot.
///
/// With no hidden module, the action module reads the state. Inputs are sparse: lists of an index
/// and its value.
#[derive(Clone, Debug)]
pub struct ModularActor {
    /// Every module's weights.
    pub theta: Vec<f32>,
    hidden_modules: Vec<LinearSoftmax>,
    action_module: LinearSoftmax,
    /// The state's features and the action module's input at the last step.
    state: Vec<(usize, f32)>,
    action_input: Vec<(usize, f32)>,
}

impl ModularActor {
    /// An actor with zero weights. Each module is specified by its number of categories and its τ.
    pub fn new(
        feature_count: usize,
        hidden_modules: &[(usize, f32)],
        (action_count, tau): (usize, f32),
    ) -> Self {
        let mut end = 0;
        let mut create_module = |input_count, category_count, tau| {
            let module = LinearSoftmax::new(end, input_count, category_count, tau);
            end = module.weights.end;
            module
        };
        let action_input_count = if hidden_modules.is_empty() {
            feature_count
        } else {
            hidden_modules.iter().map(|(category_count, _)| category_count).sum()
        };
        let hidden_modules = hidden_modules
            .iter()
            .map(|&(category_count, tau)| create_module(feature_count, category_count, tau))
            .collect();
        let action_module = create_module(action_input_count, action_count, tau);
        Self {
            theta: vec![0.0; end],
            hidden_modules,
            action_module,
            state: Vec::new(),
            action_input: Vec::new(),
        }
    }

    /// The hidden modules, then the action module.
    pub fn modules(&self) -> impl Iterator<Item = &LinearSoftmax> {
        self.hidden_modules.iter().chain([&self.action_module])
    }

    /// Runs every module. Each explores with probability `epsilon`, and is otherwise greedy.
    pub fn act(&mut self, state: &[(usize, f32)], epsilon: f32, rng: &mut Stream) -> usize {
        state.clone_into(&mut self.state);
        self.hidden_modules
            .iter_mut()
            .for_each(|module| module.select_output(&self.theta, state, epsilon, rng));
        self.build_action_input(|module| module.output);
        self.action_module.select_output(&self.theta, &self.action_input, epsilon, rng);
        self.action_module.output
    }

    fn build_action_input(&mut self, mut category: impl FnMut(&LinearSoftmax) -> usize) {
        self.action_input.clear();
        let mut start = 0;
        for module in &self.hidden_modules {
            self.action_input.push((start + category(module), 1.0));
            start += module.probabilities.len();
        }
        if self.hidden_modules.is_empty() {
            self.action_input.extend_from_slice(&self.state);
        }
    }

    /// Writes each module's ψⁱ = ∇ log πⁱ(its output | its input) at the last step. Together they
    /// are the score of the joint sample.
    pub fn write_local_score(&self, score: &mut [f32]) {
        score.fill(0.0);
        let inputs = self.hidden_modules.iter().map(|_| &self.state).chain([&self.action_input]);
        for (module, x) in self.modules().zip(inputs).filter(|(module, _)| module.has_explored) {
            module.add_score(x, module.output, 1.0, score);
        }
    }

    /// Writes ψ = ∇ log π(action | state) at the last step, and returns π(action | state).
    ///
    /// π sums over every combination h of hidden outputs, so ψ is the mean of the local scores
    /// under P(h | state, action). That requires access to the whole actor.
    pub fn write_exact_score(&mut self, score: &mut [f32]) -> f32 {
        score.fill(0.0);
        let (action, mut total) = (self.action_module.output, 0.0);
        for combination in
            0..self.hidden_modules.iter().map(|module| module.probabilities.len()).product()
        {
            let (mut remainder, mut weight): (usize, f32) = (combination, 1.0);
            self.build_action_input(|module| {
                let category = remainder % module.probabilities.len();
                remainder /= module.probabilities.len();
                weight *= module.probabilities[category];
                category
            });
            self.action_module.compute_probabilities(&self.theta, &self.action_input);
            weight *= self.action_module.probabilities[action];
            total += weight;

            self.action_module.add_score(&self.action_input, action, weight, score);
            let mut start = 0;
            for (module, (input, _)) in self.hidden_modules.iter().zip(&self.action_input) {
                module.add_score(&self.state, input - start, weight, score);
                start += module.probabilities.len();
            }
        }
        // Restore the sampled outputs for `write_local_score`.
        self.build_action_input(|module| module.output);
        self.action_module.compute_probabilities(&self.theta, &self.action_input);
        let scale = total.recip();
        score.iter_mut().for_each(|score| *score *= scale);
        total
    }
}
