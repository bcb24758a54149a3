//! Thomas's per-step algorithms and studies.

use kronrl::{
    env::{Task, builtin::Gridworld},
    online::{
        ActorCritic, Algorithm, ModularActor, Rates, Tabular, TabularCritic,
        gridworld::{Features, Parameters},
        variance::Variances,
    },
    random::{Purpose, create_stream},
};

use crate::common::*;

const STATE: [(usize, f32); 2] = [(0, 0.8), (1, -0.5)];

fn create_actor() -> ModularActor {
    let mut actor = ModularActor::new(2, &[(2, 0.7), (2, 1.3)], (4, 1.5));
    actor.theta = sample_normal(24, 3);
    actor
}

/// Each of the 16 joint outcomes, as an actor that has just produced it.
fn enumerate_outcomes() -> Vec<ModularActor> {
    let (mut actor, mut rng, mut actors) =
        (create_actor(), create_stream(0, Purpose::Study, 0), std::collections::BTreeMap::new());
    while actors.len() < 16 {
        actor.act(&STATE, 1.0, &mut rng);
        actors
            .entry(actor.modules().map(|module| module.output()).collect::<Vec<_>>())
            .or_insert_with(|| actor.clone());
    }
    actors.into_values().collect()
}

/// P(a1, a2, a3), written out in double precision.
fn compute_joint_probability(theta: &[f32], outputs: [usize; 3]) -> f64 {
    let softmax = |weights: &[f32], x: &[f64], tau: f64, category: usize| {
        let exponentials: Vec<f64> = weights
            .chunks(x.len())
            .map(|row| (tau * row.iter().zip(x).map(|(w, x)| f64::from(*w) * x).sum::<f64>()).exp())
            .collect();
        exponentials[category] / exponentials.iter().sum::<f64>()
    };
    let action_input =
        [outputs[0] == 0, outputs[0] == 1, outputs[1] == 0, outputs[1] == 1].map(f64::from);
    softmax(&theta[..4], &[0.8, -0.5], 0.7, outputs[0])
        * softmax(&theta[4..8], &[0.8, -0.5], 1.3, outputs[1])
        * softmax(&theta[8..], &action_input, 1.5, outputs[2])
}

fn get_outputs(actor: &ModularActor) -> [usize; 3] {
    actor.modules().map(|module| module.output()).collect::<Vec<_>>().try_into().unwrap()
}

fn compute_scores(actor: &mut ModularActor) -> [Vec<f32>; 2] {
    let [mut local, mut exact] = [vec![0.0; 24], vec![0.0; 24]];
    actor.write_exact_score(&mut exact);
    actor.write_local_score(&mut local);
    [local, exact]
}

#[test]
fn scores_are_the_gradients_of_the_joint_and_the_marginal_log_probability() {
    for mut actor in enumerate_outcomes() {
        let [a1, a2, action] = get_outputs(&actor);
        let marginal = |theta: &[f32]| {
            (0..4)
                .map(|hidden| compute_joint_probability(theta, [hidden / 2, hidden % 2, action]))
                .sum::<f64>()
        };
        type Probability<'a> = &'a dyn Fn(&[f32]) -> f64;
        let probabilities: [Probability; 2] =
            [&|theta| compute_joint_probability(theta, [a1, a2, action]), &marginal];
        for (score, probability) in compute_scores(&mut actor).iter().zip(probabilities) {
            let finite_difference = |weight: usize| {
                let perturbed_log_probability = |offset: f32| {
                    probability(
                        &(0..24)
                            .map(|i| actor.theta[i] + offset * f32::from(i == weight))
                            .collect::<Vec<_>>(),
                    )
                    .ln()
                };
                ((perturbed_log_probability(0.01) - perturbed_log_probability(-0.01)) / 0.02) as f32
            };
            assert_close(score, &(0..24).map(finite_difference).collect::<Vec<_>>(), 1e-3);
        }
    }
}

