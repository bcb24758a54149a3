//! The explicit backward pass equals autograd's.

use kronrl::{
    Policy,
    env::{ActionKind, Discrete, ObservationKind, Observations, SpaceComponent, Spaces},
    nn::{Network, Node, Tape, UnitKind},
    ops::{Activation, Backend},
    policy::PolicyRunner,
};
use tch::{Kind, Tensor};

use crate::common::*;

/// The network in LibTorch's own layers. Returns its weights and each layer's z.
///
/// A stochastic layer passes on the sample that is on the tape, as a constant.
pub fn run_in_libtorch(network: &Network, tape: &Tape) -> (Vec<Tensor>, Vec<Tensor>) {
    let weights: Vec<Tensor> =
        network.weights().iter().map(|w| to_tensor(w.view()).set_requires_grad(true)).collect();
    let rows = tape.input(0).shape().0 as i64;
    let (mut outputs, mut zs): (Vec<Tensor>, Vec<Tensor>) = (Vec::new(), Vec::new());
    for (index, (layer, w)) in network.graph().layers.iter().zip(&weights).enumerate() {
        let sources = layer.inputs.iter().map(|source| {
            let whole = match source.node {
                Node::Input(input) => to_tensor(tape.input(input)),
                Node::Layer(parent) => outputs[parent].shallow_clone(),
            };
            whole.narrow(1, source.columns.start as i64, source.columns.len() as i64)
        });
        let x = Tensor::cat(
            &sources
                .chain([Tensor::zeros([rows, 0], (Kind::Double, tch::Device::Cpu))])
                .collect::<Vec<_>>(),
            1,
        );
        let (matrix, bias) = (w.narrow(0, 0, layer.fan_in() as i64), w.get(layer.fan_in() as i64));
        let z = match layer.convolution {
            None => x.matmul(&matrix) + bias,
            Some(window) => {
                let [height, width, channels, kernel] =
                    [window.image.height, window.image.width, window.image.channels, window.kernel]
                        .map(|n| n as i64);
                let kernels = matrix.view([kernel, kernel, channels, -1]).permute([3, 2, 0, 1]);
                let images = x.view([rows, height, width, channels]).permute([0, 3, 1, 2]);
                images
                    .conv2d(&kernels, Some(bias), window.stride as i64, 0, 1, 1)
                    .permute([0, 2, 3, 1])
                    .reshape([rows, -1])
            }
        };
        outputs.push(match layer.units {
            UnitKind::Deterministic(Activation::Tanh) => z.tanh(),
            UnitKind::Deterministic(Activation::Relu) => z.relu(),
            _ => to_tensor(tape.output(index)),
        });
        zs.push(z);
    }
    (weights, zs)
}

/// A vector and an image in. Two masked discrete actions with two continuous ones between them out.
fn create_mixed_spaces(bounds: (f32, f32)) -> Spaces {
    fn create_component<Kind>(name: &str, shape: &[usize], kind: Kind) -> SpaceComponent<Kind> {
        SpaceComponent { name: name.into(), shape: shape.into(), kind }
    }
    let discrete = |n| ActionKind::Discrete(vec![Discrete { n, start: 0 }]);
    Spaces {
        observation: vec![
            create_component("state", &[5], ObservationKind::Real),
            create_component(
                "view",
                &[2, 11, 9],
                ObservationKind::Image { channels_first: true, max: 255 },
            ),
        ],
        action: vec![
            create_component("gear", &[], discrete(3)),
            create_component("wheel", &[2], ActionKind::Real(vec![bounds; 2])),
            create_component("horn", &[], discrete(2)),
        ],
        masked: true,
    }
}

/// More rows than one block, so that blocks are joined too.
const ROWS: usize = 300;
const ENTROPY: f32 = 0.3;

struct Batch {
    policy: Policy,
    runner: PolicyRunner,
    masks: Vec<bool>,
    actions: Vec<f32>,
}

