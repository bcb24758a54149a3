//! K-FAC against brute force, and the first-order optimizers against LibTorch's.

use kronrl::{
    Error, Policy,
    env::Spaces,
    nn::{Graph, Layer, Network, Node, Tape, UnitKind},
    ops::{self, Activation, Backend, ConvGeometry, Matrix},
    optim::{
        FirstOrder, FirstOrderAlgorithm, FirstOrderStepConfig, Group,
        kfac::{Curvature, Factors, Kfac, Settings, TrustRegion},
    },
    policy::PolicyRunner,
    spaces::ImageShape,
    train::estimate_curvature,
};
use tch::{Device, Kind, Tensor, nn::OptimizerConfig};

use crate::{common::*, gradients::run_in_libtorch};

fn to_symmetric(lower: &Matrix) -> Tensor {
    let lower = to_tensor(lower.view());
    lower.tril(0) + lower.tril(-1).tr()
}

fn expand_block(factors: &Factors) -> Tensor {
    to_symmetric(&factors.inputs[0]).contiguous().kron(&to_symmetric(&factors.outputs).contiguous())
}

fn create_group<StepConfig>(network: &Network, pace: StepConfig) -> [Group<StepConfig>; 1] {
    [Group { name: "all".into(), layers: (0..network.weights().len()).collect(), pace }]
}

/// Acts on these observations, and measures the curvature.
fn measure(policy: &Policy, observations: Vec<f32>) -> (PolicyRunner, Curvature) {
    let rows = observations.len() / policy.spaces().flat_observation_size();
    let (mut runner, _) = sample_actions(policy, rows, &to_observations(observations), &[], 0);
    let mut curvature = Curvature::new(&policy.network, 4096).unwrap();
    estimate_curvature(&mut runner, policy, 0..rows, 1.0, &mut curvature).unwrap();
    (runner, curvature)
}

/// Σ weight·∇f∇fᵀ for one layer's weights.
fn sum_outer_products(terms: impl Iterator<Item = (f64, Tensor)>, weights: &Tensor) -> Tensor {
    let products = terms.map(|(weight, f)| {
        let gradient = Tensor::run_backward(&[f], &[weights], true, false).remove(0).reshape([-1]);
        gradient.outer(&gradient) * weight
    });
    products.reduce(|a, b| a + b).unwrap()
}

#[test]
fn blocks_equal_the_fisher_of_a_softmax_policy_and_its_critic_at_one_state() {
    for backend in BACKENDS {
        let mut policy = Policy::new(
            &create_config("policy.net_arch=4,3 env.norm_obs=false"),
            &Spaces::discrete(2, 3),
            backend,
        )
        .unwrap();
        policy.network.weights_mut()[2].view_mut().upload(&sample_normal(12, 1)).unwrap();
        let (_, curvature) = measure(&policy, [0.7, -0.4].repeat(100_000));
        let (weights, z) =
            run_in_libtorch(&policy.network, measure(&policy, vec![0.7, -0.4]).0.tape());

        let log_p = z[2].get(0).log_softmax(0, Kind::Double);
        // Hidden layers' G is a mean over sampled actions. The others' is exact.
        for (layer, tolerance) in [(0, 0.02), (1, 0.02), (2, 2e-3)] {
            let actions =
                (0..3).map(|action| (log_p.double_value(&[action]).exp(), log_p.get(action)));
            assert_close(
                &to_values(&expand_block(&curvature.layers[layer])),
                &to_values(&sum_outer_products(actions, &weights[layer])),
                tolerance,
            );
        }
        for layer in [3, 4, 5] {
            let fisher =
                sum_outer_products([(1.0, z[5].sum(Kind::Double))].into_iter(), &weights[layer]);
            assert_close(
                &to_values(&expand_block(&curvature.layers[layer])),
                &to_values(&fisher),
                2e-3,
            );
        }
    }
}

#[test]
fn blocks_equal_the_fisher_of_gaussian_modules_on_any_batch() {
    for backend in BACKENDS {
        let settings = create_config(
            "update=coagent policy.net_arch=3 env.norm_obs=false coagent.sigma=0.3 coagent.log_std_init=-0.7",
        );
        let policy =
            Policy::new(&settings, &Spaces::continuous(2, &[(-1.0, 1.0); 2]), backend).unwrap();
        let (runner, curvature) = measure(&policy, sample_normal(2 * 9, 3));
        let (weights, z) = run_in_libtorch(&policy.network, runner.tape());
        // A Gaussian has information 1/σ² about its mean, and 2 about its log σ.
        for (layer, information) in [(0, 0.3_f64.powi(-2)), (1, 1.4_f64.exp()), (2, 2.0)] {
            let outputs = z[layer]
                .reshape([-1])
                .unbind(0)
                .into_iter()
                .map(|output| (information / 9.0, output));
            assert_close(
                &to_values(&expand_block(&curvature.layers[layer])),
                &to_values(&sum_outer_products(outputs, &weights[layer])),
                1e-5,
            );
        }
    }
}

