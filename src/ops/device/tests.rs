//! Checks of the device path that need no GPU: the generated source, and the fallback to eager runs.

use std::{cell::Cell, collections::HashMap, fs, ops::ControlFlow, process, sync::Mutex};

use libloading::Library;

use super::{
    Command, Executor, Recording,
    cuda::compiler,
    host::run_nodes,
    schedule::Node,
    source::{EntryPoint, KernelLaunch},
};
use crate::{
    Config, Error, Result, Trainer,
    config::Override,
    env::{Copies, Discrete, ObservationKind, SpaceComponent, Spaces, Step, VecEnv},
    kernels::CUDA_SOURCE,
    ops::libtorch_directory,
};

const MODES: [&str; 4] = [
    "update=backprop optimizer=kfac",
    "update=backprop optimizer=rmsprop",
    "update=coagent optimizer=kfac",
    "update=coagent optimizer=rmsprop",
];

/// How the queues that this thread creates differ from the usual.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Variant {
    Unchanged,
    /// Notes every entry point in `ENTRY_POINTS`.
    CollectsSource,
    /// Runs kernels from `HOST_LIBRARY`.
    RunsGeneratedSource,
    FailsToCompile,
    FailsToCapture,
    FailsToReplay,
    /// A replay leaves out its last node.
    ReplaysIncorrectly,
}

thread_local!(static VARIANT: Cell<Variant> = const { Cell::new(Variant::Unchanged) });
/// Each entry point, and the index of its function in `HOST_LIBRARY`.
static ENTRY_POINTS: Mutex<Option<HashMap<EntryPoint, usize>>> = Mutex::new(None);
static HOST_LIBRARY: Mutex<Option<Library>> = Mutex::new(None);

struct TestExecutor {
    inner: Box<dyn Executor>,
    variant: Variant,
    graphs: Vec<Vec<Node>>,
}

pub(super) fn wrap_executor(inner: Box<dyn Executor>) -> Box<dyn Executor> {
    Box::new(TestExecutor { inner, variant: VARIANT.get(), graphs: Vec::new() })
}

impl Executor for TestExecutor {
    fn compile(&mut self, commands: &[Command], nodes: &[Node]) -> Result<()> {
        if self.variant == Variant::FailsToCompile && nodes.len() < commands.len() {
            return Err(Error::Device("injected".into()));
        }
        let launches =
            nodes.iter().filter_map(|node| KernelLaunch::new(&commands[node.commands.clone()], 0));
        for launch in launches.filter(|_| self.variant == Variant::CollectsSource) {
            let mut entry_points = ENTRY_POINTS.lock().unwrap();
            let entry_points = entry_points.get_or_insert_default();
            let index = entry_points.len();
            entry_points.entry(launch.entry_point).or_insert(index);
        }
        self.inner.compile(commands, nodes)
    }

    fn run(&mut self, recording: &Recording, nodes: &[Node]) -> Result<()> {
        if self.variant != Variant::RunsGeneratedSource {
            return self.inner.run(recording, nodes);
        }
        let scalars: Vec<u64> = bytemuck::pod_collect_to_vec(&recording.scalars);
        for node in nodes {
            let commands = &recording.commands[node.commands.clone()];
            let Some(launch) = KernelLaunch::new(commands, scalars.as_ptr().expose_provenance())
            else {
                run_nodes(recording, std::slice::from_ref(node))?;
                continue;
            };
            let index = ENTRY_POINTS.lock().unwrap().as_ref().unwrap()[&launch.entry_point];
            let library = HOST_LIBRARY.lock().unwrap();
            // SAFETY: `compile_for_host` generated this function for these parameters.
            unsafe {
                let function = library
                    .as_ref()
                    .unwrap()
                    .get::<extern "C" fn(*const usize)>(format!("launch{index}"));
                function.unwrap()(launch.words.as_ptr());
            }
        }
        Ok(())
    }

    fn capture(&mut self, commands: &[Command], nodes: &[Node]) -> Result<usize> {
        if self.variant == Variant::FailsToCapture {
            return Err(Error::Device("injected".into()));
        }
        self.graphs.push(nodes.to_vec());
        self.inner.capture(commands, nodes)
    }

    fn replay(&mut self, graph: usize, recording: &Recording) -> Result<()> {
        let nodes = self.graphs[graph].clone();
        match self.variant {
            Variant::RunsGeneratedSource => self.run(recording, &nodes),
            Variant::ReplaysIncorrectly => self.run(recording, &nodes[..nodes.len() - 1]),
            Variant::FailsToReplay => self
                .run(recording, &nodes[..nodes.len() / 2])
                .and(Err(Error::Device("injected".into()))),
            _ => self.inner.replay(graph, recording),
        }
    }

    fn copy(&mut self, to: usize, from: usize, size: usize) -> Result<()> {
        self.inner.copy(to, from, size)
    }

