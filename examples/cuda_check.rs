//! Checks a device against the CPU: `cuda_check [DEVICE [FILTER]]`, where the default is `cuda`, and
//! only cases whose name contains `FILTER` run.
//!
//! It compares consecutive updates from the same seed, trains every mode, and moves a run from the
//! device to the CPU and back. `docs/devices.md` says how to run it on a machine without Rust.

#[path = "shared/beacon.rs"]
mod beacon;

use std::{error::Error, ops::ControlFlow, process::ExitCode, sync::Mutex};

use kronrl::{
    Config, Run, Trainer,
    config::{Auto, Device, Override, Precision},
    ops::{Backend, Matrix},
    run::Resume,
};

/// These span six K-FAC refreshes, and all of the schedules of step sizes and noise.
const UPDATE_COUNT: u64 = 24;
/// The most that the weights' change may differ between devices, relative to its norm.
const F32_TOLERANCE: f64 = 1e-4;
/// For 256-256 networks and 2,048 samples, where `cpu-libtorch` differs by up to 8e-4.
const WIDE_F32_TOLERANCE: f64 = 1e-3;
const TF32_TOLERANCE: f64 = 0.1;
const BF16_TOLERANCE: f64 = 0.3;
/// Two runs diverge at the first discrete sample that rounding flips. That is rare and an error is
/// not, so a comparison fails only if it does so on each of this many seeds.
const MAX_SEED_COUNT: u64 = 3;
const OPTIMIZERS: [&str; 4] = ["kfac", "rmsprop", "adam", "sgd"];
/// Settings that between them reach every primitive.
const VARIANTS: [&str; 6] = [
    "update=backprop",
    "update=coagent coagent.hidden_final_noise=0.5",
    "policy.activation=relu backprop.shared_trunk=true shards=4",
    "update=coagent coagent.activation=relu shards=2",
    "update=coagent coagent.units=bernoulli",
    "update=coagent coagent.epsilon=0.5 coagent.modules=[\
     {name='a',inputs=['observation'],distribution='softmax',options=3,size=4},\
     {name='b',inputs=['a'],output='action'}]",
];

/// Whether the case passed, and what was measured.
type CaseResult = Result<(bool, String), Box<dyn Error>>;

enum Check {
    /// Every update agrees with the CPU's, within this tolerance.
    Agrees(f64),
    /// The mean return reaches this.
    Learns(f64),
    MovesBetweenDevices,
}

fn create_config(settings: &str) -> kronrl::Result<Config> {
    let mut config =
        Config { shards: Auto::Given(1), precision: Precision::F32, ..Config::default() };
    (config.a2c.n_steps, config.critic.replays, config.kfac.inversion_delay) =
        (8, 1, Auto::Given(3));
    (config.policy.net_arch, config.a2c.advantage_decay) = (vec![32, 20], Auto::Given(0.9));
    config
        .set_all(&settings.split(' ').map(Override::parse).collect::<kronrl::Result<Vec<_>>>()?)?;
    Ok(config)
}

fn create_trainer(config: &Config, device: Device) -> kronrl::Result<Trainer> {
    let config = Config { device, threads: Auto::Given(2), ..config.clone() };
    if config.env.id == "Beacon" {
        Trainer::with_env(config, beacon::Beacon::make)
    } else {
        Trainer::new(config)
    }
}

/// The largest relative difference over the updates, and whether the device replayed graphs.
fn compare_updates(config: &Config, device: Device) -> kronrl::Result<(f64, bool)> {
    let (mut actual, mut expected) =
        (create_trainer(config, device)?, create_trainer(config, Device::Cpu)?);
    let read_weights =
        |trainer: &Trainer| trainer.policy().network.weight_values().map(|layers| layers.concat());
    let compute_distance = |a: &[f32], b: &[f32]| {
        a.iter().zip(b).map(|(a, b)| f64::from(a - b).powi(2)).sum::<f64>().sqrt()
    };
    let (initial, mut largest) = (read_weights(&expected)?, 0.0_f64);
    for _ in 0..UPDATE_COUNT {
        actual.update()?;
        expected.update()?;
        let reference = read_weights(&expected)?;
        let difference = compute_distance(&read_weights(&actual)?, &reference)
            / compute_distance(&initial, &reference);
        largest = if difference.is_nan() { f64::INFINITY } else { largest.max(difference) };
    }
    let statistics = actual.queue_statistics();
    Ok((largest, statistics.replay_count > 0 && statistics.fallback_reason.is_none()))
}

