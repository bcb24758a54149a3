//! Coagents follow the policy gradient, using only what is local to each.

use kronrl::{
    Policy,
    distributed::ProcessGroup,
    env::Spaces,
    nn::{Graph, Network, Tape, UnitKind},
    ops::{self, Activation, Backend, Matrix},
    optim::kfac::Curvature,
    train::{PolicyOptimizer, estimate_curvature},
};
use tch::{Kind, Tensor};

use crate::{common::*, gradients::run_in_libtorch};

/// Two layers of two Bernoulli units, then two actions, with a row for each of the 32 outcomes.
fn enumerate_outcomes(backend: Backend) -> (Network, Tape) {
    let mut graph = Graph::mlp(3, &[2, 2], 2, Activation::Tanh);
    graph.layers[..2].iter_mut().for_each(|layer| layer.units = UnitKind::Bernoulli);
    let network = Network::with_weights(
        graph,
        backend,
        &[sample_normal(8, 1), sample_normal(6, 2), sample_normal(6, 3)],
    )
    .unwrap();
    let mut tape = Tape::new(&network, 32).unwrap();
    tape.input_mut(0).upload(&[0.3, -0.2, 0.4].repeat(32)).unwrap();
    for layer in 0..2 {
        // Noise beyond ±1 forces the sample.
        let forced = (0..32).flat_map(|row: u32| {
            [0, 1].map(|unit| if row >> (2 * layer + unit) & 1 == 1 { -2.0 } else { 2.0 })
        });
        tape.seed_mut(layer).upload(&forced.collect::<Vec<_>>()).unwrap();
    }
    network.forward(&mut tape, 0..32).unwrap();
    (network, tape)
}

#[test]
fn the_expected_coagent_gradient_is_the_policy_gradient() {
    for backend in BACKENDS {
        let (network, mut tape) = enumerate_outcomes(backend);
        let (weights, z) = run_in_libtorch(&network, &tape);
        let taken = Tensor::from_slice(&(0..32).map(|row| row / 16).collect::<Vec<i64>>())
            .one_hot(2)
            .to_kind(Kind::Double);
        let p_action = z[2].softmax(1, Kind::Double);
        let p_hidden = [0, 1].map(|layer| {
            (&z[layer] * to_tensor(tape.output(layer)) * 2.0).sigmoid().prod_dim_int(
                1,
                true,
                Kind::Double,
            )
        });
        let p = (&p_action * &taken).sum_dim_intlist(1, true, Kind::Double)
            * &p_hidden[0]
            * &p_hidden[1];
        assert!((p.sum(Kind::Double).double_value(&[]) - 1.0).abs() < 1e-9);
        let expected_reward = p * taken.matmul(&Tensor::from_slice(&[1.5, -0.5]).view([2, 1]));
        expected_reward.sum(Kind::Double).backward();

        // Each module sees only its own score and the reward. Outcomes are weighted by their probability.
        tape.scale_scores(network.graph(), to_column(backend, &to_values(&expected_reward)).view())
            .unwrap();
        tape.seed_mut(2).upload(&to_values(&(&expected_reward * (taken - p_action)))).unwrap();
        let mut gradient = network.zeros().unwrap();
        network.gradient(&mut tape, 0..32, &mut gradient).unwrap();
        for (actual, weights) in gradient.iter().zip(&weights) {
            assert_close(&actual.to_vec().unwrap(), &to_values(&weights.grad()), 1e-4);
        }
    }
}

