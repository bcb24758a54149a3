//! The critic's steps on replayed batches.

use kronrl::{Trainer, env::Spaces};

use crate::{beacon::Beacon, common::*};

/// The critic's largest error on a walk of eight steps that each pay 1, after few updates.
fn measure_value_error(settings: &str) -> f32 {
    let walk = create_scripted_env(Spaces::discrete(1, 2), |state, _| {
        state[0] += 1.0;
        ScriptedStep { reward: 1.0, terminated: state[0] == 8.0, ..ScriptedStep::default() }
    });
    let settings = create_config(&format!(
        "a2c.gamma=1 a2c.n_steps=3 env.n_envs=16 env.norm_reward=false total_timesteps=576 {settings}"
    ));
    let trainer = train_to_completion(Trainer::with_env(settings, walk).unwrap());
    let states: Vec<f32> = (0..8).map(|state| state as f32).collect();
    let values = compute_state_values(trainer.policy(), &states);
    values
        .iter()
        .zip(states)
        .map(|(value, state)| (value - (8.0 - state)).abs())
        .fold(0.0, f32::max)
}

#[test]
fn replays_reach_the_true_values_in_steps_that_are_too_few_without() {
    for extra in ["", "shards=3", "device=cpu-libtorch", "critic.activation=relu"] {
        let [without, with] = [0, 30]
            .map(|replays| measure_value_error(&format!("critic.replays={replays} {extra}")));
        assert!(with < 0.2 && without > 1.0, "{extra}: {with} with, and {without} without");
    }
}

#[test]
fn asynchronous_workers_replay_too() {
    let [without, with] = [0, 30].map(|replays| {
        measure_value_error(&format!(
            "critic.replays={replays} a2c.asynchronous=true shards=2 threads=1"
        ))
    });
    assert!(with < 0.01 && without > 0.5, "{with} with, and {without} without");
}

#[test]
fn replays_step_the_critic_and_nothing_else() {
    for mode in MODES.into_iter().chain(["optimizer=adam"]) {
        // One update, since later ones depend on the critic.
        let [without, with] = [0, 3].map(|replays| {
            train(create_config(&format!(
                "env.id=Pendulum-v1 total_timesteps=1 critic.replays={replays} {mode}"
            )))
        });
        let layers = &with.policy().network.graph().layers;
        let [without, with] =
            [&without, &with].map(|trainer| trainer.policy().network.weight_values().unwrap());
        for (index, layer) in layers.iter().enumerate() {
            assert_eq!(without[index] != with[index], layer.name.starts_with("critic."), "{mode}");
        }
    }
}

#[test]
fn with_images_or_a_shared_trunk_replays_step_the_layers_that_only_the_critic_uses() {
    for trunk in ["", "backprop.shared_trunk=true"] {
        let [without, with] = [0, 3].map(|replays| {
            let settings =
                create_config(&format!("total_timesteps=1 critic.replays={replays} {trunk}"));
            train_to_completion(Trainer::with_env(settings, Beacon::make).unwrap())
        });
        let layers = &with.policy().network.graph().layers;
        let [without, with] =
            [&without, &with].map(|trainer| trainer.policy().network.weight_values().unwrap());
        for (index, layer) in layers.iter().enumerate() {
            assert_eq!(without[index] != with[index], layer.name.starts_with("critic."), "{trunk}");
        }
    }
}

#[test]
fn episodic_returns_reject_an_override_of_replays() {
    let overrides = parse_overrides("critic.replays=2");
    let error = create_config("a2c.returns=episodic")
        .reject_unused_overrides(&overrides, None)
        .unwrap_err();
    assert!(error.to_string().contains("has no effect with episodic returns"), "{error}");
}
