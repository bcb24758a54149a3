use std::{fs, ops::ControlFlow, path::Path, sync::Arc};

use kronrl::{
    Config, Policy, Result, Trainer,
    config::Override,
    env::{Copies, ObservationBuffer, Observations, Spaces, Step, VecEnv},
    ops::{self, Backend, Matrix},
    policy::{ActionSelection, LossGradients, PolicyRunner},
    random::{Purpose, create_stream},
};
use proptest::test_runner::{Config as Cases, RngSeed};
use tch::{Kind, Tensor};

pub const BACKENDS: [Backend; 2] = [Backend::Cpu, Backend::CpuLibTorch];
pub const MODES: [&str; 4] = [
    "update=backprop optimizer=kfac",
    "update=backprop optimizer=rmsprop",
    "update=coagent optimizer=kfac",
    "update=coagent optimizer=rmsprop",
];

pub fn create_seeded_cases(cases: u32) -> Cases {
    Cases { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Cases::default() }
}

pub fn sample_normal(len: usize, key: u64) -> Vec<f32> {
    let mut values = vec![0.0; len];
    ops::fill_normal(&mut values, key, 1.0);
    values
}

pub fn sample_matrix(backend: Backend, rows: usize, cols: usize, key: u64) -> Matrix {
    Matrix::from_values(backend, rows, cols, &sample_normal(rows * cols, key)).unwrap()
}

/// A copy in double precision, for an oracle to work with.
pub fn to_tensor(view: ops::View) -> Tensor {
    let (rows, cols) = view.shape();
    Tensor::from_slice(&view.to_vec().unwrap())
        .view([rows as i64, cols as i64])
        .to_kind(Kind::Double)
}

pub fn to_values(tensor: &Tensor) -> Vec<f32> {
    Vec::try_from(tensor.detach().to_kind(Kind::Float).reshape([-1])).unwrap()
}

/// Every difference is within `tolerance` of the largest expected value.
#[track_caller]
pub fn assert_close(actual: &[f32], expected: &[f32], tolerance: f32) {
    assert_eq!(actual.len(), expected.len());
    let scale = expected.iter().fold(1e-12_f32, |largest, x| largest.max(x.abs()));
    for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        assert!(
            (actual - expected).abs() <= tolerance * scale,
            "{actual} is not {expected} at {index}, on a scale of {scale}"
        );
    }
}

pub fn parse_overrides(settings: &str) -> Vec<Override> {
    settings.split_whitespace().map(|setting| Override::parse(setting).unwrap()).collect()
}

/// The general defaults, changed by `key=value` words.
pub fn create_config(settings: &str) -> Config {
    let mut config = Config::default();
    config.set_all(&parse_overrides(settings)).unwrap();
    config
}

/// A preset or a file, changed by `key=value` words.
pub fn load_preset(source: &str, settings: &str) -> Config {
    Config::load(source, &parse_overrides(settings)).unwrap()
}

pub fn train_to_completion(mut trainer: Trainer) -> Trainer {
    trainer.learn(|_| Ok(ControlFlow::Continue(()))).unwrap();
    trainer
}

pub fn train(config: Config) -> Trainer {
    train_to_completion(Trainer::new(config).unwrap())
}

pub fn train_and_score(config: Config) -> f64 {
    train(config).episodes().mean_return().unwrap()
}

pub fn read_weights(trainer: &Trainer) -> Vec<f32> {
    trainer.policy().network.weight_values().unwrap().concat()
}

pub fn to_column(backend: Backend, values: &[f32]) -> Matrix {
    Matrix::from_values(backend, values.len(), 1, values).unwrap()
}

pub fn to_observations(values: Vec<f32>) -> Observations {
    Observations { values, images: vec![] }
}

/// A runner that has encoded `rows` observations, and their buffer.
pub fn encode(
    policy: &Policy,
    rows: usize,
    observations: &Observations,
    masks: &[bool],
) -> (PolicyRunner, ObservationBuffer) {
    let mut buffer =
        ObservationBuffer::new(policy.spaces(), policy.network.backend(), rows).unwrap();
    let mut runner = PolicyRunner::new(policy, rows).unwrap();
    buffer.upload(0..rows, observations, masks).unwrap();
    runner.encode_observations(policy, 0..rows, &buffer, 0).unwrap();
    (runner, buffer)
}

