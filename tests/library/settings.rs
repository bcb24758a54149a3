//! Parsing and validation of settings, and the effect of each on a run.

use kronrl::{
    Config,
    config::{BUILTIN_ENV_IDS, KeyClass, Override},
    env::builtin,
    ops::Activation,
};
use proptest::prelude::*;

use crate::common::*;

fn get_load_error(settings: &str) -> String {
    Config::load("CartPole-v1", &parse_overrides(settings)).unwrap_err().to_string()
}

#[test]
fn numbers_and_lists_parse_in_lenient_notations() {
    let file =
        Config::from_toml("\u{feff}total_timesteps = 2e6\r\n[a2c]\r\ngamma = 1\r\n", "a file")
            .unwrap();
    assert_eq!(file, create_config("total_timesteps=2_000_000 a2c.gamma=1."));
    assert_eq!(
        create_config("policy.net_arch=8,8 env.norm_obs=False a2c.gamma=.9"),
        create_config("policy.net_arch=[8,8] env.norm_obs=false a2c.gamma=0.9")
    );
    assert_eq!(
        create_config("policy.net_arch=8 critic.net_arch=4"),
        create_config("policy={net_arch=[8]} critic.net_arch=[4]")
    );
    assert_eq!(
        create_config("env.id=A env.kwargs.wind=True env.kwargs.map.size=4").env.kwargs.to_string(),
        "wind = true\n\n[map]\nsize = 4\n"
    );
}

#[test]
fn an_error_names_the_key_its_source_location_and_a_suggestion() {
    let error = Config::from_toml("seed = 1\n\n[a2c]\ngama = 0.9\n", "hopper.toml").unwrap_err();
    assert_eq!(
        error.to_string(),
        "unknown setting `a2c.gama` in hopper.toml, line 4\n  did you mean `a2c.gamma`?"
    );
    let cases = [
        ("gamma=0.9", "did you mean `a2c.gamma`"),
        ("a2c.gamma=1.5", "`a2c.gamma` must be a number from 0 to 1, not 1.5"),
        ("a2c.gamma=nan", "must be a number"),
        ("a2c.gamma=high", "`a2c.gamma` cannot be \"high\""),
        ("env.n_envs=2.5", "must be an integer"),
        ("env.n_envs=0", "must be an integer from 1"),
        ("kfac.damping=0", "must be a number above 0"),
        ("policy.activation=rleu", "did you mean `relu`"),
        ("device=gpu", "unknown device"),
        ("learning_rate=0.1", "use `kfac.kl`"),
        ("adam.learning_rate=0.1", "has no effect under optimizer = \"kfac\": use `kfac.kl`"),
        ("adam.learning_rate=0.1 optimizer=sgd", "use `sgd.learning_rate`"),
        ("learning_rate=0.1 optimizer=adam", "did you mean `adam.learning_rate`"),
        ("coagent.sigma=0.1", "use `--update coagent`"),
        ("precision=bf16 device=cpu", "`precision` has no effect with device = \"cpu\""),
        ("kfac.inversion_delay=1025", "must be an integer from 0 to 1024"),
        ("critic.replays=1 a2c.returns=episodic", "has no effect with episodic returns"),
        ("env.n_envs=1e6 a2c.n_steps=1e6", "must be at most"),
    ];
    for (settings, expected) in cases {
        assert!(
            get_load_error(settings).contains(expected),
            "{settings}: {}",
            get_load_error(settings)
        );
    }
}

#[test]
fn every_config_file_round_trips_through_toml() {
    let files = std::fs::read_dir("configs")
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.is_file());
    for path in files {
        let config = Config::load(path.to_str().unwrap(), &[]).unwrap();
        assert_eq!(Config::from_toml(&config.to_toml().unwrap(), "a copy").unwrap(), config);
        if path.file_stem().unwrap() == config.env.python_task().1 {
            let mut prefixed =
                Config::load(&format!("gym:{}", config.env.python_task().1), &[]).unwrap();
            prefixed.env.id.clone_from(&config.env.id);
            assert_eq!(prefixed, config, "{} is not compiled in", path.display());
        }
    }
}

#[test]
fn presets_apply_across_sources_and_mujoco_versions() {
    let load_preset = |id: &str| {
        let mut config = load_preset(id, "");
        config.env.id.clear();
        config
    };
    for (id, equivalent) in [
        ("envpool:Ant-v4", "configs/Ant-v4.toml"),
        ("Hopper-v5", "configs/Hopper-v4.toml"),
        ("envpool:Walker2d-v5", "configs/Walker2d-v4.toml"),
        ("envpool:Breakout-v5", "configs/atari.toml"),
        ("envpool:Humanoid-v5", "Untuned-v0"),
        ("Own-v5", "Untuned-v0"),
    ] {
        assert_eq!(load_preset(id), load_preset(equivalent), "{id}");
    }
}

#[test]
fn policy_layer_overrides_reset_the_coagent_layers_of_a_preset() {
    let load_layers = |settings: &str| {
        let config = load_preset("HalfCheetah-v4", settings);
        (config.policy_widths(), config.policy_activation())
    };
    assert_eq!(load_layers(""), (vec![64, 64], Activation::Tanh));
    assert_eq!(load_layers("update=coagent"), (vec![64, 32], Activation::Relu));
    assert_eq!(
        load_layers("update=coagent policy.net_arch=8,8 policy.activation=tanh"),
        (vec![8, 8], Activation::Tanh)
    );
}

#[test]
fn builtin_env_ids_match_the_builtin_tasks() {
    assert!(builtin::ALL.iter().map(|task| task.id).eq(BUILTIN_ENV_IDS));
}

