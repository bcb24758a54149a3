//! Compares the built-in tasks and the Python workers with Gymnasium.

use std::process::Command;

use kronrl::{
    env::{self, Copies, EnvMode, Step, Task, builtin::*},
    random::{Purpose, create_stream},
};
use serde::Deserialize;

use crate::common::*;

#[derive(Deserialize)]
struct Recording {
    time_limit: u64,
    /// The minimum and maximum of each observation value over many resets.
    starts: (Vec<f32>, Vec<f32>),
    /// State, action, next observation, reward, and whether the episode terminated.
    steps: Vec<(serde_json::Value, f32, Vec<f32>, f64, bool)>,
}

fn assert_matches_gymnasium<T: Task>(can_terminate: bool) {
    let output = Command::new(env::find_interpreter())
        .args(["tests/python/record_steps.py", T::NAME])
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let Recording { time_limit, starts, steps } = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(T::TIME_LIMIT, time_limit);
    assert_eq!(steps.iter().any(|step| step.4), can_terminate);

    let (mut rng, mut actual_observation) = (create_stream(0, Purpose::Env, 0), starts.0.clone());
    for (state, action, observation, reward, terminated) in steps {
        let mut task: T = serde_json::from_value(state).unwrap();
        let actual = task.step(&[action], &mut rng);
        task.observe(&mut actual_observation);
        assert_close(&actual_observation, &observation, 2e-6);
        assert!(
            (actual.0 - reward).abs() < 1e-5 && actual.1 == terminated,
            "{actual:?} is not {reward}, {terminated}"
        );
    }
    let (mut low, mut high) =
        (vec![f32::MAX; actual_observation.len()], vec![f32::MIN; actual_observation.len()]);
    for _ in 0..2000 {
        T::start(&mut rng).observe(&mut actual_observation);
        (0..actual_observation.len()).for_each(|i| {
            (low[i], high[i]) =
                (low[i].min(actual_observation[i]), high[i].max(actual_observation[i]))
        });
    }
    assert_close(&[low, high].concat(), &[starts.0, starts.1].concat(), 0.01);
}

#[test]
fn built_in_tasks_match_gymnasium_step_for_step() {
    assert_matches_gymnasium::<CartPole>(true);
    assert_matches_gymnasium::<Acrobot>(true);
    assert_matches_gymnasium::<MountainCar>(true);
    assert_matches_gymnasium::<MountainCarContinuous>(true);
    assert_matches_gymnasium::<Pendulum>(false);
}

#[test]
fn gridworld_walls_block_moves_and_the_optimal_return_is_minus_18() {
    let mut rng = create_stream(0, Purpose::Env, 0);
    let mut grid = Gridworld::start(&mut rng);
    for blocked in [1.0, 2.0] {
        assert_eq!((grid.step(&[blocked], &mut rng), grid.0), ((-1.0, false), [1, 1]));
    }
    let results: Vec<_> = [[0.0; 9], [3.0; 9]]
        .concat()
        .iter()
        .map(|action| grid.step(&[*action], &mut rng))
        .collect();
    assert_eq!(results, [vec![(-1.0, false); 17], vec![(-1.0, true)]].concat());
}

/// The result of the reset and of each step, for three environments that repeat `action`.
fn collect_steps(settings: &str, seed: u64, action: f32, steps: usize) -> Vec<Step> {
    let copies = Copies { seed, first: 0, count: 3 };
    let mut env = env::create_env_factory(
        &create_config(&format!("env.n_envs=3 {settings}")).env,
        EnvMode::Step,
    )(copies)
    .unwrap();
    let mut step = Step::new(env.spaces(), 3);
    env.reset(&mut step).unwrap();
    let mut collected = vec![step.clone()];
    for _ in 0..steps {
        step.clear_flags();
        env.step(&[action; 3], &mut step).unwrap();
        collected.push(step.clone());
    }
    collected
}

