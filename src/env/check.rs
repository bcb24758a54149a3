//! Steps an environment with random actions, and reports its speed and contract violations.

use std::time::{Duration, Instant};

use rand::RngExt;

use super::{Action, Copies, EnvFactory, Episode, HostEnv, Spaces, TensorEnv, host::get_row};
use crate::{
    Error, Result,
    kernels::EpisodeProgress,
    random::{Purpose, Stream},
};

const COPIES: Copies = Copies { seed: 0, first: 0, count: 2 };
/// Steps of each environment, unless [`CHECK_TIMEOUT`] expires first.
const MAX_STEPS: u64 = 5000;
const CHECK_TIMEOUT: Duration = Duration::from_secs(3);
/// The number of steps over which two environments with the same seed are compared.
const DETERMINISM_CHECK_STEPS: u64 = 300;

/// The result of [`check_env`].
#[derive(Clone, Debug)]
pub struct EnvCheckReport {
    /// The environment's spaces.
    pub spaces: Spaces,
    /// The number of environment steps.
    pub step_count: u64,
    /// The throughput without the extra checks.
    pub steps_per_second: f64,
    /// The episodes that finished.
    pub episodes: Vec<Episode>,
    /// Each contract violation, as a completion of the sentence "the environment ...".
    pub violations: Vec<String>,
}

/// Checks the environment from the factory `unchecked`. `checked` must create the same environment
/// with extra checks.
pub fn check_env(unchecked: &EnvFactory, checked: &EnvFactory) -> Result<EnvCheckReport> {
    let mut envs =
        [HostEnv::new(unchecked(COPIES)?, COPIES), HostEnv::new(checked(COPIES)?, COPIES)];
    envs.iter_mut().try_for_each(HostEnv::reset_envs)?;
    let spaces = envs[0].spaces().clone();
    let mut report = EnvCheckReport {
        spaces,
        step_count: 0,
        steps_per_second: 0.0,
        episodes: Vec::new(),
        violations: Vec::new(),
    };
    match run_random_steps(&mut envs, &mut report) {
        Err(Error::Env { cause, .. }) => report.violations.push(cause),
        other => other?,
    }
    Ok(report)
}

fn run_random_steps(
    [unchecked, checked]: &mut [HostEnv; 2],
    report: &mut EnvCheckReport,
) -> Result<()> {
    let (start, mut step_duration, action_specs) =
        (Instant::now(), Duration::ZERO, report.spaces.actions());
    let mut action_streams = [0, 1].map(|_| COPIES.streams(Purpose::Action));
    let mut episodes = [EpisodeProgress::default(); COPIES.count];
    for step in (0..MAX_STEPS).take_while(|_| start.elapsed() < CHECK_TIMEOUT) {
        let has_diverged = unchecked.step.observations != checked.step.observations
            || unchecked.step.rewards != checked.step.rewards;
        let nondeterminism = (step <= DETERMINISM_CHECK_STEPS && has_diverged)
            .then_some("is not deterministic given the same seed and actions");
        let reported = checked.step.contract_violations.iter().map(String::as_str);
        for violation in reported.chain(nondeterminism) {
            if !report.violations.iter().any(|recorded| recorded == violation) {
                report.violations.push(violation.into());
            }
        }

        report.step_count += COPIES.count as u64;
        for (env, action_streams) in
            [&mut *unchecked, &mut *checked].into_iter().zip(&mut action_streams)
        {
            let HostEnv { step, actions, .. } = env;
            for (env_index, (action, rng)) in
                actions.chunks_exact_mut(action_specs.len()).zip(action_streams).enumerate()
            {
                sample_random_action(
                    &action_specs,
                    get_row(&step.masks, env_index, COPIES.count),
                    rng,
                    action,
                );
            }
        }
        let timer = Instant::now();
        unchecked.step_envs(report.step_count)?;
        step_duration += timer.elapsed();
        report.steps_per_second = report.step_count as f64 / step_duration.as_secs_f64();
        for (episode, &transition) in episodes.iter_mut().zip(&unchecked.transitions) {
            let finished =
                Some(episode.count_step(transition)).filter(|finished| finished.length > 0);
            report
                .episodes
                .extend(finished.map(|finished| Episode::new(finished, report.step_count)));
        }
        checked.step_envs(report.step_count)?;
    }
    Ok(())
}

fn sample_random_action(
    action_specs: &[Action],
    mut mask: &[bool],
    rng: &mut Stream,
    action: &mut [f32],
) {
    for (spec, value) in action_specs.iter().zip(action) {
        *value = match *spec {
            Action::Real(low, high) => {
                super::scale_to_bounds(rng.random_range(-1.0..=1.0), (low, high))
            }
            Action::Discrete(range) => {
                let mask = mask.split_off(..range.n);
                let allowed: Vec<usize> = (0..range.n)
                    .filter(|&category| mask.is_none_or(|mask| mask[category]))
                    .collect();
                (range.start + allowed[rng.random_range(..allowed.len())] as i64) as f32
            }
        };
    }
}