fn create_batch(settings: &str, backend: Backend, bounds: (f32, f32)) -> Batch {
    let config = create_config(&format!(
        "policy.net_arch=11,6 policy.conv=[[4,3,2],[3,2,1]] env.norm_obs=false {settings}"
    ));
    let mut policy = Policy::new(&config, &create_mixed_spaces(bounds), backend).unwrap();
    for (key, weights) in (0..).zip(policy.network.weights_mut()) {
        let (rows, cols) = weights.shape();
        kronrl::ops::axpby(
            weights.view_mut(),
            1.0,
            sample_matrix(backend, rows, cols, key).view(),
            0.2,
        )
        .unwrap();
    }
    let observations = Observations {
        values: sample_normal(5 * ROWS, 50),
        images: vec![
            sample_normal(198 * ROWS, 51).iter().map(|x| (x.abs() * 90.0) as u8).collect(),
        ],
    };
    let masks: Vec<bool> =
        (0..ROWS).flat_map(|row| [row % 3 != 0, true, row % 5 != 0, true, true]).collect();
    let (runner, actions) = sample_actions(&policy, ROWS, &observations, &masks, 0);
    Batch { policy, runner, masks, actions }
}

impl Batch {
    fn compute_gradient(&mut self) -> Vec<Vec<f32>> {
        let gradient = compute_gradient(
            &mut self.runner,
            &self.policy,
            &sample_normal(ROWS, 60),
            ENTROPY,
            &sample_normal(ROWS, 61),
        );
        gradient.iter().map(|matrix| matrix.to_vec().unwrap()).collect()
    }

    /// The same gradient from the log-probabilities written out, by autograd.
    fn compute_expected_gradient(&self) -> Vec<Vec<f32>> {
        let (network, blueprint, tape) =
            (&self.policy.network, &self.policy.spec, self.runner.tape());
        let (weights, z) = run_in_libtorch(network, tape);
        let column = |values: &[f32]| {
            Tensor::from_slice(values).view([ROWS as i64, -1]).to_kind(Kind::Double)
        };
        let (actions, allowed) =
            (column(&self.actions), Tensor::from_slice(&self.masks).view([-1, 5]));
        let heads = blueprint.heads.iter().map(|head| z[head.layer].shallow_clone());
        let (outputs, advantage) =
            (Tensor::cat(&heads.collect::<Vec<_>>(), 1), column(&sample_normal(ROWS, 60)));

        let mut objective =
            (column(&sample_normal(ROWS, 61)) * &z[blueprint.value.unwrap()]).sum(Kind::Double);
        let mut add = |log_probability: Tensor, entropy: Tensor| {
            objective += (&advantage * log_probability).sum(Kind::Double)
                + f64::from(ENTROPY) * entropy.sum(Kind::Double);
        };
        for (logits, mask, category_count, action) in [(0, 0, 3, 0), (5, 3, 2, 3)] {
            let temperature = blueprint
                .heads
                .iter()
                .find(|head| head.actions.contains(&action))
                .unwrap()
                .temperature;
            let logits = outputs.narrow(1, logits, category_count) / f64::from(temperature);
            let log_p = logits
                .masked_fill(&allowed.narrow(1, mask, category_count).logical_not(), -1e3)
                .log_softmax(1, Kind::Double);
            add(
                log_p.gather(1, &actions.narrow(1, action as i64, 1).to_kind(Kind::Int64), false),
                -(log_p.exp() * &log_p),
            );
        }
        let log_std = &z[blueprint.heads.iter().find_map(|head| head.log_std).unwrap()];
        let standardized = (actions.narrow(1, 1, 2) - outputs.narrow(1, 3, 2)) / log_std.exp();
        add(-0.5 * standardized.square() - log_std, log_std.shallow_clone());

        for (index, layer) in
            network.graph().layers.iter().enumerate().filter(|(_, layer)| layer.is_stochastic())
        {
            let (z, sample) = (&z[index], to_tensor(tape.output(index)));
            let log_probability = match layer.units {
                UnitKind::Gaussian { sigma, activation: Activation::Relu } => {
                    let (on, sigma) = (sample.gt(0.0), f64::from(sigma));
                    let density: Tensor = -0.5 * ((sample - z) / sigma).square();
                    density.where_self(&on, &(-z / sigma).special_log_ndtr())
                }
                UnitKind::Gaussian { sigma, .. } => {
                    let noisy = z.detach() + f64::from(sigma * sigma) * to_tensor(tape.seed(index));
                    assert_close(&to_values(&sample), &to_values(&noisy.tanh()), 1e-5);
                    -0.5 * ((noisy - z) / f64::from(sigma)).square()
                }
                UnitKind::Softmax { category_count: options, temperature } => {
                    (z.view([ROWS as i64, -1, options as i64]) / f64::from(temperature))
                        .log_softmax(2, Kind::Double)
                        .view_as(z)
                        * sample
                }
                _ => (z * sample * 2.0).log_sigmoid(),
            };
            add(log_probability, Tensor::from(0.0));
        }
        objective.backward();
        weights.iter().map(|weights| to_values(&weights.grad())).collect()
    }
}