#[test]
fn doubling_the_batch_leaves_exact_factors_unchanged() {
    let policy = Policy::new(
        &create_config("update=coagent env.norm_obs=false"),
        &Spaces::discrete(3, 2),
        Backend::Cpu,
    )
    .unwrap();
    let [once, twice] = [1, 2].map(|times| measure(&policy, sample_normal(30, 1).repeat(times)).1);
    for layer in [0, 3, 4, 5] {
        assert_close(
            &to_values(&expand_block(&twice.layers[layer])),
            &to_values(&expand_block(&once.layers[layer])),
            1e-5,
        );
    }
}

#[test]
fn advantages_never_reach_the_factors() {
    let factors = |scale: f64| {
        let env = create_scripted_env(Spaces::discrete(1, 2), move |state, action| {
            state[0] += action[0] - 0.5;
            ScriptedStep { reward: scale * f64::from(action[0]), ..ScriptedStep::default() }
        });
        let settings = create_config(
            "total_timesteps=1 env.norm_obs=false env.norm_reward=false a2c.normalize_advantage=false",
        );
        let metrics = train_to_completion(kronrl::Trainer::with_env(settings, env).unwrap())
            .metrics()
            .unwrap();
        metrics.into_iter().filter(|(tag, _)| tag.ends_with("eigenvalue")).collect::<Vec<_>>()
    };
    assert_eq!(factors(1.0).len(), 12);
    assert_eq!(factors(1.0), factors(1000.0));
}

#[test]
fn patch_factors_equal_naive_loops() {
    let (image, rows) = (ImageShape { height: 6, width: 7, channels: 2 }, 5);
    let mut graph = Graph { inputs: vec![image.size()], layers: vec![] };
    let layer =
        Layer::new("conv", vec![graph.select_all_columns(Node::Input(0))], 3, UnitKind::Output);
    graph.add(Layer { convolution: Some(ConvGeometry { image, kernel: 3, stride: 2 }), ..layer });
    let (pixels, scores) = (sample_normal(rows * image.size(), 1), sample_normal(rows * 6 * 3, 2));

    let (mut a, mut g) = (vec![0.0; 19 * 19], vec![0.0; 9]);
    for (sample, y, x) in
        (0..rows).flat_map(|sample| (0..2).flat_map(move |y| (0..3).map(move |x| (sample, y, x))))
    {
        let pixel = |i: usize| {
            pixels[sample * image.size() + ((2 * y + i / 6) * 7 + 2 * x + i / 2 % 3) * 2 + i % 2]
        };
        let patch: Vec<f32> = (0..18).map(pixel).chain([1.0]).collect();
        let score = &scores[((sample * 2 + y) * 3 + x) * 3..];
        (0..19 * 19).for_each(|i| a[i] += patch[i / 19] * patch[i % 19] / (rows * 6) as f32);
        (0..9).for_each(|i| g[i] += score[i / 3] * score[i % 3] / rows as f32);
    }
    for backend in BACKENDS {
        let network = Network::new(graph.clone(), backend, 0).unwrap();
        let (mut tape, mut curvature) =
            (Tape::new(&network, rows).unwrap(), Curvature::new(&network, 4096).unwrap());
        tape.input_mut(0).upload(&pixels).unwrap();
        tape.seed_mut(0).upload(&scores).unwrap();
        curvature.measure(&network, &mut tape, 0..rows, 1.0).unwrap();
        assert_close(&to_values(&to_symmetric(&curvature.layers[0].inputs[0])), &a, 1e-5);
        assert_close(&to_values(&to_symmetric(&curvature.layers[0].outputs)), &g, 1e-5);
    }
}

