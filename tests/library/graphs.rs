//! Graphs of modules from the settings.

use kronrl::{
    Config, Policy,
    env::Spaces,
    nn::{Node, Source},
    ops::Backend,
    policy::Role,
};

use crate::common::*;

fn build_policy(modules: &str) -> kronrl::Result<Policy> {
    let config =
        Config::from_toml(&format!("update = 'coagent'\ncoagent.modules = [{modules}]"), "a test")?;
    config.validate()?;
    Policy::new(&config, &Spaces::continuous(4, &[(-1.0, 1.0); 2]), Backend::Cpu)
}

#[test]
fn modules_may_be_listed_in_any_order_and_share_the_action() {
    let policy = build_policy(
        "{name='right', inputs=['eye'], output='action[1]'},
         {name='left', inputs=['eye', 'observation[3]'], layers=[8], output='action[:1]'},
         {name='eye', inputs=['observation[1:3]'], layers=[6, 5], size=2}",
    )
    .unwrap();
    let graph = policy.network.graph();
    assert_eq!(graph.layers[0].inputs, [Source { node: Node::Input(0), columns: 1..3 }]);
    let modules: Vec<_> = policy
        .spec
        .modules(graph)
        .into_iter()
        .map(|module| (module.name, module.layers.len(), module.role))
        .collect();
    let expected = [
        ("eye", 3, Role::Hidden(2)),
        ("right", 2, Role::Action),
        ("left", 3, Role::Action),
        ("critic", 3, Role::Critic),
    ];
    assert_eq!(modules, expected.map(|(name, layers, role)| (name.to_owned(), layers, role)));
    assert_eq!(graph.layers[policy.spec.heads[0].layer].name, "left.action");
}

#[test]
fn invalid_graphs_are_rejected_with_the_module_name() {
    let out = "{name='out', inputs=['a'], output='action'}";
    let cases = [
        (format!("{out}, {{name='a', inputs=['b']}}, {{name='b', inputs=['a']}}"), "cycle: `a` reads `b` reads `a`"),
        (format!("{out}, {{name='a', inputs=['a']}}"), "cycle: `a` reads `a`"),
        (format!("{out}, {{name='a', inputs=['observaton']}}"), "did you mean `observation`"),
        (out.into(), "module `out` reads `a`, which is neither"),
        (format!("{out}, {{name='a', inputs=['observation[2:9]']}}"), "has only the values [0:4]"),
        (format!("{out}, {{name='a', inputs=['observation.arm']}}"), "has no such component"),
        (format!("{out}, {{name='a', inputs=['observation']}}, {{name='b', inputs=['a']}}"), "nothing reads module `b`"),
        (format!("{out}, {{name='a', inputs=['observation']}}, {{name='a', inputs=['a']}}"), "two modules are named `a`"),
        (format!("{out}, {{name='a', inputs=['observation'], size=0}}"), "`size` of module `a` must be"),
        (format!("{out}, {{name='a', inputs=['observation'], options=3}}"), "`options` has no effect in module `a`"),
        (format!("{out}, {{name='a', inputs=['observation'], widht=3}}"), "unknown field `widht`"),
        ("{name='a', inputs=['observation'], output='action[0]'}".into(), "no module outputs action[1]"),
        ("{name='a', inputs=['observation'], output='action'}, {name='b', inputs=['observation'], output='action[1]'}".into(), "`a` and `b` output the same"),
    ];
    for (modules, expected) in cases {
        let error = build_policy(&modules).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn example_module_graphs_reach_their_target_returns() {
    for seed in 0..3 {
        assert!(
            train_and_score(load_preset("configs/thomas-figure-1.toml", &format!("seed={seed}")))
                > -23.0
        );
        assert!(
            train_and_score(load_preset("configs/hybrid.toml", &format!("seed={seed}"))) >= 450.0
        );
    }
}