#[test]
fn key_classes_contain_the_expected_settings() {
    let list_members = |class: KeyClass| {
        let keys = Config::default().entries().unwrap().into_iter().map(|(key, _)| key);
        keys.filter(|key| class.contains(key)).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(list_members(KeyClass::Selector), "update optimizer");
    assert_eq!(
        list_members(KeyClass::Resumable),
        "total_timesteps device precision threads env.workers env.timeout kfac.inversion_delay \
         log.every eval.episodes eval.every eval.deterministic eval.target_return checkpoint.every"
    );
    assert_eq!(
        list_members(KeyClass::RunOption),
        "device precision threads shards init env.workers env.timeout log.every eval.episodes \
         eval.every eval.deterministic eval.target_return checkpoint.every"
    );
    assert_eq!(
        list_members(KeyClass::IgnoredForGrouping),
        "seed device threads shards env.workers env.timeout env.info_keys log.every eval.episodes \
         eval.every checkpoint.every"
    );
    let with_run_options =
        create_config("seed=3 precision=bf16 shards=2 env.timeout=5 eval.every=9");
    assert_eq!(with_run_options.without_run_options(), create_config("seed=3"));
}

#[test]
fn precision_separates_groups_of_runs_and_device_does_not() {
    let get_entries = |settings| create_config(settings).grouping_entries().unwrap();
    assert_eq!(get_entries("device=cpu"), get_entries("device=cuda seed=1"));
    assert_ne!(get_entries("device=cuda"), get_entries("device=cuda precision=bf16"));
}

#[test]
fn every_active_setting_changes_the_run() {
    let changes = [
        "total_timesteps=2000",
        "seed=1",
        "shards=2",
        "n_envs=5",
        "max_episode_steps=7",
        "norm_obs=false",
        "clip_obs=0.5",
        "norm_reward=false",
        "clip_reward=true",
        "frame_stack=2",
        "n_steps=9",
        "returns=average",
        "gamma=0.5",
        "final_noise=0.5",
        "gae_lambda=0.5",
        "normalize_advantage=false",
        "ent_coef=0.5",
        "ent_schedule=cosine",
        "vf_coef=0.001",
        "net_arch=5",
        "activation=relu",
        "log_std_init=-2",
        "shared_trunk=true",
        "units=bernoulli",
        "replays=2",
        "memory=1",
        "sigma=0.5",
        "epsilon=0.5",
        "freeze_hidden=true",
        "hidden_final_noise=0.5",
        "hidden_kl=1e-5",
        "hidden_momentum=0.123",
        "hidden_rate_scale=3",
        "kl=1e-5",
        "schedule=constant",
        "max_step=1e-3",
        "momentum=0.123",
        "critic_kl=1e-5",
        "critic_max_step=1e-3",
        "damping=1",
        "decay=0.1",
        "samples=3",
        "measure_every=3",
        "refresh_every=1",
        "max_block=2",
        "learning_rate=0.1",
        "max_grad_norm=1e-3",
        "alpha=0.5",
        "eps=0.1",
        "beta1=0.5",
        "beta2=0.5",
        "asynchronous=true",
        "modules=[{name='m',inputs=['observation'],output='action'}]",
    ];
    // These select the mode or the hardware, or have their own tests.
    let elsewhere = [
        "update",
        "optimizer",
        "device",
        "precision",
        "kfac.inversion_delay",
        "threads",
        "init",
        "env.id",
        "env.kwargs",
        "env.wrappers",
        "a2c.advantage_decay",
        "log.",
        "eval.",
        "checkpoint.",
    ];
    for (update, optimizer) in [
        ("backprop", "kfac"),
        ("coagent", "kfac"),
        ("coagent", "rmsprop"),
        ("backprop", "adam"),
        ("backprop", "sgd"),
    ] {
        let base = format!(
            "env.id=Pendulum-v1 update={update} optimizer={optimizer} total_timesteps=1000 env.n_envs=4 policy.net_arch=6 a2c.ent_coef=0.1 critic.replays=1 threads=1"
        );
        let trainer = train(create_config(&base));
        for key in create_config(&base)
            .active_keys(Some(trainer.policy().spaces()))
            .iter()
            .filter(|key| !elsewhere.iter().any(|prefix| key.starts_with(prefix)))
        {
            let name = format!("{}=", key.rsplit('.').next().unwrap());
            let value = changes
                .iter()
                .find_map(|change| change.strip_prefix(&name))
                .unwrap_or_else(|| panic!("no change is listed for {key}"));
            let mut changed = create_config(&base);
            changed.set_all(&[Override::new(key, value)]).unwrap();
            assert!(
                read_weights(&train(changed)) != read_weights(&trainer),
                "{key} has no effect under {update} and {optimizer}"
            );
        }
    }
}

proptest! {
    #![proptest_config(create_seeded_cases(300))]

    #[test]
    fn mutated_settings_round_trip_or_return_a_config_error(edits in prop::collection::vec((any::<prop::sample::Index>(), 0..12_usize, "[-+.,=\\[\\]{}\"'#_e0-9a-z\n ]{0,6}"), 1..4)) {
        let text = load_preset("configs/hybrid.toml", "").to_toml().unwrap();
        let mut text: String = text.lines().filter(|line| !line.starts_with('#')).flat_map(|line| [line, "\n"]).collect();
        for (position, deleted_len, inserted) in edits {
            let position = position.index(text.len());
            text.replace_range(position..text.len().min(position + deleted_len), &inserted);
        }
        match Config::from_toml(&text, "mutated").and_then(|config| config.validate().map(|()| config)) {
            Ok(config) => prop_assert_eq!(Config::from_toml(&config.to_toml().unwrap(), "again").unwrap(), config),
            Err(error) => prop_assert!(matches!(error, kronrl::Error::Config(_))),
        }
    }
}