fn check_agreement(mut config: Config, device: Device, tolerance: f64) -> CaseResult {
    config.total_timesteps = (UPDATE_COUNT + 1) * config.batch_size() as u64;
    let mut report = format!("{UPDATE_COUNT} updates differ by at most");
    for seed in 0..MAX_SEED_COUNT {
        let (difference, has_replayed) =
            compare_updates(&Config { seed, ..config.clone() }, device)?;
        report += &format!(" {difference:.1e} (seed {seed})");
        if !has_replayed {
            return Ok((false, report + ", without graphs"));
        }
        if difference < tolerance {
            return Ok((true, report));
        }
    }
    Ok((false, report))
}

fn check_learning(config: &Config, device: Device, target: f64) -> CaseResult {
    let mut trainer = create_trainer(config, device)?;
    trainer.learn(|_| Ok(ControlFlow::Continue(())))?;
    let mean_return = trainer.episodes().mean_return().unwrap_or(f64::NAN);
    Ok((
        mean_return >= target && trainer.queue_statistics().fallback_reason.is_none(),
        format!("mean return {mean_return:.2}"),
    ))
}

fn check_device_change(config: &Config, device: Device) -> CaseResult {
    let directory = tempfile::tempdir()?;
    let mut summary = Run::create(create_trainer(config, device)?, directory.path())?
        .train(|_| ControlFlow::Continue(()))?;
    for (device, steps) in [(Device::Cpu, 20_000), (device, 40_000)] {
        let options = Resume { steps: Some(steps), device: Some(device), ..Resume::default() };
        summary = Run::resume(directory.path(), options)?.train(|_| ControlFlow::Continue(()))?;
    }
    Ok((
        summary.steps >= 40_000 && summary.mean_return > Some(100.0),
        "resumed on the CPU, and then on the device".into(),
    ))
}

fn check_memory_exhaustion(backend: Backend) -> (bool, String) {
    match Matrix::<f32>::zeros(backend, 1 << 20, 1 << 20) {
        Err(error @ kronrl::Error::OutOfGpuMemory(_)) => {
            (true, error.to_string().replace('\n', ";"))
        }
        other => (false, format!("{other:?}")),
    }
}