#[test]
fn a_rectified_unit_has_one_score_when_off_and_still_follows_the_gradient() {
    const SIGMA: f64 = 0.4;
    let grid: Vec<f64> = (-6000..6000).map(|step| (f64::from(step) + 0.5) / 1000.0).collect();
    let probability = |e: f64| (-0.5 * e * e).exp() / (1000.0 * std::f64::consts::TAU.sqrt());
    let on = |z: f64| 0.5 * statrs::function::erf::erfc(-z / SIGMA / 2_f64.sqrt());
    for backend in BACKENDS {
        for z in [-30.0, -1.2, -0.4, 0.0, 0.2, 0.8, 2.0, 30.0] {
            let row = |value: &dyn Fn(f64) -> f64| {
                let values: Vec<f32> = grid.iter().map(|&e| value(e) as f32).collect();
                Matrix::from_values(backend, 1, grid.len(), &values).unwrap()
            };
            let (mut h, mut score) = (row(&|_| z), row(&|e| e / SIGMA));
            ops::sample_gaussian_units(
                h.view_mut(),
                score.view_mut(),
                SIGMA as f32,
                Activation::Relu,
            )
            .unwrap();
            let outcomes: Vec<(f32, f32)> =
                h.to_vec().unwrap().into_iter().zip(score.to_vec().unwrap()).collect();
            assert!(outcomes.iter().all(|&(h, score)| h > 0.0 || score == outcomes[0].1));

            let mean_of_score_times = |reward: fn(f32) -> f32| -> f64 {
                let terms = grid.iter().zip(&outcomes);
                terms.map(|(&e, &(h, score))| probability(e) * f64::from(score * reward(h))).sum()
            };
            // The mean of h rises with z at the rate at which the unit is on.
            assert!((mean_of_score_times(|h| h) - on(z)).abs() < 1e-5, "{z}");
            assert!(mean_of_score_times(|_| 1.0).abs() < 1e-5, "{z}");
        }
    }
}

/// When the rest of the network is perturbed.
#[derive(Clone, Copy, PartialEq)]
enum Perturbation {
    Never,
    /// Later layers change before acting, so that their own samples and gradients change too.
    LaterLayersBeforeActing,
    /// All other layers change after acting, so that every sample stays.
    OtherLayersAfterActing,
}

/// One layer's weights after two updates with fixed noise and advantages.
fn train_layer(
    settings: &str,
    backend: Backend,
    layer: usize,
    perturbation: Perturbation,
) -> Vec<f32> {
    const ROWS: usize = 40;
    let config = create_config(&format!("policy.net_arch=5,4 env.norm_obs=false {settings}"));
    let mut policy = Policy::new(&config, &Spaces::discrete(3, 2), backend).unwrap();
    let mut optimizer = PolicyOptimizer::new(&config, &policy, ProcessGroup::default()).unwrap();
    let mut curvature = Curvature::new(&policy.network, 4096).unwrap();
    let perturb = |policy: &mut Policy, when: Perturbation, chosen: &dyn Fn(usize) -> bool| {
        for (other, weights) in policy
            .network
            .weights_mut()
            .iter_mut()
            .enumerate()
            .filter(|(other, _)| when == perturbation && chosen(*other))
        {
            weights
                .view_mut()
                .write_from_host(|out| ops::fill_normal(out, other as u64, 2.0))
                .unwrap();
        }
    };
    let initial = policy.copy_to(backend).unwrap();
    for update in 0..2 {
        // Every update acts from the same weights, so only the optimizer carries anything over.
        let mut acting = initial.copy_to(backend).unwrap();
        perturb(&mut acting, Perturbation::LaterLayersBeforeActing, &|other| other > layer);
        let observations = to_observations(sample_normal(3 * ROWS, update));
        let (mut runner, _) = sample_actions(&acting, ROWS, &observations, &[], update);
        perturb(&mut acting, Perturbation::OtherLayersAfterActing, &|other| other != layer);

        let errors = sample_normal(ROWS, if perturbation == Perturbation::Never { 8 } else { 9 });
        estimate_curvature(&mut runner, &acting, 0..ROWS, 1.0, &mut curvature).unwrap();
        let gradient =
            compute_gradient(&mut runner, &acting, &sample_normal(ROWS, 7), 0.1, &errors);
        optimizer.step(&mut policy.network, &gradient, Some(&curvature), 0.0).unwrap();
    }
    let weights = policy.network.weights()[layer].to_vec().unwrap();
    assert_ne!(weights, initial.network.weights()[layer].to_vec().unwrap());
    weights
}

