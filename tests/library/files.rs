//! Policies and checkpoints: exact resume, old formats and corruption.

use std::{collections::HashMap, fs, ops::ControlFlow, path::Path, sync::LazyLock};

use kronrl::{
    Policy, Run, Trainer,
    env::{self, EnvMode, Spaces},
    ops::Backend,
    report::statistics::compute_mean,
    rollout::Evaluation,
    run::{Resume, StopReason},
};
use proptest::prelude::*;
use safetensors::SafeTensors;
use serde_json::Value;

use crate::common::*;

fn train_run(mut run: Run) -> Run {
    run.train(|_| ControlFlow::Continue(())).unwrap();
    run
}

fn evaluate(policy: &Policy, episodes: usize) -> Vec<f64> {
    let episodes = Evaluation { episodes, deterministic: false, seed: 0 }
        .run(policy, &env::create_env_factory(&policy.config.env, EnvMode::Step))
        .unwrap();
    episodes.iter().map(|episode| episode.total_reward).collect()
}

#[test]
fn a_run_interrupted_between_refreshes_ends_as_an_uninterrupted_one() {
    let extras = [
        "optimizer=adam env.frame_stack=3",
        "optimizer=sgd a2c.returns=average",
        "a2c.returns=episodic",
        "a2c.final_noise=0.2",
        "update=coagent coagent.activation=relu coagent.hidden_final_noise=0.2",
        "critic.replays=2 critic.memory=1000",
        "critic.replays=2 optimizer=adam",
        "kfac.measure_every=2 device=cpu-libtorch",
        "kfac.inversion_delay=2",
        "device=cpu-libtorch precision=bf16 critic.replays=1 critic.memory=700",
    ];
    for mode in MODES.into_iter().chain(extras) {
        let settings = create_config(&format!(
            "env.id=Pendulum-v1 env.max_episode_steps=50 shards=2 total_timesteps=6000 eval.every=700 {mode}"
        ));
        let directory = tempfile::tempdir().unwrap();
        let mut run =
            Run::create(Trainer::new(settings.clone()).unwrap(), directory.path()).unwrap();
        let mut updates = 0;
        let mut every_third = |_: &Trainer| {
            updates += 1;
            if updates % 3 == 0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        while run.train(&mut every_third).unwrap().stop_reason == StopReason::Interrupted {
            drop(run);
            run = Run::resume(directory.path(), Resume::default()).unwrap();
        }
        // The uninterrupted trainer also never evaluates.
        assert!(read_weights(run.trainer()) == read_weights(&train(settings)), "{mode}");
    }
}

#[test]
fn a_policy_file_alone_acts_as_the_trainers_policy_does() {
    let settings = "update=coagent coagent.hidden_final_noise=0.2 env.frame_stack=2";
    let trainer =
        train(create_config(&format!("env.id=Pendulum-v1 {settings} total_timesteps=5000")));
    let file = tempfile::NamedTempFile::new().unwrap();
    trainer.policy().save(file.path()).unwrap();
    assert_eq!(
        evaluate(&Policy::load(file.path(), Backend::Cpu).unwrap(), 3),
        evaluate(trainer.policy(), 3)
    );
}

#[test]
fn evaluation_does_not_favour_short_episodes() {
    // The first action decides, at even odds, between an episode of 1 step and one of 50.
    let env = create_scripted_env(Spaces::discrete(1, 2), |state, action| {
        state[0] += 1.0;
        ScriptedStep {
            reward: 1.0,
            terminated: state[0] == 50.0 || (state[0] == 1.0 && action[0] == 0.0),
            ..ScriptedStep::default()
        }
    });
    let policy = Policy::new(&create_config(""), &Spaces::discrete(1, 2), Backend::Cpu).unwrap();
    let lengths = (0..30).flat_map(|seed| {
        Evaluation { episodes: 19, deterministic: false, seed }.run(&policy, &env).unwrap()
    });
    let lengths: Vec<f64> = lengths.map(|episode| episode.length as f64).collect();
    assert_eq!(lengths.len(), 30 * 19);
    assert!((compute_mean(lengths) - 25.5).abs() < 3.5);
}

#[test]
fn files_of_format_1_still_load() {
    let stored = Path::new("tests/data/format-1/solved-cartpole");
    let policy = Policy::load(stored, Backend::Cpu).unwrap();
    assert!(compute_mean(evaluate(&policy, 20)) > 400.0);

    let copy = copy_directory(stored);
    let run =
        Run::resume(copy.path(), Resume { steps: Some(70_000), ..Resume::default() }).unwrap();
    assert_eq!(read_weights(run.trainer()), policy.network.weight_values().unwrap().concat());
    assert!(train_run(run).trainer().episodes().mean_return().unwrap() > 400.0);
}

#[test]
fn the_shipped_policies_earn_their_scores() {
    let table = fs::read_to_string("models/README.md").unwrap();
    let rows = table
        .lines()
        .filter(|line| line.contains(".safetensors` |"))
        .map(|line| line.split('|').map(|cell| cell.trim_matches([' ', '`'])).collect::<Vec<_>>());
    let mut checked = 0;
    for row in rows {
        let policy = Policy::load(&Path::new("models").join(row[1]), Backend::Cpu).unwrap();
        let stated: f64 = row[2].replace('−', "-").parse().unwrap();
        let episodes = match (policy.config.env.is_python(), policy.spaces().images().count()) {
            (false, _) => 100,
            (true, 0) => 20,
            (true, _) => 3,
        };
        let actual = compute_mean(evaluate(&policy, episodes));
        assert!(actual >= stated - 0.2 * stated.abs(), "{} earns {actual}", row[1]);
        checked += 1;
    }
    assert_eq!(checked, fs::read_dir("models").unwrap().count() - 1);
}

static SMALL_RUN: LazyLock<HashMap<&str, Vec<u8>>> = LazyLock::new(|| {
    let directory = tempfile::tempdir().unwrap();
    let settings = create_config(
        "env.id=Pendulum-v1 update=coagent env.n_envs=2 env.max_episode_steps=30 policy.net_arch=3 critic.replays=1 total_timesteps=96 eval.episodes=0",
    );
    train_run(Run::create(Trainer::new(settings).unwrap(), directory.path()).unwrap());
    ["config.toml", "checkpoint.safetensors"]
        .map(|name| (name, fs::read(directory.path().join(name)).unwrap()))
        .into()
});

/// Resumes the small run from this checkpoint, and trains a little if that is accepted.
fn resume_from(checkpoint: &[u8]) -> kronrl::Result<()> {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("config.toml"), &SMALL_RUN["config.toml"]).unwrap();
    fs::write(directory.path().join("checkpoint.safetensors"), checkpoint).unwrap();
    let mut run = Run::resume(directory.path(), Resume { steps: Some(200), ..Resume::default() })?;
    run.train(|_| ControlFlow::Break(())).map(drop)
}