    fn upload(&mut self, address: usize, bytes: &[u8]) -> Result<()> {
        self.inner.upload(address, bytes)
    }

    fn download(&mut self, address: usize, out: &mut [u8]) -> Result<()> {
        self.inner.download(address, out)
    }

    fn synchronize(&mut self) -> Result<()> {
        self.inner.synchronize()
    }

    fn stream(&self) -> usize {
        self.inner.stream()
    }
}

/// An image, a wide vector and masked actions, all functions of a counter.
struct MixedEnv(Spaces, usize);

impl MixedEnv {
    fn create(_: Copies) -> Result<Box<dyn VecEnv>> {
        let mut spaces = Spaces { masked: true, ..Spaces::discrete(35, 11) };
        let image = ObservationKind::Image { channels_first: true, max: 255 };
        let category = ObservationKind::Discrete(vec![Discrete { n: 3, start: 0 }]);
        for (name, shape, kind) in [("image", vec![2, 7, 6], image), ("category", vec![], category)]
        {
            spaces.observation.push(SpaceComponent { name: name.into(), shape, kind });
        }
        Ok(Box::new(Self(spaces, 0)))
    }
}

impl VecEnv for MixedEnv {
    fn name(&self) -> &str {
        "Mixed"
    }

    fn spaces(&self) -> &Spaces {
        &self.0
    }

    fn reset(&mut self, out: &mut Step) -> Result<()> {
        let mut next = || {
            self.1 = (self.1 * 75 + 74) % 65_537;
            self.1
        };
        out.observations.values.fill_with(|| (next() % 3) as f32);
        out.observations.images[0].fill_with(|| next() as u8);
        out.masks
            .iter_mut()
            .enumerate()
            .for_each(|(index, mask)| *mask = index % 11 == 0 || next() % 2 == 0);
        Ok(())
    }

    fn step(&mut self, actions: &[f32], out: &mut Step) -> Result<()> {
        out.final_observations.clone_from(&out.observations);
        for (index, &action) in actions.iter().enumerate() {
            (out.rewards[index], out.truncated[index]) = (action.into(), action == 3.0);
        }
        self.reset(out)
    }
}

fn train(variant: Variant, settings: &str) -> Trainer {
    let common = "device=cpu-libtorch threads=1 env.n_envs=5 a2c.n_steps=4 total_timesteps=240 policy.net_arch=16,12";
    let overrides: Vec<_> = format!("{common} {settings}")
        .split(' ')
        .map(|text| Override::parse(text).unwrap())
        .collect();
    let mut config = Config::default();
    config.set_all(&overrides).unwrap();
    VARIANT.set(variant);
    let trainer = if config.env.id.is_empty() {
        Trainer::with_env(config, MixedEnv::create)
    } else {
        Trainer::new(config)
    };
    VARIANT.set(Variant::Unchanged);
    let mut trainer = trainer.unwrap();
    trainer.learn(|_| Ok(ControlFlow::Continue(()))).unwrap();
    // Inside a queue, the kernels that metrics use take the same path.
    VARIANT.set(variant);
    let queue = super::Queue::new(trainer.policy().network.backend());
    VARIANT.set(Variant::Unchanged);
    queue.unwrap().record(|| trainer.metrics()).unwrap();
    trainer
}

fn read_weights(trainer: &Trainer) -> Vec<f32> {
    trainer.policy().network.weight_values().unwrap().concat()
}

/// Builds the entry points with the host's C++ compiler, as functions that loop over their threads.
fn compile_for_host(entry_points: &HashMap<EntryPoint, usize>) -> Library {
    let mut source = String::from(CUDA_SOURCE);
    for (entry_point, index) in entry_points {
        let types = entry_point.parameter_types.iter().enumerate();
        let arguments: Vec<_> =
            types.map(|(position, name)| format!("({name})words[{position}]")).collect();
        source += &format!(
            "static void run{index}(usize thread, {}) {{\n{}}}\nextern \"C\" void launch{index}(const usize* words) {{\n\
             for (usize thread = 0; thread < words[0]; thread++) run{index}(thread, {});\n}}\n",
            entry_point.declare_parameters(),
            entry_point.body,
            arguments.join(", "),
        );
    }
    let directory = tempfile::tempdir().unwrap();
    let [source_path, library_path] =
        ["kernels.cpp", "kernels.so"].map(|name| directory.path().join(name));
    fs::write(&source_path, source).unwrap();
    let flags = ["-std=c++20", "-w", "-ffp-contract=off", "-shared", "-fPIC", "-o"];
    let output = process::Command::new("c++")
        .args(flags)
        .args([&library_path, &source_path])
        .output()
        .unwrap();
    let errors: String = String::from_utf8_lossy(&output.stderr)
        .lines()
        .filter(|line| line.contains("error"))
        .take(20)
        .collect::<Vec<_>>()
        .join("\n");
    assert!(output.status.success(), "{errors}");
    // SAFETY: the library has no initialisers.
    unsafe { Library::new(library_path) }.unwrap()
}