#[test]
fn the_step_of_a_module_does_not_depend_on_other_modules() {
    for (backend, optimizer) in BACKENDS
        .into_iter()
        .flat_map(|backend| ["kfac", "rmsprop", "adam", "sgd"].map(|name| (backend, name)))
    {
        for perturbation in
            [Perturbation::LaterLayersBeforeActing, Perturbation::OtherLayersAfterActing]
        {
            let is_local = |settings: &str, layer| {
                let settings = format!("optimizer={optimizer} {settings}");
                train_layer(&settings, backend, layer, perturbation)
                    == train_layer(&settings, backend, layer, Perturbation::Never)
            };
            for layer in 0..3 {
                for units in ["", "coagent.activation=relu", "coagent.units=bernoulli"] {
                    assert!(is_local(&format!("update=coagent {units}"), layer));
                }
            }
            assert!(!is_local("update=backprop", 0));
        }
    }
}

#[test]
fn with_no_hidden_layer_coagents_are_backprop() {
    for (env, optimizer) in
        [("CartPole-v1", "kfac"), ("Pendulum-v1", "kfac"), ("CartPole-v1", "adam")]
    {
        let [backprop, coagent] = ["backprop", "coagent"].map(|update| {
            let shared = "policy.net_arch=[] critic.net_arch=8 total_timesteps=3000";
            read_weights(&train(create_config(&format!("env.id={env} optimizer={optimizer} update={update} {update}.log_std_init=-0.3 {shared}"))))
        });
        assert_eq!(backprop, coagent);
    }
}

#[test]
fn frozen_hidden_layers_stay_and_the_rest_learns() {
    for optimizer in ["kfac", "adam"] {
        let settings = create_config(&format!(
            "env.id=CartPole-v1 update=coagent coagent.freeze_hidden=true optimizer={optimizer} total_timesteps=2000"
        ));
        let before = kronrl::Trainer::new(settings.clone())
            .unwrap()
            .policy()
            .network
            .weight_values()
            .unwrap();
        let after = train(settings).policy().network.weight_values().unwrap();
        let is_unchanged: Vec<bool> =
            before.iter().zip(&after).map(|(before, after)| before == after).collect();
        assert_eq!(is_unchanged, [true, true, false, false, false, false]);
    }
}

#[test]
fn a_module_is_greedy_and_learns_nothing_with_probability_one_minus_epsilon() {
    const ROWS: usize = 4000;
    let modules = r#"[{name="g",inputs=["observation"],size=3},{name="b",inputs=["observation"],distribution="bernoulli",size=3},{name="s",inputs=["observation"],distribution="softmax",options=3},{name="out",inputs=["g","b","s"],output="action"}]"#;
    for backend in BACKENDS {
        let settings = create_config(&format!(
            "update=coagent env.norm_obs=false coagent.epsilon=0.3 coagent.modules={modules}"
        ));
        let policy = Policy::new(&settings, &Spaces::discrete(2, 3), backend).unwrap();
        let (mut runner, actions) =
            sample_actions(&policy, ROWS, &to_observations(sample_normal(2 * ROWS, 1)), &[], 0);
        compute_gradient(&mut runner, &policy, &[1.0; ROWS], 0.5, &[0.0; ROWS]);

        let (_, z) = run_in_libtorch(&policy.network, runner.tape());
        let modes =
            [z[0].tanh(), z[1].sign(), z[2].argmax(1, false).one_hot(3), z[3].argmax(1, true)];
        for (layer, mode) in modes.iter().enumerate() {
            let sample = if layer < 3 {
                to_tensor(runner.tape().output(layer))
            } else {
                Tensor::from_slice(&actions).view([-1, 1])
            };
            let greedy = to_tensor(runner.tape().seed(layer)).eq(0.0).all_dim(1, true);
            let fraction = greedy.to_kind(Kind::Double).mean(Kind::Double).double_value(&[]);
            assert!(
                (fraction - 0.7).abs() < 0.03,
                "layer {layer} was greedy {fraction} of the time"
            );
            assert!(((sample - mode) * greedy).abs().max().double_value(&[]) < 1e-5);
        }
    }
}
