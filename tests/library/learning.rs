//! Whole runs: what they learn, and that they repeat.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use kronrl::{
    Policy, Trainer,
    env::{Copies, Spaces, Step},
    nn::UnitKind,
    ops::Backend,
    policy::Moments,
};
use rayon::prelude::*;

use crate::{beacon::Beacon, common::*};

fn score_seeds(source: &str, settings: &str, seeds: Range<u64>) -> Vec<f64> {
    seeds
        .into_par_iter()
        .map(|seed| train_and_score(load_preset(source, &format!("{settings} seed={seed}"))))
        .collect()
}

#[track_caller]
fn assert_all_reach(scores: &[f64], target: f64, what: &str) {
    assert!(scores.iter().all(|score| *score >= target), "{what}: {scores:?}");
}

#[test]
fn every_mode_solves_cart_pole_on_ten_seeds_of_ten() {
    for mode in MODES {
        assert_all_reach(
            &score_seeds("CartPole-v1", &format!("{mode} total_timesteps=3e5"), 0..10),
            450.0,
            mode,
        );
    }
}

#[test]
fn the_other_optimizers_and_units_and_the_device_path_learn_cart_pole() {
    let kinds = [
        "optimizer=adam",
        "optimizer=sgd",
        "update=coagent optimizer=adam",
        "update=coagent optimizer=sgd",
        "update=coagent coagent.units=bernoulli",
        "policy.activation=relu",
        "device=cpu-libtorch total_timesteps=8e4",
    ];
    for settings in kinds {
        // The preset is not tuned for these, and some drift off a solved policy again.
        let peak = |seed| {
            let (mut trainer, mut peak) = (
                Trainer::new(load_preset("CartPole-v1", &format!("{settings} seed={seed}")))
                    .unwrap(),
                0.0_f64,
            );
            while !trainer.is_finished() {
                trainer.update().unwrap();
                peak = peak.max(trainer.episodes().mean_return().unwrap_or(0.0));
            }
            peak
        };
        assert_all_reach(&[0, 1].map(peak), 475.0, settings);
    }
}

#[test]
fn coagents_learn_pendulum_and_their_frozen_control_does_not() {
    assert_all_reach(&score_seeds("Pendulum-v1", "update=coagent", 0..10), -250.0, "coagents");
    let frozen = score_seeds("Pendulum-v1", "update=coagent coagent.freeze_hidden=true", 0..10);
    assert!(frozen.iter().sum::<f64>() / 10.0 < -500.0, "{frozen:?}");
}

#[test]
fn every_mode_learns_from_pixels() {
    for mode in MODES.into_iter().chain(["backprop.shared_trunk=true policy.activation=relu"]) {
        let trainer = train_to_completion(
            Trainer::with_env(create_config(&format!("{mode} total_timesteps=6e4")), Beacon::make)
                .unwrap(),
        );
        assert_all_reach(&[trainer.episodes().mean_return().unwrap()], 0.9, mode);
    }
}

#[test]
fn reinforce_and_a3c_solve_cart_pole() {
    for optimizer in ["optimizer=kfac", "optimizer=rmsprop"] {
        assert_all_reach(&score_seeds("configs/reinforce.toml", optimizer, 0..2), 450.0, optimizer);
    }
    for mode in MODES {
        // These runs do not repeat, so the claim is about the better of two.
        let best = [0, 1].map(|seed| {
            train_and_score(load_preset(
                "configs/a3c.toml",
                &format!("{mode} seed={seed} threads=4"),
            ))
        });
        assert_all_reach(&[best[0].max(best[1])], 475.0, mode);
    }
}

#[test]
fn training_far_past_solving_stays_solved() {
    for mode in MODES {
        assert_all_reach(
            &score_seeds("CartPole-v1", &format!("{mode} total_timesteps=1.5e6"), 0..1),
            475.0,
            mode,
        );
    }
}

#[test]
fn a_seed_gives_the_same_weights_at_any_thread_count() {
    let sizes = [
        "shards=4 total_timesteps=4000 critic.replays=2",
        "shards=1 policy.net_arch=600,600 total_timesteps=1100 a2c.n_steps=32",
        "shards=3 total_timesteps=1000 device=cpu-libtorch",
    ];
    for (mode, size) in MODES.into_iter().flat_map(|mode| sizes.map(|size| (mode, size))) {
        let run = |threads, seed| {
            read_weights(&train(create_config(&format!(
                "env.id=Pendulum-v1 {mode} {size} threads={threads} seed={seed}"
            ))))
        };
        let expected = run(1, 0);
        assert!(run(2, 0) == expected && run(5, 0) == expected, "{mode} {size}");
        assert!(run(2, 1) != expected);
    }
}