/// The checkpoint with its header edited, and with a checksum to match.
fn edit_header(edit: impl FnOnce(&mut Value)) -> Vec<u8> {
    let bytes = &SMALL_RUN["checkpoint.safetensors"];
    let mut header: Value = serde_json::from_str(
        &SafeTensors::read_metadata(bytes).unwrap().1.metadata().as_ref().unwrap()["kronrl"],
    )
    .unwrap();
    edit(&mut header);
    let mut tensors = SafeTensors::deserialize(bytes).unwrap().tensors();
    tensors.sort_by(|a, b| a.0.cmp(&b.0));
    let summed = [header["content"].to_string().into_bytes()]
        .into_iter()
        .chain(tensors.iter().map(|(_, tensor)| tensor.data().into()));
    header["crc32"] = crc32fast::hash(&summed.collect::<Vec<_>>().concat()).into();
    safetensors::serialize(tensors, Some([("kronrl".into(), header.to_string())].into())).unwrap()
}

#[test]
fn truncated_foreign_and_newer_files_are_named_as_such() {
    let whole = &SMALL_RUN["checkpoint.safetensors"];
    resume_from(&edit_header(|_| ())).unwrap();
    let foreign =
        safetensors::serialize(SafeTensors::deserialize(whole).unwrap().tensors(), None).unwrap();
    let cases = [
        (whole[..whole.len() - 1].to_vec(), "truncated"),
        (Vec::new(), "truncated"),
        (foreign, "another program wrote it"),
        (
            edit_header(|header| header["format"] = 3.into()),
            "has format 3, and this kronrl reads up to format 2",
        ),
        (
            fs::read("tests/data/format-1/solved-cartpole/policy.safetensors").unwrap(),
            "is not a kronrl checkpoint: it is a policy",
        ),
    ];
    for (bytes, expected) in cases {
        let error = resume_from(&bytes).unwrap_err().to_string();
        assert!(error.contains("checkpoint.safetensors") && error.contains(expected), "{error}");
    }
}

/// The JSON pointer of everything inside `value`.
fn list_pointers(value: &Value, at: &str) -> Vec<String> {
    let children: Vec<(String, &Value)> = match value {
        Value::Array(items) => items
            .iter()
            .enumerate()
            .take(3)
            .map(|(index, item)| (index.to_string(), item))
            .collect(),
        Value::Object(fields) => fields.iter().map(|(key, field)| (key.clone(), field)).collect(),
        _ => Vec::new(),
    };
    children
        .into_iter()
        .flat_map(|(key, child)| list_pointers(child, &format!("{at}/{key}")))
        .chain([at.into()])
        .collect()
}

proptest! {
    #![proptest_config(create_seeded_cases(400))]

    #[test]
    fn a_changed_byte_is_noticed(at: prop::sample::Index, flip in 1..=255_u8) {
        let mut bytes = SMALL_RUN["checkpoint.safetensors"].clone();
        let at = at.index(bytes.len());
        // The header is padded with spaces, and other white space there is harmless.
        prop_assume!(bytes[at] != b' ');
        bytes[at] ^= flip;
        prop_assert!(resume_from(&bytes).is_err());
    }

    #[test]
    fn a_forged_header_causes_no_panic_or_huge_allocation(at: prop::sample::Index, new in prop::sample::select(vec!["0", "1", "7", "-1", "4000000000", "9000000000000000000", "1e30", "null", "[]", "\"x\""])) {
        let _ = resume_from(&edit_header(|header| {
            let pointer = at.get(&list_pointers(&header["content"], "/content")).clone();
            *header.pointer_mut(&pointer).unwrap() = serde_json::from_str(new).unwrap();
        }));
    }
}
