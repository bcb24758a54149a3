//! The device-resident update, on `cpu-libtorch`. `examples/cuda_check.rs` compares it with the CPU.

use std::{fs, ops::ControlFlow};

use kronrl::{
    Config, Error, Run, Trainer,
    config::{Auto, Precision},
    env::{Batch, Spaces, builtin},
    run::Resume,
};

use crate::common::*;

#[test]
fn later_updates_replay_the_same_commands_at_other_points_of_every_schedule_without_a_download() {
    let schedules = "a2c.ent_coef=0.01 a2c.ent_schedule=cosine a2c.final_noise=0.2";
    let extras = [
        "optimizer=adam",
        "optimizer=sgd a2c.returns=average",
        "shards=2 precision=bf16",
        "update=coagent coagent.hidden_final_noise=0.2 critic.replays=2",
    ];
    for mode in MODES.into_iter().chain(extras) {
        let settings = format!(
            "env.id=Pendulum-v1 env.max_episode_steps=7 device=cpu-libtorch total_timesteps=12800 {schedules} {mode}"
        );
        let mut trainer = Trainer::new(create_config(&settings)).unwrap();
        let mut run_updates = |count| {
            (0..count).for_each(|_| trainer.update().unwrap());
            (trainer.queue_statistics(), read_weights(&trainer))
        };
        // By now each sequence has occurred twice, those around K-FAC's refreshes included.
        let (early, early_weights) = run_updates(16);
        let (late, late_weights) = run_updates(30);
        assert!(late_weights != early_weights);
        // A graph is replayed only for commands with the same names, addresses, shapes and constants.
        assert!(late.replay_count >= early.replay_count + 2 * 30, "{mode}: {late:?}");
        assert_eq!(
            (late.eager_count, late.download_count, late.fallback_reason),
            (early.eager_count, 0, None),
            "{mode}"
        );
    }
}

#[test]
fn a_resident_task_trains_as_the_same_task_on_the_host_does() {
    for device in ["cpu", "cpu-libtorch"] {
        let settings = create_config(&format!(
            "env.id=Acrobot-v1 total_timesteps=12000 shards=1 device={device}"
        ));
        let host = train_to_completion(
            Trainer::with_env(settings.clone(), Batch::<builtin::Acrobot>::make).unwrap(),
        );
        let resident = train(settings);
        assert!(
            resident.episodes().count() > 0
                && resident.episodes().recent().eq(host.episodes().recent())
        );
        assert_close(&read_weights(&resident), &read_weights(&host), 1e-4);
    }
}

#[test]
fn a_delayed_inversion_comes_into_use_after_exactly_its_delay() {
    // The second refresh starts in update 5. Until then only the first, which is never delayed, is used.
    let train_updates = |settings: &str, count: usize| {
        let mut trainer =
            Trainer::new(create_config(&format!("env.id=CartPole-v1 {settings}"))).unwrap();
        (0..count).for_each(|_| trainer.update().unwrap());
        read_weights(&trainer)
    };
    for delay in [0, 1, 3] {
        let delayed = format!("kfac.inversion_delay={delay}");
        assert!(
            train_updates(&delayed, 4 + delay)
                == train_updates("kfac.refresh_every=100", 4 + delay)
        );
        assert!(
            train_updates(&delayed, 5 + delay)
                != train_updates("kfac.refresh_every=100", 5 + delay)
        );
    }
}

#[test]
fn a_gradient_that_is_not_finite_skips_every_step_and_is_reported() {
    for (mode, device) in
        MODES.into_iter().flat_map(|mode| ["cpu", "cpu-libtorch"].map(|device| (mode, device)))
    {
        // From the fourth rollout on, the unnormalised rewards overflow the gradient's norm.
        let env = create_scripted_env(Spaces::discrete(1, 2), |state, action| {
            state[0] += 1.0;
            ScriptedStep {
                reward: f64::from(action[0]) * if state[0] > 48.0 { 1e38 } else { 1.0 },
                ..ScriptedStep::default()
            }
        });
        let settings = create_config(&format!(
            "{mode} device={device} env.norm_reward=false env.norm_obs=false"
        ));
        let mut trainer = Trainer::with_env(settings, env).unwrap();
        (0..3).for_each(|_| trainer.update().unwrap());
        let before = read_weights(&trainer);
        let result = trainer.update().and_then(|()| trainer.update());
        assert!(matches!(result, Err(Error::Diverged(_))), "{mode} {device}");
        assert!(read_weights(&trainer) == before, "{mode} {device}");
    }
}

#[test]
fn each_precision_changes_the_result_only_by_its_rounding() {
    let train_with = |precision: &str| {
        read_weights(&train(create_config(&format!(
            "env.id=Pendulum-v1 device=cpu-libtorch total_timesteps=1024 precision={precision}"
        ))))
    };
    let (exact, rounded) = (train_with("f32"), train_with("bf16"));
    assert!(train_with("auto") == exact && rounded != exact);
    assert_close(&rounded, &exact, 0.01);
}

#[test]
fn a_format_1_run_keeps_the_behavior_that_it_was_trained_with() {
    let directory = copy_directory("tests/data/format-1/inactive-replays".as_ref());
    let path = directory.path().join("config.toml");
    assert!(fs::read_to_string(&path).unwrap().contains("replays = 2"));
    for _ in 0..2 {
        let mut run =
            Run::resume(directory.path(), Resume { steps: Some(600), ..Resume::default() })
                .unwrap();
        run.train(|_| ControlFlow::Break(())).unwrap();
        for config in [run.trainer().config(), &Config::read(&path).unwrap()] {
            assert_eq!(
                (config.critic.replays, config.precision, config.kfac.inversion_delay),
                (0, Precision::F32, Auto::Given(0))
            );
        }
    }
}

#[test]
fn the_default_inversion_delay_is_long_only_for_a_task_on_the_device() {
    for (settings, delay) in [
        ("device=cpu", 0),
        ("device=cpu-libtorch env.frame_stack=2", 1),
        ("device=cpu-libtorch", 4),
    ] {
        let [actual, expected] = ["auto".into(), delay.to_string()].map(|delay| {
            read_weights(&train(create_config(&format!(
                "env.id=CartPole-v1 total_timesteps=2000 {settings} kfac.inversion_delay={delay}"
            ))))
        });
        assert!(actual == expected, "{settings}");
    }
}