/// A network with these inputs on its tape, its curvature, and its gradient for random errors.
fn create_problem(
    backend: Backend,
    activation: Activation,
    inputs: &[f32],
    score_scale: f32,
    max_block: usize,
) -> (Network, Curvature, Vec<Matrix>) {
    let (rows, network) =
        (inputs.len() / 4, Network::new(Graph::mlp(4, &[6], 3, activation), backend, 0).unwrap());
    let (mut tape, mut curvature, mut gradient) = (
        Tape::new(&network, rows).unwrap(),
        Curvature::new(&network, max_block).unwrap(),
        network.zeros().unwrap(),
    );
    tape.input_mut(0).upload(inputs).unwrap();
    network.forward(&mut tape, 0..rows).unwrap();
    tape.seed_mut(1).write_from_host(|out| ops::fill_normal(out, 1, score_scale)).unwrap();
    curvature.measure(&network, &mut tape, 0..rows, 1.0).unwrap();
    tape.seed_mut(1).write_from_host(|out| ops::fill_normal(out, 2, score_scale)).unwrap();
    network.gradient(&mut tape, 0..rows, &mut gradient).unwrap();
    (network, curvature, gradient)
}

const REGION: TrustRegion = TrustRegion { kl: 0.01, max_step: 1e6, momentum: 0.0 };

#[test]
fn the_step_equals_a_dense_solve_scaled_to_the_budget() {
    for (backend, max_block) in
        BACKENDS.into_iter().flat_map(|backend| [(backend, 4096), (backend, 3)])
    {
        let (mut network, curvature, gradient) =
            create_problem(backend, Activation::Tanh, &sample_normal(4 * 20, 5), 1.0, max_block);
        let before = network.weight_values().unwrap().concat();
        let mut kfac =
            Kfac::new(&network, Settings { damping: 0.04, max_block, ..Settings::default() })
                .unwrap();
        kfac.observe(&curvature).unwrap();
        let groups = create_group(&network, REGION);
        let steps = kfac.step(network.weights_mut(), &gradient, &groups).unwrap();

        let blocks = curvature.layers.iter().map(|factors| {
            let (a, g) = (
                Tensor::block_diag(&factors.inputs.iter().map(to_symmetric).collect::<Vec<_>>()),
                to_symmetric(&factors.outputs),
            );
            let pi = (a.diag(0).mean(Kind::Double) / g.diag(0).mean(Kind::Double))
                .sqrt()
                .double_value(&[]);
            let damped = |x: Tensor, damping: f64| {
                (Tensor::eye(x.size()[0], (Kind::Double, Device::Cpu)) * damping + x).contiguous()
            };
            damped(a, 0.2 * pi).kron(&damped(g, 0.2 / pi))
        });
        let fisher = Tensor::block_diag(&blocks.collect::<Vec<_>>());
        let flat = Tensor::cat(
            &gradient.iter().map(|g| to_tensor(g.view()).reshape([-1])).collect::<Vec<_>>(),
            0,
        );
        let direction = Tensor::linalg_solve(&fisher, &flat, true);
        let expected =
            &direction * -(2.0 * REGION.kl / direction.dot(&fisher.mv(&direction))).sqrt();

        let step: Vec<f32> = network
            .weight_values()
            .unwrap()
            .concat()
            .iter()
            .zip(before)
            .map(|(after, before)| after - before)
            .collect();
        assert_close(&step, &to_values(&expected), 1e-4);
        assert!((steps[0].kl - REGION.kl).abs() < 1e-9);
    }
}

#[test]
fn degenerate_factors_give_a_finite_step() {
    let duplicated: Vec<f32> = sample_normal(20, 1).iter().flat_map(|x| [1e5 * x; 4]).collect();
    let cases = [
        (vec![0.0; 40], 1.0),
        (vec![0.0; 40], 0.0),
        (sample_normal(4, 1), 1.0),
        (duplicated, 1.0),
        (sample_normal(40, 1), 0.0),
    ];
    let mut failures = 0;
    for (backend, (inputs, score_scale)) in
        BACKENDS.into_iter().flat_map(|backend| cases.iter().map(move |case| (backend, case)))
    {
        let (mut network, curvature, gradient) =
            create_problem(backend, Activation::Relu, inputs, *score_scale, 4096);
        let mut kfac =
            Kfac::new(&network, Settings { damping: 1e-12, ..Settings::default() }).unwrap();
        kfac.observe(&curvature).unwrap();
        let groups = create_group(&network, REGION);
        kfac.step(network.weights_mut(), &gradient, &groups).unwrap();
        assert!(network.weight_values().unwrap().concat().iter().all(|w| w.is_finite()));
        failures += kfac.blocks()[0].stats.failures;
    }
    assert!(failures > 0, "the duplicated columns should have needed a retry");
}