#[test]
fn every_source_resets_within_the_step_and_keeps_the_final_observation() {
    // Pushing right adds about 0.195 to the velocity at each step, so it gives the step count.
    let infer_step_counts =
        |values: &[f32]| values.chunks(4).map(|row| (row[1] / 0.195).round()).collect::<Vec<_>>();
    for source in ["", "gym:", "envpool:"] {
        for (t, step) in collect_steps(
            &format!("env.id={source}CartPole-v1 env.max_episode_steps=4"),
            0,
            1.0,
            10,
        )
        .iter()
        .enumerate()
        .skip(1)
        {
            assert_eq!(
                infer_step_counts(&step.observations.values),
                [(t % 4) as f32; 3],
                "{source} at {t}"
            );
            assert_eq!(
                (&step.rewards[..], &step.truncated[..], &step.terminated[..]),
                (&[1.0; 3][..], &[t % 4 == 0; 3][..], &[false; 3][..])
            );
            assert!(t % 4 != 0 || infer_step_counts(&step.final_observations.values) == [4.0; 3]);
        }
    }
}

#[test]
fn a_reused_array_is_stored_and_stacked_before_the_reset_overwrites_it() {
    let steps = collect_steps(
        "env.id=gym:tests/python/envs.py:Counter env.frame_stack=3 env.workers=2",
        0,
        0.0,
        5,
    );
    let stacks: Vec<_> = steps.iter().map(|step| &step.observations.values[6..]).collect();
    assert_eq!(
        stacks,
        [
            [0.0, 0.0, 0.0],
            [0.0, 0.0, 1.0],
            [0.0, 1.0, 2.0],
            [1.0, 2.0, 3.0],
            [0.0, 0.0, 0.0],
            [0.0, 0.0, 1.0]
        ]
    );
    assert_eq!(steps[4].final_observations.values, [2.0, 3.0, 4.0].repeat(3));
}

#[test]
fn unusual_dtypes_and_strides_are_preserved_and_images_stack_along_channels() {
    let [first, second] = &collect_steps("env.id=gym:tests/python/envs.py:Awkward", 0, 0.0, 1)[..]
    else {
        unreachable!()
    };
    assert_eq!(
        first.observations.values[..12],
        [200.0, 255.0, 0.125, -1e-12, 2.5, -3.0, 0.0, 3.0, 1.0, 4.0, 2.0, 5.0]
    );
    assert_eq!(second.observations.images[0][..9], (1..10).collect::<Vec<u8>>());
    let stacked =
        collect_steps("env.id=gym:tests/python/envs.py:Awkward env.frame_stack=2", 0, 0.0, 1);
    assert_eq!(stacked[1].observations.images[0][..8], [0, 1, 1, 2, 2, 3, 3, 4]);
}

#[test]
fn seeds_are_reproducible_and_independent_in_every_source() {
    for source in ["", "gym:", "envpool:"] {
        let initial_observations = |seed, extra_settings: &str| {
            collect_steps(&format!("env.id={source}CartPole-v1 {extra_settings}"), seed, 0.0, 0)
                .remove(0)
                .observations
                .values
        };
        let (zero, one) = (initial_observations(0, ""), initial_observations(1, ""));
        assert_eq!(
            zero,
            initial_observations(0, if source.is_empty() { "" } else { "env.workers=1" })
        );
        let mut collected: Vec<u32> = zero.iter().chain(&one).map(|x| x.to_bits()).collect();
        collected.sort_unstable();
        collected.dedup();
        assert_eq!(collected.len(), 24, "{source}");
    }
    let collect_final_frames = |seed| {
        collect_steps("env.id=ale:Pong env.kwargs.repeat_action_probability=0.5", seed, 2.0, 30)
            .pop()
            .unwrap()
            .observations
    };
    assert!(
        collect_final_frames(0) == collect_final_frames(0)
            && collect_final_frames(0) != collect_final_frames(1)
    );
}

#[test]
fn an_atari_episode_spans_all_lives_and_reports_unclipped_rewards() {
    for id in ["ale:SpaceInvaders", "envpool:SpaceInvaders-v5"] {
        let steps = collect_steps(&format!("env.id={id} env.workers=1"), 0, 1.0, 900);
        let game = &steps[..=steps.iter().position(|step| step.is_done(0)).unwrap()];
        assert!((2..=3).contains(&game.iter().filter(|step| step.life_lost[0]).count()), "{id}");
        assert!(game.iter().any(|step| step.rewards[0] >= 5.0), "{id}");
    }
}