const UNBOUNDED: (f32, f32) = (f32::MIN, f32::MAX);
const GRAPH: &str = r#"update=coagent coagent.modules=[{name="eye",inputs=["observation.view"],layers=[5],size=3},{name="vote",inputs=["observation.state[1:4]","eye"],distribution="softmax",size=2,options=3,temperature=0.5},{name="hand",inputs=["vote","observation"],layers=[4],output="action[0:3]",temperature=2},{name="foot",inputs=["eye"],output="action.horn"}]"#;

#[test]
fn the_gradient_of_every_kind_of_policy_equals_autograds() {
    let kinds = [
        "",
        "policy.activation=relu",
        "backprop.shared_trunk=true",
        "policy.net_arch=[]",
        "policy.net_arch=24,16",
        "update=coagent",
        "update=coagent policy.activation=relu",
        "update=coagent coagent.units=bernoulli",
        GRAPH,
    ];
    for (settings, backend) in
        kinds.into_iter().flat_map(|kind| BACKENDS.map(|backend| (kind, backend)))
    {
        let mut batch = create_batch(settings, backend, UNBOUNDED);
        for (expected, actual) in
            batch.compute_expected_gradient().iter().zip(batch.compute_gradient())
        {
            assert_close(&actual, expected, 2e-4);
        }
    }
}

#[test]
fn the_environment_gets_the_clipped_action_and_the_gradient_the_unclipped_one() {
    let [mut free, mut bounded] =
        [UNBOUNDED, (-1.0, 1.0)].map(|bounds| create_batch("", Backend::Cpu, bounds));
    let wheel = |batch: &Batch| batch.actions.chunks(4).map(|action| action[1]).collect::<Vec<_>>();
    assert!(wheel(&free).iter().any(|x| x.abs() > 1.0));
    assert_eq!(
        wheel(&bounded),
        wheel(&free).iter().map(|x| x.clamp(-1.0, 1.0)).collect::<Vec<_>>()
    );
    assert_eq!(bounded.compute_gradient(), free.compute_gradient());
}

#[test]
fn a_masked_category_is_never_selected() {
    let batch = create_batch("", Backend::Cpu, UNBOUNDED);
    assert!(
        batch
            .actions
            .chunks(4)
            .zip(batch.masks.chunks(5))
            .all(|(action, mask)| mask[action[0] as usize])
    );
}

#[test]
fn shards_change_an_update_only_by_rounding() {
    for env in ["CartPole-v1", "Pendulum-v1"] {
        let [one, three] = [1, 3].map(|shards| {
            read_weights(&train(create_config(&format!(
                "env.id={env} shards={shards} total_timesteps=768"
            ))))
        });
        assert_close(&three, &one, 1e-4);
    }
}