#[test]
fn a_factor_that_is_not_finite_is_counted_and_the_last_inverse_kept() {
    for backend in BACKENDS {
        let (mut network, mut curvature, gradient) =
            create_problem(backend, Activation::Tanh, &sample_normal(80, 5), 1.0, 4096);
        let mut kfac =
            Kfac::new(&network, Settings { refresh_every: 1, ..Settings::default() }).unwrap();
        let (groups, good) =
            (create_group(&network, REGION), curvature.layers[0].outputs.to_vec().unwrap());
        let mut directions = Vec::new();
        for factor in [good.clone(), vec![f32::NAN; good.len()], good] {
            curvature.layers[0].outputs.view_mut().upload(&factor).unwrap();
            kfac.observe(&curvature).unwrap();
            kfac.step(network.weights_mut(), &gradient, &groups).unwrap();
            directions.push(kfac.blocks()[0].natural_gradient().to_vec().unwrap());
        }
        assert!(directions.iter().all(|direction| *direction == directions[0]));
        assert_eq!(kfac.blocks()[0].stats.failures, 1);
    }
}

#[test]
fn bad_damping_and_a_gradient_that_is_not_finite_are_rejected() {
    let (mut network, _, mut gradient) =
        create_problem(Backend::Cpu, Activation::Tanh, &sample_normal(8, 1), 1.0, 4096);
    for damping in [0.0, -1.0, f64::NAN] {
        assert!(Kfac::new(&network, Settings { damping, ..Settings::default() }).is_err());
    }
    ops::fill(gradient[1].view_mut(), f32::INFINITY).unwrap();
    let (before, groups) = (network.weight_values().unwrap(), create_group(&network, REGION));
    let result = Kfac::new(&network, Settings::default()).unwrap().step(
        network.weights_mut(),
        &gradient,
        &groups,
    );
    assert!(matches!(result, Err(Error::Diverged(_))));
    assert_eq!(network.weight_values().unwrap(), before);
}

#[test]
fn three_first_order_steps_match_libtorchs() {
    let algorithms = [
        FirstOrderAlgorithm::Sgd { momentum: 0.9 },
        FirstOrderAlgorithm::RmsProp { alpha: 0.9, eps: 0.01 },
        FirstOrderAlgorithm::Adam { beta1: 0.8, beta2: 0.95, eps: 0.01 },
    ];
    for (backend, algorithm) in
        BACKENDS.into_iter().flat_map(|backend| algorithms.map(|algorithm| (backend, algorithm)))
    {
        let mut network =
            Network::new(Graph::mlp(4, &[], 3, Activation::Tanh), backend, 0).unwrap();
        let store = tch::nn::VarStore::new(Device::Cpu);
        let weights = store.root().var_copy("w", &to_tensor(network.weights()[0].view()));
        let mut reference = match algorithm {
            FirstOrderAlgorithm::Sgd { momentum } => {
                tch::nn::Sgd { momentum, ..Default::default() }.build(&store, 0.1)
            }
            // Debiased, it is Adam without the mean gradient.
            FirstOrderAlgorithm::RmsProp { alpha: beta2, eps } => {
                tch::nn::Adam { beta1: 0.0, beta2, eps, ..Default::default() }.build(&store, 0.1)
            }
            FirstOrderAlgorithm::Adam { beta1, beta2, eps } => {
                tch::nn::Adam { beta1, beta2, eps, ..Default::default() }.build(&store, 0.1)
            }
        }
        .unwrap();
        let (mut optimizer, groups) = (
            FirstOrder::new(&network, algorithm).unwrap(),
            create_group(&network, FirstOrderStepConfig { learning_rate: 0.1, max_grad_norm: 2.0 }),
        );
        // Only the second gradient is long enough to be clipped.
        for (key, scale) in [(1, 0.1), (2, 3.0), (3, 0.2)] {
            let mut gradient = network.zeros().unwrap();
            gradient[0]
                .view_mut()
                .write_from_host(|out| ops::fill_normal(out, key, scale))
                .unwrap();
            optimizer.step(network.weights_mut(), &gradient, &groups).unwrap();
            reference.backward_step_clip_norm(
                &(&weights * to_tensor(gradient[0].view())).sum(Kind::Float),
                2.0,
            );
            assert_close(&network.weight_values().unwrap()[0], &to_values(&weights), 1e-5);
        }
    }
}
