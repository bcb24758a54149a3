//! Extreme values and sizes.

use kronrl::{
    Error, Trainer,
    env::{ObservationKind, Spaces},
    ops::{self, Matrix},
    policy::{Moments, Normalizer},
};

use crate::common::*;

/// Say which side a number is on. `offset` and `scale` disguise it, and `reward` is the reward.
fn create_sign_task(
    offset: f32,
    scale: f32,
    reward: f64,
) -> impl Fn(kronrl::env::Copies) -> kronrl::Result<Box<dyn kronrl::env::VecEnv>> {
    create_scripted_env(Spaces::discrete(3, 2), move |state, action| {
        let correct = (state[0] > offset) == (action[0] == 1.0);
        // A hidden rotation, of which the other two values say nothing useful.
        state[1] = (state[1] + 0.618).fract();
        (state[0], state[2]) = (offset + scale * (state[1] * 37.0).sin(), 5.0);
        ScriptedStep {
            reward: reward * f64::from(correct),
            truncated: state[1] > 0.99,
            ..ScriptedStep::default()
        }
    })
}

#[test]
fn extreme_scales_of_rewards_and_observations_train() {
    for (mode, (offset, scale, reward)) in MODES
        .into_iter()
        .flat_map(|mode| [(0.0, 1e-9, 1e7), (0.0, 1e12, 1e-7)].map(|case| (mode, case)))
    {
        let trainer = train_to_completion(
            Trainer::with_env(
                create_config(&format!("{mode} total_timesteps=1.5e5")),
                create_sign_task(offset, scale, reward),
            )
            .unwrap(),
        );
        let last = trainer.episodes().recent().last().unwrap();
        assert!(
            last.total_reward / reward > 0.85 * last.length as f64,
            "{mode} {scale} {reward}: {last:?}"
        );
    }
}

#[test]
fn the_smallest_problems_stay_finite() {
    let spaces =
        [Spaces::discrete(1, 1), Spaces::discrete(1, 2), Spaces::continuous(1, &[(0.0, 0.0)])];
    for (mode, spaces) in
        MODES.into_iter().flat_map(|mode| spaces.clone().map(|spaces| (mode, spaces)))
    {
        for (reward, size) in [
            (0.0, "env.n_envs=1 a2c.n_steps=1"),
            (1.0, "env.n_envs=1 a2c.n_steps=1"),
            (1.0, "env.n_envs=3 a2c.n_steps=2"),
        ] {
            let env = create_scripted_env(spaces.clone(), move |_, _| ScriptedStep {
                reward,
                terminated: true,
                ..ScriptedStep::default()
            });
            let trainer = train_to_completion(
                Trainer::with_env(
                    create_config(&format!("{mode} {size} policy.net_arch=1 total_timesteps=3000")),
                    env,
                )
                .unwrap(),
            );
            assert!(
                read_weights(&trainer).iter().all(|weight| weight.is_finite()),
                "{mode} {size}"
            );
        }
    }
}

#[test]
fn a_value_that_is_not_finite_stops_the_run_before_it_is_learned_from() {
    let cases = [
        (f32::NAN, 0.0, false, "NaN at index 1 of its observation"),
        (f32::INFINITY, 0.0, true, "inf at index 1 of its observation"),
        (0.0, f64::NEG_INFINITY, false, "-inf as its reward"),
        (0.0, 1e300, false, "1e300 as its reward"),
    ];
    for (value, reward, truncated, expected) in cases {
        let env = create_scripted_env(Spaces::discrete(2, 2), move |state, _| {
            state[0] += 1.0;
            if state[0] < 40.0 {
                return ScriptedStep { reward: 1.0, ..ScriptedStep::default() };
            }
            state[1] = value;
            ScriptedStep { reward, truncated, ..ScriptedStep::default() }
        });
        let mut trainer = Trainer::with_env(create_config(""), env).unwrap();
        trainer.update().unwrap();
        let before = (read_weights(&trainer), trainer.policy().normalizer.read_moments().unwrap());
        let error = trainer.update().unwrap_err();
        assert_eq!(
            error.to_string(),
            format!("environment `Scripted` returned {expected} (environment index 0, step 640)")
        );
        assert_eq!(
            (read_weights(&trainer), trainer.policy().normalizer.read_moments().unwrap()),
            before
        );
    }
}