fn list_cases() -> Vec<(String, Check)> {
    let tasks = [
        "env.id=CartPole-v1 a2c.ent_coef=0.01",
        "env.id=Pendulum-v1 env.max_episode_steps=11 a2c.final_noise=0.5",
        "env.id=Beacon",
    ];
    let mut cases = vec![(
        "env.id=CartPole-v1 total_timesteps=1e4 shards=2 precision=auto".into(),
        Check::MovesBetweenDevices,
    )];
    for task in tasks {
        for (index, variant) in VARIANTS.iter().enumerate() {
            // The two update rules take every optimizer, and the other variants K-FAC.
            let optimizers = &OPTIMIZERS[..if index < 2 { OPTIMIZERS.len() } else { 1 }];
            let list_settings = optimizers
                .iter()
                .map(|optimizer| format!("{task} optimizer={optimizer} {variant}"));
            cases.extend(list_settings.map(|settings| (settings, Check::Agrees(F32_TOLERANCE))));
        }
    }
    let large = "env.id=Pendulum-v1 env.n_envs=256 policy.net_arch=256,256";
    let others = [
        ("env.id=Beacon kfac.max_block=40".into(), F32_TOLERANCE),
        ("env.id=Acrobot-v1 a2c.returns=average".into(), F32_TOLERANCE),
        ("env.id=Gridworld-v0 env.max_episode_steps=5".into(), F32_TOLERANCE),
        ("env.id=MountainCarContinuous-v0 env.frame_stack=5".into(), F32_TOLERANCE),
        (format!("{large} optimizer=rmsprop"), WIDE_F32_TOLERANCE),
        (large.into(), WIDE_F32_TOLERANCE),
        (format!("{large} precision=tf32"), TF32_TOLERANCE),
        (format!("{large} precision=bf16"), BF16_TOLERANCE),
        (format!("{large} precision=bf16 update=coagent optimizer=rmsprop"), BF16_TOLERANCE),
    ];
    cases.extend(others.map(|(settings, tolerance)| (settings, Check::Agrees(tolerance))));
    for (task, target) in [
        ("env.id=CartPole-v1 total_timesteps=4e4", 100.0),
        ("env.id=Beacon total_timesteps=15000", 0.5),
    ] {
        for update in ["backprop", "coagent"] {
            for mode in ["optimizer=kfac precision=bf16", "optimizer=rmsprop precision=auto"] {
                cases.push((
                    format!("{task} policy.net_arch=64,64 update={update} {mode}"),
                    Check::Learns(target),
                ));
            }
        }
    }
    for mode in ["a2c.asynchronous=true shards=2", "a2c.returns=episodic a2c.n_steps=32"] {
        cases
            .push((format!("env.id=CartPole-v1 total_timesteps=6e4 {mode}"), Check::Learns(100.0)));
    }
    cases
}

fn print_result(name: &str, (has_passed, report): (bool, String)) -> bool {
    println!("{} {name}: {report}", if has_passed { "ok    " } else { "FAILED" });
    has_passed
}

/// Runs the cases on all cores, and returns whether all passed.
fn run_cases(device: Device, filter: &str) -> Result<bool, Box<dyn Error>> {
    // CUDA must be loaded before LibTorch first looks for it.
    let mut has_passed = match device {
        Device::Cuda(index) => {
            print_result("out of memory", check_memory_exhaustion(Backend::cuda(index)?))
        }
        _ => true,
    };
    let cases =
        Mutex::new(list_cases().into_iter().filter(|(settings, _)| settings.contains(filter)));
    let take_case = || cases.lock().expect("no case panics").next();
    let run_case = |(settings, check): (String, Check)| {
        let result = create_config(&settings).map_err(Into::into).and_then(|config| match check {
            Check::Agrees(tolerance) => check_agreement(config, device, tolerance),
            Check::Learns(target) => check_learning(&config, device, target),
            Check::MovesBetweenDevices => check_device_change(&config, device),
        });
        print_result(&settings, result.unwrap_or_else(|error| (false, error.to_string())))
    };
    std::thread::scope(|scope| {
        let run_remaining =
            || std::iter::from_fn(take_case).map(run_case).fold(true, |all, one| all & one);
        let threads: Vec<_> = (0..kronrl::parallel::available_threads().min(4))
            .map(|_| scope.spawn(run_remaining))
            .collect();
        threads.into_iter().for_each(|thread| has_passed &= thread.join().unwrap_or(false));
    });
    Ok(has_passed)
}

fn main() -> ExitCode {
    let [device, filter] = [(1, "cuda"), (2, "")]
        .map(|(index, default)| std::env::args().nth(index).unwrap_or(default.into()));
    match device.parse::<Device>().map_err(Into::into).and_then(|device| run_cases(device, &filter))
    {
        Ok(true) => return ExitCode::SUCCESS,
        Ok(false) => eprintln!("error: a check failed"),
        Err(error) => eprintln!("error: {error}"),
    }
    ExitCode::FAILURE
}

#[test]
fn the_device_resident_update_passes_on_the_cpu() {
    assert!(run_cases(Device::CpuLibTorch, "").unwrap());
}
