//! Runs that release 0.1.0 stored: each opens, selects the same actions, and resumes to the same
//! weights. `tests/data/format-1/README.md` describes the fixtures.

use std::{
    collections::BTreeMap,
    fs,
    ops::ControlFlow,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use kronrl::{
    Config, Policy, Result, Run, Trainer,
    env::{self, Copies, EnvFactory, EnvMode, Spaces, Step, VecEnv},
    ops::Backend,
    rollout::Evaluation,
    run::Resume,
};
use serde::{Deserialize, Serialize};

use crate::{beacon::Beacon, common::*};

const DIRECTORY: &str = "tests/data/format-1";
const COMMON_SETTINGS: &str =
    "env.n_envs=6 a2c.n_steps=5 policy.net_arch=12,5 total_timesteps=600 eval.every=150 device=cpu";
const PENDULUM: &str = "env.id=Pendulum-v1 env.max_episode_steps=17";
const GRAPH: &str = "update=coagent coagent.epsilon=0.7 coagent.modules=[\
    {name='g',inputs=['observation[0:2]'],layers=[4],size=3,sigma=0.4},\
    {name='b',inputs=['observation'],distribution='bernoulli',size=3},\
    {name='s',inputs=['g','observation'],distribution='softmax',options=3,size=2,temperature=0.5},\
    {name='out',inputs=['s','b'],output='action',temperature=2}]";
/// The fixtures were saved after this many updates, between two K-FAC refreshes.
const SAVED_UPDATE_COUNT: usize = 7;

/// The name and settings of each run, and whether its run directory is stored.
fn list_cases() -> Vec<(String, String, bool)> {
    let mut cases = Vec::new();
    for update in ["backprop", "coagent"] {
        for optimizer in ["kfac", "rmsprop", "adam", "sgd"] {
            let mode = format!("update={update} optimizer={optimizer}");
            let noise = "a2c.final_noise=0.3 critic.replays=2 critic.memory=100 shards=2";
            for (task, settings, is_stored) in [
                ("cartpole", "env.id=CartPole-v1 a2c.ent_coef=0.01".into(), false),
                ("pendulum", format!("{PENDULUM} {noise}"), update == "backprop"),
                (
                    "images",
                    "env.id=Beacon policy.conv=[[3,4,4],[2,2,1]]".into(),
                    optimizer == "kfac",
                ),
            ] {
                let name = format!("{task}-{update}-{optimizer}");
                cases.push((name, format!("{mode} {settings}"), is_stored));
            }
        }
    }
    let hidden_noise = "update=coagent coagent.activation=relu coagent.hidden_final_noise=0.2";
    let others = [
        ("hidden-noise", format!("{PENDULUM} {hidden_noise} coagent.hidden_momentum=0.5")),
        ("graph", format!("env.id=CartPole-v1 {GRAPH}")),
        ("frozen", "env.id=Acrobot-v1 update=coagent coagent.freeze_hidden=true".into()),
        ("average", "env.id=MountainCarContinuous-v0 a2c.returns=average shards=3".into()),
        ("episodic", "env.id=CartPole-v1 a2c.returns=episodic total_timesteps=3000".into()),
        ("frame-stack", format!("{PENDULUM} env.frame_stack=3 env.clip_reward=true")),
        ("one-hot", "env.id=Gridworld-v0 env.max_episode_steps=3 kfac.max_block=8".into()),
        ("shared-trunk", "env.id=MountainCar-v0 backprop.shared_trunk=true kfac.samples=9".into()),
        (
            "asynchronous",
            "env.id=CartPole-v1 a2c.asynchronous=true shards=2 threads=1 total_timesteps=1500"
                .into(),
        ),
        ("autoreset", "env.id=Autoreset critic.replays=1 shards=2 kfac.measure_every=2".into()),
    ];
    cases.extend(others.map(|(name, settings)| (name.into(), settings, true)));
    cases
}

/// Logs all actions, and optionally reports the step after each episode as an autoreset step.
struct Instrumented {
    env: Box<dyn VecEnv>,
    inserts_autoreset_steps: bool,
    was_done: Vec<bool>,
    actions: Arc<Mutex<Vec<f32>>>,
}

impl VecEnv for Instrumented {
    fn name(&self) -> &str {
        self.env.name()
    }

    fn spaces(&self) -> &Spaces {
        self.env.spaces()
    }

    fn reset(&mut self, out: &mut Step) -> Result<()> {
        self.env.reset(out)
    }

    fn step(&mut self, actions: &[f32], out: &mut Step) -> Result<()> {
        self.actions.lock().unwrap().extend(actions);
        self.env.step(actions, out)?;
        for (index, was_done) in self.was_done.iter_mut().enumerate() {
            let is_done = out.terminated[index] || out.truncated[index];
            out.is_autoreset_step[index] =
                self.inserts_autoreset_steps && std::mem::replace(was_done, is_done);
        }
        Ok(())
    }

    fn save(&self) -> Option<serde_json::Value> {
        Some(serde_json::json!([self.env.save()?, self.was_done]))
    }

    fn restore(&mut self, state: serde_json::Value) -> Result<()> {
        self.was_done = serde_json::from_value(state[1].clone()).unwrap();
        self.env.restore(state[0].clone())
    }
}

/// The environment of `config`, which appends its actions to `actions`.
fn create_factory(config: &Config, actions: Arc<Mutex<Vec<f32>>>) -> Arc<EnvFactory> {
    let settings = config.env.clone();
    Arc::new(move |copies: Copies| {
        let env = match settings.id.as_str() {
            "Beacon" => Beacon::make(copies)?,
            "Autoreset" => env::Batch::<env::builtin::CartPole>::with_time_limit(copies, Some(12)),
            _ => env::create_env_factory(&settings, EnvMode::Step)(copies)?,
        };
        Ok(Box::new(Instrumented {
            env,
            inserts_autoreset_steps: settings.id == "Autoreset",
            was_done: vec![false; copies.count],
            actions: actions.clone(),
        }))
    })
}

/// The factory to pass to a trainer, unless `config` names a built-in task.
fn create_custom_factory(config: &Config) -> Option<Arc<EnvFactory>> {
    env::builtin::find(&config.env.id).is_none().then(|| create_factory(config, Arc::default()))
}

fn create_trainer(settings: &str) -> Trainer {
    let config = create_config(&format!("{COMMON_SETTINGS} {settings}"));
    match create_custom_factory(&config) {
        Some(factory) => Trainer::with_env(config, move |copies| factory(copies)).unwrap(),
        None => Trainer::new(config).unwrap(),
    }
}

/// A hash of some values, and random projections of them for CPUs that round differently.
#[derive(Debug, Serialize, Deserialize)]
struct Digest {
    crc32: u32,
    projections: Vec<f32>,
}

impl Digest {
    fn new(values: &[f32]) -> Self {
        let project =
            |key| values.iter().zip(sample_normal(values.len(), key)).map(|(a, b)| a * b).sum();
        Self {
            crc32: crc32fast::hash(bytemuck::cast_slice(values)),
            projections: (0..4).map(project).collect(),
        }
    }
}

/// The first deterministic actions of `policy`, then its first sampled ones.
fn select_actions(policy: &Policy) -> Vec<f32> {
    let evaluate = |deterministic| {
        let actions = Arc::<Mutex<Vec<f32>>>::default();
        let factory = create_factory(&policy.config, actions.clone());
        Evaluation { episodes: 8, deterministic, seed: 3 }.run(policy, &*factory).unwrap();
        actions.lock().unwrap().iter().copied().take(64).collect::<Vec<_>>()
    };
    [true, false].map(evaluate).concat()
}

fn get_run_directory(name: &str) -> PathBuf {
    Path::new(DIRECTORY).join(name)
}

fn resume_stored_run(name: &str) -> Vec<f32> {
    let directory = copy_directory(&get_run_directory(name));
    let config = Config::read(&directory.path().join("config.toml")).unwrap();
    let resume = || {
        let changes = Resume { make_env: create_custom_factory(&config), ..Resume::default() };
        Run::resume(directory.path(), changes).unwrap()
    };
    // The second resume reads the checkpoint that the current release wrote.
    resume().train(|_| ControlFlow::Break(())).unwrap();
    let mut run = resume();
    run.train(|_| ControlFlow::Continue(())).unwrap();
    read_weights(run.trainer())
}

fn compute_digests(kind: &str) -> BTreeMap<String, Digest> {
    let cases = list_cases().into_iter().filter(|case| case.2 || kind == "trained");
    let digests = cases.map(|(name, settings, _)| {
        let values = match kind {
            "trained" => read_weights(&train_to_completion(create_trainer(&settings))),
            "resumed" => resume_stored_run(&name),
            _ => select_actions(&Policy::load(&get_run_directory(&name), Backend::Cpu).unwrap()),
        };
        (name, Digest::new(&values))
    });
    digests.collect()
}

fn assert_digests_match(kind: &str) {
    let text = fs::read_to_string(format!("{DIRECTORY}/{kind}.json")).unwrap();
    let expected: BTreeMap<String, Digest> = serde_json::from_str(&text).unwrap();
    let actual = compute_digests(kind);
    assert!(actual.keys().eq(expected.keys()));
    // The hashes were recorded with AVX2. Other vector widths sum in another order.
    let is_bit_exact = is_x86_feature_detected!("avx2") && !is_x86_feature_detected!("avx512f");
    let mismatches = actual.iter().filter(|(name, actual)| {
        let expected = &expected[*name];
        let scale = expected.projections.iter().fold(0.0_f32, |scale, x| scale.max(x.abs()));
        let mut pairs = actual.projections.iter().zip(&expected.projections);
        pairs.any(|(a, b)| (a - b).abs() > 1e-3 * scale)
            || is_bit_exact && actual.crc32 != expected.crc32
    });
    let mismatches: Vec<_> =
        mismatches.map(|(name, actual)| (name, actual, &expected[name])).collect();
    assert!(mismatches.is_empty(), "{mismatches:?}");
}

#[test]
fn short_runs_in_every_mode_end_at_the_recorded_weights() {
    assert_digests_match("trained");
}

#[test]
fn stored_checkpoints_resume_to_the_recorded_weights() {
    assert_digests_match("resumed");
}

#[test]
fn stored_policies_select_the_recorded_actions() {
    assert_digests_match("actions");
}

#[test]
#[ignore = "overwrites the recorded digests"]
fn record_digests() {
    for (name, settings, _) in list_cases().into_iter().filter(|case| case.2) {
        let directory = get_run_directory(&name);
        if directory.exists() {
            continue;
        }
        let (temporary, mut update_count) = (tempfile::tempdir().unwrap(), 0);
        let mut run = Run::create(create_trainer(&settings), temporary.path()).unwrap();
        run.train(|_| {
            update_count += 1;
            if update_count < SAVED_UPDATE_COUNT {
                ControlFlow::Continue(())
            } else {
                ControlFlow::Break(())
            }
        })
        .unwrap();
        assert!(!run.trainer().is_finished(), "{name}");
        fs::create_dir(&directory).unwrap();
        for file in
            ["config.toml", "checkpoint.safetensors", "policy.safetensors", "best.safetensors"]
        {
            fs::copy(temporary.path().join(file), directory.join(file)).unwrap();
        }
    }
    for kind in ["trained", "resumed", "actions"] {
        let lines = compute_digests(kind).into_iter().map(|(name, digest)| {
            format!("  \"{name}\": {}", serde_json::to_string(&digest).unwrap())
        });
        let text = format!("{{\n{}\n}}\n", lines.collect::<Vec<_>>().join(",\n"));
        fs::write(format!("{DIRECTORY}/{kind}.json"), text).unwrap();
    }
}