#[test]
fn moments_merge_exactly_and_count_past_four_billion() {
    let values: Vec<f32> = sample_normal(600, 1)
        .iter()
        .enumerate()
        .map(|(i, x)| if i % 2 == 0 { 1e6 + x } else { 0.1 })
        .collect();
    for backend in BACKENDS {
        let matrix = Matrix::from_values(backend, 300, 2, &values).unwrap();
        let [first, rest, whole] = [0..50, 50..300, 0..300].map(|rows| {
            let mut moments = Matrix::zeros(backend, 2, 1).unwrap();
            ops::compute_moments(moments.view_mut(), matrix.rows(rows), None).unwrap();
            moments
        });
        let create_normalizer = |moments: &Moments| {
            Normalizer::new(&Spaces::discrete(2, 2), &create_config("").env, moments, backend)
                .unwrap()
        };
        let mut normalizer = create_normalizer(&Moments::download(first.view()).unwrap());
        normalizer.merge(rest.view()).unwrap();
        let (merged, expected) =
            (normalizer.read_moments().unwrap(), whole.to_vec().unwrap()[0].variance);
        assert!((merged.variance[0] - expected).abs() < 1e-9 && (expected - 1.0).abs() < 0.2);
        assert_eq!(merged.variance[1], 0.0);

        let mut normalizer = create_normalizer(&Moments { count: 1 << 33, ..merged });
        normalizer.merge(whole.view()).unwrap();
        assert_eq!(normalizer.read_moments().unwrap().count, (1 << 33) + 300);
        let observation = Matrix::from_values(backend, 1, 2, &[1e6 + 1.0, 0.1]).unwrap();
        let mut features = observation.zeros_like().unwrap();
        normalizer.encode(observation.view(), features.view_mut()).unwrap();
        assert_close(&features.to_vec().unwrap(), &[1.0, 0.0], 0.2);
    }
}

#[test]
fn a_job_too_large_for_memory_is_rejected_before_it_is_allocated() {
    for settings in [
        "policy.net_arch=1e6,1e6",
        "policy.net_arch=1e6",
        "env.n_envs=1e6 a2c.n_steps=60 policy.net_arch=4000",
    ] {
        let error =
            Trainer::new(create_config(&format!("env.id=CartPole-v1 {settings}"))).err().unwrap();
        assert!(matches!(&error, Error::Device(text) if text.contains("GB of memory")), "{error}");
    }
}

#[test]
fn the_factor_of_raw_atari_frames_is_split_into_blocks() {
    let mut spaces = Spaces::discrete(1, 6);
    (spaces.observation[0].shape, spaces.observation[0].kind) =
        (vec![210, 160, 3], ObservationKind::Image { channels_first: false, max: 255 });
    let (_, graph) = kronrl::policy::PolicySpec::new(
        &create_config("policy.net_arch=512 backprop.shared_trunk=true"),
        &spaces,
    )
    .unwrap();
    assert_eq!(graph.layers[3].fan_in(), 22_528);
    assert!(4.0 * kronrl::optim::kfac::Curvature::estimate_float_count(&graph, 4096) < 0.4e9);
}

#[test]
fn an_endless_environment_cannot_hang_an_evaluation_or_reinforce() {
    let endless = create_scripted_env(Spaces::discrete(1, 2), |_, _| ScriptedStep::default());
    let settings = create_config("a2c.returns=episodic env.n_envs=1 policy.net_arch=[]");
    let mut trainer = Trainer::with_env(settings, endless.clone()).unwrap();
    assert!(trainer.update().unwrap_err().to_string().contains("requires episodes to end"));

    let evaluation = kronrl::rollout::Evaluation { episodes: 1, deterministic: true, seed: 0 };
    assert_eq!(evaluation.run(trainer.policy(), &endless).unwrap()[0].length, 1_000_000);
}
