//! Returns, endings and time limits.

use kronrl::{
    Trainer,
    env::Spaces,
    ops::{Matrix, Transform},
    rollout::{GaeParams, RolloutBuffer},
};

use crate::common::*;

#[test]
fn advantages_match_a_table_worked_by_hand() {
    // Three steps of four environments, which end at the first, middle and last step, and never.
    // The middle ending is a time limit whose final observation is worth 10.
    let continuation = [0.0, 1.0, 1.0, 1.0, 1.0, 0.0, 1.0, 1.0, 1.0, 1.0, 0.0, 1.0];
    let truncation_values = [0.0, 0.0, 0.0, 0.0, 0.0, 10.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0];
    let rewards = [[1.0; 4], [2.0; 4], [3.0; 4]].concat();
    let values = [[1.0; 4], [2.0; 4], [4.0; 4], [8.0; 4]].concat();
    let tables = [
        (0.0, [0.0, 1.0, 1.0, 1.0, 2.0, 5.0, 2.0, 2.0, 3.0, 3.0, -1.0, 3.0]),
        (0.9, [0.0, 3.25, 1.6975, 2.5075, 3.35, 5.0, 1.55, 3.35, 3.0, 3.0, -1.0, 3.0]),
        (1.0, [0.0, 3.5, 1.75, 2.75, 3.5, 5.0, 1.5, 3.5, 3.0, 3.0, -1.0, 3.0]),
    ];
    for ((lambda, expected), backend) in
        tables.into_iter().flat_map(|table| BACKENDS.map(|backend| (table, backend)))
    {
        let mut buffer = RolloutBuffer::new(&Spaces::discrete(1, 2), backend, 3, 4).unwrap();
        buffer.trajectories.rewards = to_column(backend, &rewards);
        buffer.trajectories.continuation = to_column(backend, &continuation);
        buffer.trajectories.truncation_values = to_column(backend, &truncation_values);
        buffer.trajectories.valid = to_column(backend, &[1.0; 12]);
        buffer.values = to_column(backend, &values);
        let identity =
            Matrix::from_values(backend, 1, 1, &[Transform { offset: 0.0, scale: 1.0 }]).unwrap();
        buffer.compute_advantages(GaeParams { gamma: 0.5, lambda }, identity.view()).unwrap();
        assert_close(&buffer.advantages.to_vec().unwrap(), &expected, 1e-6);
        let targets: Vec<f32> =
            expected.iter().zip(&values).map(|(advantage, value)| advantage + value).collect();
        assert_close(&buffer.targets.to_vec().unwrap(), &targets, 1e-6);
    }
}

/// The value learned for `state`, in an environment that counts its steps.
fn learn_value(state: f32, script: fn(f32) -> (f32, ScriptedStep)) -> f32 {
    let env = create_scripted_env(Spaces::discrete(1, 2), move |state, _| {
        let step;
        (state[0], step) = script(state[0]);
        step
    });
    let settings = create_config(
        "a2c.gamma=0.98 a2c.n_steps=5 env.n_envs=4 env.norm_reward=false policy.net_arch=16 kfac.critic_kl=1 total_timesteps=1e5",
    );
    compute_state_values(
        train_to_completion(Trainer::with_env(settings, env).unwrap()).policy(),
        &[state],
    )[0]
}

#[test]
fn a_time_limit_does_not_end_the_return_and_a_termination_does() {
    fn end_on_eighth_step(count: f32, terminated: bool, truncated: bool) -> (f32, ScriptedStep) {
        let last = count == 7.0;
        (
            count + 1.0,
            ScriptedStep {
                reward: 1.0,
                terminated: last && terminated,
                truncated: last && truncated,
                life_lost: false,
            },
        )
    }
    // The final observation is made a state that is also acted in, so that its value is learned.
    let truncated_value = learn_value(0.0, |count| {
        (if count == 7.0 { 3.0 } else { count + 1.0 }, end_on_eighth_step(count, false, true).1)
    });
    assert!((truncated_value - 50.0).abs() < 0.5, "{truncated_value}");
    let finite_sum = (1.0 - 0.98_f32.powi(8)) / 0.02;
    for ended in [
        learn_value(0.0, |count| end_on_eighth_step(count, true, false)),
        learn_value(0.0, |count| end_on_eighth_step(count, true, true)),
    ] {
        assert!((ended - finite_sum).abs() < 0.2, "{ended}");
    }
}