/// A runner that has sampled actions and computed values for `rows` observations, and the actions.
pub fn sample_actions(
    policy: &Policy,
    rows: usize,
    observations: &Observations,
    masks: &[bool],
    seed: u64,
) -> (PolicyRunner, Vec<f32>) {
    let (backend, (mut runner, buffer)) =
        (policy.network.backend(), encode(policy, rows, observations, masks));
    let mut generators =
        Copies { seed, first: 0, count: rows }.create_generators(Purpose::Action, backend).unwrap();
    let mut actions = Matrix::zeros(backend, rows, policy.spaces().actions().len()).unwrap();
    runner.sample_noise(policy, 0..rows, &mut create_stream(seed, Purpose::Shard, 0)).unwrap();
    let selection = ActionSelection::Sample(generators.view_mut());
    runner
        .select_actions(policy, 0..rows, buffer.masks.view(), selection, actions.view_mut())
        .unwrap();
    runner
        .compute_values(policy, 0..rows, rows, Matrix::zeros(backend, rows, 1).unwrap().view_mut())
        .unwrap();
    (runner, actions.to_vec().unwrap())
}

/// The gradient of Σ log_probabilities·log P + entropy·H + values·V.
pub fn compute_gradient(
    runner: &mut PolicyRunner,
    policy: &Policy,
    log_probabilities: &[f32],
    entropy: f32,
    values: &[f32],
) -> Vec<Matrix> {
    let [log_probabilities, values] =
        [log_probabilities, values].map(|column| to_column(policy.network.backend(), column));
    let loss = LossGradients {
        log_probabilities: log_probabilities.view(),
        entropy,
        values: values.view(),
        valid: None,
    };
    let mut gradient = policy.network.zeros().unwrap();
    runner.compute_gradient(policy, loss, &mut gradient).unwrap();
    gradient
}

/// The critic's value of each row of raw observations.
pub fn compute_state_values(policy: &Policy, observations: &[f32]) -> Vec<f32> {
    let rows = observations.len() / policy.spaces().flat_observation_size();
    let (mut runner, _) = encode(policy, rows, &to_observations(observations.into()), &[]);
    let mut values = Matrix::zeros(policy.network.backend(), rows, 1).unwrap();
    runner.compute_values(policy, 0..rows, 0, values.view_mut()).unwrap();
    values.to_vec().unwrap()
}

/// One step of a scripted environment.
#[derive(Default)]
pub struct ScriptedStep {
    pub reward: f64,
    pub terminated: bool,
    pub truncated: bool,
    pub life_lost: bool,
}

type Script = dyn Fn(&mut [f32], &[f32]) -> ScriptedStep + Send + Sync;

/// An environment whose state is its observation, which starts at zero.
struct Scripted(Spaces, Arc<Script>, Vec<f32>);

pub fn create_scripted_env(
    spaces: Spaces,
    script: impl Fn(&mut [f32], &[f32]) -> ScriptedStep + Send + Sync + 'static,
) -> impl Fn(Copies) -> Result<Box<dyn VecEnv>> + Clone {
    let script: Arc<Script> = Arc::new(script);
    move |copies| {
        Ok(Box::new(Scripted(
            spaces.clone(),
            script.clone(),
            vec![0.0; copies.count * spaces.flat_observation_size()],
        )))
    }
}

impl VecEnv for Scripted {
    fn name(&self) -> &str {
        "Scripted"
    }

    fn spaces(&self) -> &Spaces {
        &self.0
    }

    fn reset(&mut self, out: &mut Step) -> Result<()> {
        self.2.fill(0.0);
        out.observations.values.fill(0.0);
        Ok(())
    }

    fn step(&mut self, actions: &[f32], out: &mut Step) -> Result<()> {
        let width = self.0.flat_observation_size();
        for (index, (state, action)) in self
            .2
            .chunks_mut(width)
            .zip(actions.chunks(actions.len() / out.env_count()))
            .enumerate()
        {
            ScriptedStep {
                reward: out.rewards[index],
                terminated: out.terminated[index],
                truncated: out.truncated[index],
                life_lost: out.life_lost[index],
            } = self.1(state, action);
            if out.is_done(index) {
                out.final_observations.values[index * width..][..width].copy_from_slice(state);
                state.fill(0.0);
            }
        }
        out.observations.values.copy_from_slice(&self.2);
        Ok(())
    }
}

/// A temporary copy of the files in `directory`.
pub fn copy_directory(directory: &Path) -> tempfile::TempDir {
    let copy = tempfile::tempdir().unwrap();
    for entry in fs::read_dir(directory).unwrap().map(Result::unwrap) {
        fs::write(copy.path().join(entry.file_name()), fs::read(entry.path()).unwrap()).unwrap();
    }
    copy
}