#[test]
fn the_generated_source_compiles_for_a_gpu_and_equals_the_rust_kernels() {
    let graph = "update=coagent coagent.epsilon=0.5 coagent.modules=[\
        {name='s',inputs=['observation'],distribution='softmax',options=3,size=4},\
        {name='b',inputs=['observation'],distribution='bernoulli',size=9},\
        {name='out',inputs=['s','b'],output='action'}]";
    let mut cases: Vec<String> =
        MODES.iter().map(|mode| format!("env.id=CartPole-v1 a2c.ent_coef=0.01 {mode}")).collect();
    cases.extend([
        "env.id=Pendulum-v1 env.max_episode_steps=3 update=coagent policy.activation=relu precision=bf16 critic.replays=1".into(),
        "env.id=MountainCarContinuous-v0 a2c.returns=average optimizer=adam env.clip_reward=true shards=2".into(),
        "env.id=MountainCar-v0 env.max_episode_steps=9 a2c.returns=episodic optimizer=sgd".into(),
        format!("env.id=Acrobot-v1 optimizer=sgd {graph}"),
        "env.id=Gridworld-v0 optimizer=sgd policy.net_arch=[]".into(),
        "policy.conv=[[3,3,2],[9,2,1]] backprop.shared_trunk=true precision=bf16".into(),
    ]);
    let expected: Vec<_> =
        cases.iter().map(|settings| train(Variant::CollectsSource, settings)).collect();
    let entry_points = ENTRY_POINTS.lock().unwrap().clone().unwrap();
    assert!(entry_points.keys().any(|entry_point| {
        ["select_action", "step_task", "track_episode", "record_transition", "encode_row"]
            .iter()
            .all(|name| entry_point.label.contains(name))
    }));
    // Only the CPU's own implementation of moments is never launched on a device.
    let kernels = CUDA_SOURCE
        .lines()
        .filter_map(|line| line.split_once("INLINE void fn_")?.1.split_once("(usize "));
    let unused: Vec<_> = kernels
        .map(|(name, _)| name)
        .filter(|name| entry_points.keys().all(|entry_point| !entry_point.label.contains(name)))
        .collect();
    assert!(
        unused.iter().all(|name| ["compute_column_moments", "reset_task"].contains(name)),
        "{unused:?}"
    );

    std::thread::scope(|scope| {
        // The CPU-only LibTorch has no NVRTC.
        if libtorch_directory().join("libtorch_cuda.so").exists() {
            scope.spawn(|| {
                compiler::compile_module(&entry_points.keys().collect::<Vec<_>>(), 90)
                    .unwrap_or_else(|error| panic!("{error}"));
                assert!(
                    compiler::check_architecture(35)
                        .unwrap_err()
                        .to_string()
                        .contains("compute capabilities")
                );
            });
        }
        *HOST_LIBRARY.lock().unwrap() = Some(compile_for_host(&entry_points));
    });
    for (settings, expected) in cases.iter().zip(expected) {
        let actual = train(Variant::RunsGeneratedSource, settings);
        assert_eq!(actual.queue_statistics().fallback_reason, None, "{settings}");
        assert!(read_weights(&actual) == read_weights(&expected), "{settings}");
        assert!(actual.episodes().recent().eq(expected.episodes().recent()), "{settings}");
    }
}

#[test]
fn a_failed_compilation_capture_or_check_continues_eagerly_with_the_same_result() {
    let failures = [
        (Variant::FailsToCompile, "a fused kernel failed to compile: injected"),
        (Variant::FailsToCapture, "a graph could not be captured: injected"),
        (Variant::FailsToReplay, "a captured graph failed its check: injected"),
        (
            Variant::ReplaysIncorrectly,
            "a captured graph failed its check: its result differs from the eager one",
        ),
    ];
    for mode in MODES {
        let settings = format!("env.id=CartPole-v1 {mode}");
        let expected = train(Variant::Unchanged, &settings);
        assert!(expected.queue_statistics().replay_count > 0);
        for (variant, reason) in failures {
            let actual = train(variant, &settings);
            let statistics = actual.queue_statistics();
            assert_eq!(
                (statistics.fallback_reason.as_deref(), statistics.replay_count),
                (Some(reason), 0)
            );
            assert!(read_weights(&actual) == read_weights(&expected), "{mode} {variant:?}");
        }
    }
}

#[test]
fn running_out_of_gpu_memory_names_the_cause_and_the_settings_to_lower() {
    let exception = "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 7.79 GiB of which 1.10 GiB is free. Of the allocated memory\nException raised from malloc";
    let message = Error::from(tch::TchError::Torch(exception.into())).to_string();
    assert!(message.starts_with("the GPU is out of memory: Tried to allocate 2.00 GiB. GPU 0 has"));
    assert!(message.contains("1.10 GiB is free\n") && message.contains("`env.n_envs`"));
}