#[test]
fn fisher_blocks_between_modules_are_zero_for_the_joint_sample_only() {
    let mut fishers = [[0.0; 24 * 24]; 2];
    for mut actor in enumerate_outcomes() {
        let p = compute_joint_probability(&actor.theta, get_outputs(&actor));
        for (fisher, score) in fishers.iter_mut().zip(compute_scores(&mut actor)) {
            (0..24 * 24).for_each(|i| fisher[i] += p * f64::from(score[i / 24] * score[i % 24]));
        }
    }
    let module_of_weight = |weight: usize| (weight / 4).min(2);
    for pair in [(0, 1), (0, 2), (1, 2)] {
        let [joint, marginal] = fishers.map(|fisher| {
            (0..24 * 24)
                .filter(|i| (module_of_weight(i / 24), module_of_weight(i % 24)) == pair)
                .map(|i| fisher[i].abs())
                .fold(0.0, f64::max)
        });
        assert!(joint < 1e-6 && marginal > 1e-4, "{pair:?}: {joint}, {marginal}");
    }
}

#[test]
fn single_module_coagent_algorithms_equal_vac_and_nac() {
    let [vac, vcn, nac, ncn] = Algorithm::ALL.map(|algorithm| {
        let rates = Rates { alpha: 0.1, beta: 0.02, c: 0.01, decay: Some((50.0, 500.0)) };
        let mut learner = ActorCritic::new(
            algorithm,
            ModularActor::new(20, &[], (4, 1.0)),
            Gridworld::STATES,
            rates,
        );
        let mut rng = create_stream(0, Purpose::Study, 0);
        let mut grid = Gridworld::start(&mut rng);
        for _ in 0..300 {
            let features = Features::OneHot.encode(&grid);
            let (_, _, delta) = learner.act(&mut grid, &features, &mut rng);
            learner.learn(delta);
        }
        learner.actor.theta
    });
    assert_close(&vcn, &vac, 1e-4);
    assert_close(&ncn, &nac, 1e-4);
    assert_ne!(nac, vac);
}

#[test]
fn the_critic_and_the_schedules_follow_the_equations() {
    let mut critic = TabularCritic { values: vec![1.0, 3.0], average_reward: 2.0 };
    assert_close(
        &[critic.learn(0, 4.0, Some(1), 0.5, 0.2), critic.average_reward, critic.values[0]],
        &[3.8, 2.2, 2.9],
        1e-6,
    );
    let (alpha, beta) = Rates { alpha: 0.5, beta: 0.2, c: 0.0, decay: Some((4.0, 24.0)) }.at(8);
    assert_close(&[alpha, beta], &[0.25, 0.15], 1e-6);
}

#[test]
fn table_1_is_reproduced_within_10_percent_with_at_most_1_percent_outliers() {
    for (algorithm, published) in Algorithm::ALL.into_iter().zip([-23.13, -29.15, -24.91, -28.32]) {
        let result = Parameters::tuned().evaluate(algorithm, 0, 2000);
        assert!(
            result.mean_return >= 1.1 * published && result.outlier_count <= 20,
            "{algorithm:?}: {result:?}"
        );
    }
    assert_eq!(Parameters::printed().settings[&Algorithm::Vcn].tau3, 3.5);
}

#[test]
fn vcn_matches_the_mean_update_of_vac_with_higher_variance_that_scales_with_epsilon() {
    let actual = Variances::measure(0, 40);
    assert!(
        actual.mean_difference.iter().all(|difference| (0.8..1.2).contains(difference)),
        "{:?}",
        actual.mean_difference
    );
    let ratios = [0, 1, 2].map(|module| actual.vcn[module].mean / actual.vac[module].mean);
    assert!(ratios[0] > 4.0 && ratios[1] > 4.0 && (1.0..2.5).contains(&ratios[2]), "{ratios:?}");
    for module in 0..3 {
        assert!(
            actual.by_epsilon.is_sorted_by_key(|(_, modules)| modules[module].mean),
            "{:?}",
            actual.by_epsilon
        );
    }
}