#[test]
fn time_limit_bootstraps_from_the_final_observation() {
    // 100 → 200 → truncated at 100. Only leaving the start pays, so the start is worth 1 and the
    // loop nothing. Bootstrapping from the reset observation would make the loop worth over 10.
    let value = learn_value(200.0, |state| {
        let step = ScriptedStep {
            reward: f64::from(state == 0.0),
            truncated: state == 200.0,
            ..ScriptedStep::default()
        };
        (if state == 100.0 { 200.0 } else { 100.0 }, step)
    });
    assert!(value.abs() < 0.1, "{value}");
}

#[test]
fn a_game_of_three_lives_logs_its_whole_unclipped_score_and_learns_from_each_life() {
    let game = create_scripted_env(Spaces::discrete(1, 2), |state, _| {
        state[0] += 1.0;
        ScriptedStep {
            reward: 7.0,
            life_lost: state[0] == 2.0 || state[0] == 4.0,
            terminated: state[0] == 6.0,
            truncated: false,
        }
    });
    let settings =
        create_config("env.clip_reward=true env.norm_reward=false a2c.gamma=1 total_timesteps=1e5");
    let trainer = train_to_completion(Trainer::with_env(settings, game).unwrap());
    assert!(
        trainer
            .episodes()
            .recent()
            .all(|episode| (episode.total_reward, episode.length) == (42.0, 6))
    );
    assert_close(&compute_state_values(trainer.policy(), &[0.0, 1.0, 2.0]), &[2.0, 1.0, 2.0], 0.1);
}

#[test]
fn average_returns_prefer_the_loop_that_pays_more_per_step() {
    // From the hub, action 0 pays 1 at once. Action 1 pays 15 after five steps, so 3 a step.
    let loops = create_scripted_env(Spaces::discrete(1, 2), |state, action| {
        let (at, far) = (state[0], state[0] > 0.0 || action[0] == 1.0);
        state[0] = if far { (at + 1.0) % 5.0 } else { 0.0 };
        ScriptedStep {
            reward: if far { 15.0 * f64::from(at == 4.0) } else { 1.0 },
            ..ScriptedStep::default()
        }
    });
    for mode in MODES {
        let trainer = train_to_completion(
            Trainer::with_env(
                create_config(&format!("{mode} a2c.returns=average total_timesteps=1e5")),
                loops.clone(),
            )
            .unwrap(),
        );
        let (_, estimate) = trainer
            .metrics()
            .unwrap()
            .into_iter()
            .find(|(tag, _)| tag == "train/average_reward")
            .unwrap();
        assert!((estimate - 3.0).abs() < 0.15, "{mode}: {estimate}");
    }
    let short_sighted = train_to_completion(
        Trainer::with_env(create_config("a2c.gamma=0.3 total_timesteps=5e4"), loops).unwrap(),
    );
    assert!(short_sighted.policy().returns.to_vec().unwrap()[0].mean < 1.3 / 0.7);
}

#[test]
fn reinforce_credits_a_step_with_rewards_that_come_after_its_batch() {
    // The first action is paid for eleven steps later, and a batch holds only two steps.
    let delayed = create_scripted_env(Spaces::discrete(2, 2), |state, action| {
        state[1] += if state[0] == 0.0 { action[0] } else { 0.0 };
        state[0] += 1.0;
        ScriptedStep {
            reward: f64::from(state[1] * f32::from(state[0] == 12.0)),
            terminated: state[0] == 12.0,
            ..ScriptedStep::default()
        }
    });
    let trainer = train_to_completion(
        Trainer::with_env(
            create_config(
                "a2c.returns=episodic a2c.n_steps=2 env.norm_obs=false total_timesteps=4e4",
            ),
            delayed,
        )
        .unwrap(),
    );
    assert_eq!(trainer.policy().spec.value, None);
    assert_eq!(trainer.steps(), 12 * trainer.episodes().count());
    assert!(trainer.episodes().mean_return().unwrap() > 0.97);
}