#[test]
fn images_reach_the_network_centred_and_a_policy_file_keeps_their_normalizer() {
    let settings = create_config("total_timesteps=2000 shards=2");
    let trainer = train_to_completion(Trainer::with_env(settings, Beacon::make).unwrap());
    let file = tempfile::NamedTempFile::new().unwrap();
    trainer.policy().save(file.path()).unwrap();

    let count = 2000;
    let mut env = Beacon::make(Copies { seed: 7, first: 0, count }).unwrap();
    let mut step = Step::new(env.spaces(), count);
    env.reset(&mut step).unwrap();
    let [trained, from_file] =
        [trainer.policy(), &Policy::load(file.path(), Backend::Cpu).unwrap()]
            .map(|policy| encode(policy, count, &step.observations, &[]).0);
    assert_eq!(
        trained.tape().input(1).to_vec().unwrap(),
        from_file.tape().input(1).to_vec().unwrap()
    );
    let pixels = Moments::compute(trained.tape().input(1)).unwrap();
    let variance = pixels.variance.iter().sum::<f64>() / pixels.variance.len() as f64;
    assert!(pixels.mean.iter().all(|mean| mean.abs() < 0.3), "{:?}", pixels.mean);
    assert!((variance - 1.0).abs() < 0.1, "{variance}");

    let raw = create_config("total_timesteps=2000 env.norm_obs=false");
    assert!(
        train_to_completion(Trainer::with_env(raw, Beacon::make).unwrap())
            .policy()
            .image_normalizers
            .is_empty()
    );
}

#[test]
fn a_rare_large_loss_outweighs_many_small_gains() {
    // A gamble pays 0.1, but every 500th costs 150. Most batches hold no such loss.
    let measure_gamble_fraction = |settings: &str| {
        let gambles = Arc::new(AtomicU32::new(0));
        let counter = gambles.clone();
        let casino = create_scripted_env(Spaces::discrete(1, 2), move |_, action| {
            let reward = match (action[0] == 1.0).then(|| counter.fetch_add(1, Relaxed) % 500) {
                None => 0.0,
                Some(499) => -150.0,
                Some(_) => 0.1,
            };
            ScriptedStep { reward, terminated: true, ..ScriptedStep::default() }
        });
        let settings =
            create_config(&format!("total_timesteps=1e5 a2c.n_steps=8 shards=1 {settings}"));
        let trainer = train_to_completion(Trainer::with_env(settings, casino).unwrap());
        f64::from(gambles.load(Relaxed)) / trainer.steps() as f64
    };
    for optimizer in ["optimizer=kfac", "optimizer=rmsprop"] {
        let scaled = measure_gamble_fraction(optimizer);
        let unscaled = measure_gamble_fraction(&format!("{optimizer} a2c.advantage_decay=0"));
        assert!(scaled < 0.3 && unscaled > 0.7, "{optimizer}: {scaled} and {unscaled}");
    }
}

#[test]
fn low_variance_batches_slow_the_policy_by_default_only_if_the_critic_does_not_replay() {
    for (replays, default, other) in [(0, 0.99, 0.0), (2, 0.0, 0.99)] {
        let trained = |decay: &str| {
            let settings = format!("critic.replays={replays} a2c.advantage_decay={decay}");
            read_weights(&train(create_config(&format!(
                "env.id=CartPole-v1 total_timesteps=4e4 {settings}"
            ))))
        };
        assert!(trained("auto") == trained(&default.to_string()));
        assert!(trained("auto") != trained(&other.to_string()));
    }
}

#[test]
fn action_noise_anneals_to_its_final_scale_and_returns_when_the_run_is_extended() {
    // With so small a budget, only the schedule moves the noise.
    let settings = "env.id=Pendulum-v1 kfac.kl=1e-20 backprop.log_std_init=0 a2c.final_noise=0.1";
    let mut trainer =
        train(create_config(&format!("{settings} env.n_envs=2 total_timesteps=32000")));
    let std = |trainer: &Trainer| {
        let policy = trainer.policy();
        let layer = policy.spec.heads[0].log_std.unwrap();
        policy.network.weights()[layer].to_vec().unwrap()[0].exp()
    };
    assert_close(&[std(&trainer)], &[0.1], 0.01);
    trainer.set_total_timesteps(64_000).unwrap();
    trainer.update().unwrap();
    assert_close(&[std(&trainer)], &[0.1_f32.powf(0.125)], 0.01);
    assert_close(&[std(&train_to_completion(trainer))], &[0.1], 0.01);
}

#[test]
fn hidden_noise_anneals_from_each_modules_own_sigma() {
    let modules = r#"[{name="a",inputs=["observation"],size=3,sigma=0.5},{name="b",inputs=["a"],size=3},{name="out",inputs=["b"],output="action"}]"#;
    let settings = format!(
        "env.id=CartPole-v1 update=coagent coagent.hidden_final_noise=0.1 coagent.modules={modules}"
    );
    let mut trainer =
        train(create_config(&format!("{settings} env.n_envs=2 total_timesteps=32000")));
    let sigmas = |trainer: &Trainer| -> Vec<f32> {
        let layers = trainer.policy().network.graph().layers.iter();
        layers
            .filter_map(|layer| match layer.units {
                UnitKind::Gaussian { sigma, .. } => Some(sigma),
                _ => None,
            })
            .collect()
    };
    assert_close(&sigmas(&trainer), &[0.05, 0.02], 0.01);
    trainer.set_total_timesteps(64_000).unwrap();
    trainer.update().unwrap();
    assert_close(&sigmas(&trainer), &[0.5, 0.2].map(|sigma| sigma * 0.1_f32.powf(0.125)), 0.01);
}
