//! Decides a run's device, precision, shards and threads, and creates its environments.

use std::sync::Arc;

use crate::{
    Error, Result,
    config::{self, Auto, Config, Device, Optimizer},
    distributed::ProcessGroup,
    env::{self, Copies, EnvFactory, HostEnv, Spaces, TensorEnv, builtin},
    error::require,
    nn::{Graph, Tape},
    ops::{Backend, Precision},
    optim::kfac::{Block, Curvature},
    parallel,
    policy::PolicySpec,
    rollout::RolloutBuffer,
};

/// Minimum multiply-adds per rollout for a shard beyond the second to amortize its two barriers, even
/// on a machine with too few cores.
const MIN_SHARD_WORK: f64 = 6e6;
const MAX_AUTO_SHARDS: usize = 8;
const ASYNCHRONOUS_WORKER_COUNT: usize = 4;
/// More threads than this contend for the driver.
const MAX_GPU_SHARDS: usize = 4;
/// Below this many weights, one shard's products are too small to divide between threads.
const MIN_THREADED_WEIGHTS: f64 = 1e5;

pub(super) struct ResourcePlan {
    pub backend: Backend,
    pub precision: Precision,
    /// This rank's shards.
    pub envs: Vec<(Copies, Box<dyn TensorEnv>)>,
    pub make_env: Arc<EnvFactory>,
    pub pool: Option<Arc<rayon::ThreadPool>>,
}

impl ResourcePlan {
    /// Records the number of shards in `config`, since results depend on it. Without `make_env`, the
    /// environment is the one that `config` names. `seed` is the environments' seed.
    pub fn new(
        config: &mut Config,
        make_env: Option<Arc<EnvFactory>>,
        seed: u64,
        ranks: &ProcessGroup,
    ) -> Result<Self> {
        config.validate()?;
        let resident_task = builtin::find_resident(&config.env).filter(|_| make_env.is_none());
        let make_env = make_env
            .unwrap_or_else(|| Arc::new(env::create_env_factory(&config.env, env::EnvMode::Step)));
        let thread_count =
            config.threads.explicit_value().unwrap_or_else(parallel::available_threads);
        let all = Copies { seed, first: 0, count: config.env.n_envs };
        let pool = (thread_count > 1).then(|| parallel::create_pool(thread_count)).transpose()?;

        let create_envs = |shard_count: usize, backend: Backend| -> Result<Vec<_>> {
            let shards = all.split(shard_count);
            require!(
                shards.len() >= ranks.world_size(),
                "{} ranks need at least as many `shards` and `env.n_envs`",
                ranks.world_size()
            );
            let mut envs: Vec<_> = ranks
                .select_local_shards(shards)
                .into_iter()
                .map(|copies| (copies, None))
                .collect();
            let mut start = || {
                parallel::try_for_each(&mut envs, |(copies, env)| {
                    *env = Some(match resident_task {
                        Some(task) => (task.create_resident)(
                            *copies,
                            config.env.max_episode_steps.explicit_value(),
                            backend,
                        )?,
                        None => Box::new(HostEnv::new(make_env(*copies)?, *copies)),
                    });
                    Ok(())
                })
            };
            match &pool {
                Some(pool) => pool.install(start)?,
                None => start()?,
            }
            Ok(envs.into_iter().filter_map(|(copies, env)| Some((copies, env?))).collect())
        };
        require!(
            ranks.world_size() == 1 || !config.a2c.asynchronous,
            "`a2c.asynchronous` cannot span ranks"
        );
        let count_shards = |backend| {
            let automatic =
                || count_auto_shards(config, backend, resident_task.is_some(), ranks.world_size());
            config.shards.explicit_value().unwrap_or_else(automatic).min(all.count)
        };
        // "auto" needs the spaces. An environment object may exist only once and at its full size, so
        // the CPU's shards are created first, and kept if a GPU can use them too.
        let mut backend = select_explicit_backend(config.device, ranks)?;
        let mut envs = create_envs(count_shards(backend), backend)?;
        let (_, graph) = PolicySpec::new(config, envs[0].1.spaces())?;
        let work = graph.multiply_add_count() * (all.count / ranks.world_size()) as f64;
        let prefers_gpu = config.device == Device::Auto
            && Backend::is_gpu_faster(work, thread_count)
            && Backend::has_gpu_driver();
        if let Some(gpu) =
            prefers_gpu.then(|| select_explicit_backend(Device::Cuda(0), ranks).ok()).flatten()
        {
            if resident_task.is_some() || count_shards(gpu) != count_shards(backend) {
                drop(envs);
                envs = create_envs(count_shards(gpu), gpu)?;
            }
            backend = gpu;
        }
        config.shards = Auto::Given(count_shards(backend));

        let first = &envs[0].1;
        if envs.iter().any(|(_, env)| env.spaces() != first.spaces()) {
            return Err(Error::env(first.name(), "has instances whose spaces differ"));
        }
        if config.env.id.is_empty() {
            config.env.id = first.name().into();
        }
        let precision = select_precision(config.precision, backend, &graph)?;
        let bytes = 4.0
            * estimate_float_count(config, first.spaces(), &graph, backend, precision, envs.len());
        backend.check_memory(
            bytes,
            "use a smaller `policy.net_arch`, `env.n_envs` or `a2c.n_steps`",
        )?;

        let needs_threads = envs.len() > 1
            || backend == Backend::Cpu && graph.weight_count() > MIN_THREADED_WEIGHTS;
        Ok(Self {
            backend,
            precision,
            envs,
            make_env,
            pool: pool.filter(|_| needs_threads).map(Arc::new),
        })
    }
}

/// The CPU for "auto". Ranks on one machine take a GPU each.
fn select_explicit_backend(device: Device, ranks: &ProcessGroup) -> Result<Backend> {
    match device {
        Device::Auto | Device::Cpu => Ok(Backend::Cpu),
        Device::CpuLibTorch => Ok(Backend::CpuLibTorch),
        Device::Cuda(index) => Backend::cuda(
            ranks.local_rank().map_or(index, |rank| (index + rank) % Backend::gpu_count().max(1)),
        ),
    }
}

/// `docs/results.md` compares bfloat16 with `f32` for dense networks. Convolutions take TF32, which is
/// PyTorch's default for them.
fn select_precision(
    precision: config::Precision,
    backend: Backend,
    graph: &Graph,
) -> Result<Precision> {
    let has_convolution = graph.layers.iter().any(|layer| layer.convolution.is_some());
    let precision = match precision {
        _ if backend == Backend::Cpu => Precision::F32,
        config::Precision::Auto if !backend.has_reduced_precision() => Precision::F32,
        config::Precision::Auto if has_convolution => Precision::Tf32,
        config::Precision::Auto | config::Precision::Bf16 => Precision::Bf16,
        config::Precision::Tf32 => Precision::Tf32,
        config::Precision::F32 => Precision::F32,
    };
    require!(
        precision == Precision::F32 || !backend.is_gpu() || backend.has_reduced_precision(),
        "{backend} has no TF32 or bfloat16 arithmetic, which needs compute capability 8.0\n  use `precision = \"f32\"`"
    );
    Ok(precision)
}

/// For environments in Rust, a power of two that is the same on every machine.
fn count_auto_shards(
    config: &Config,
    backend: Backend,
    is_resident: bool,
    world_size: usize,
) -> usize {
    if world_size > 1 {
        // Ranks must agree, so nothing about this machine may enter.
        return world_size * config.threads.explicit_value().unwrap_or(1);
    }
    if config.a2c.asynchronous {
        return ASYNCHRONOUS_WORKER_COUNT;
    }
    if backend != Backend::Cpu && is_resident {
        return 1;
    }
    if backend.is_gpu() {
        // One shard simulates while another infers, if each has enough work on the host.
        let min_env_count = if config.env.is_python() { 8 } else { 512 };
        return 1 << (config.env.n_envs / min_env_count).clamp(1, MAX_GPU_SHARDS).ilog2();
    }
    if config.env.is_python() {
        // A shard's thread and its worker alternate, so the pair keeps one core busy.
        return parallel::available_threads().min(config.env.n_envs / 4).clamp(1, MAX_AUTO_SHARDS);
    }
    let widths = &config.policy.net_arch;
    let work_per_sample =
        1e3 + 2.0 * widths.windows(2).map(|pair| pair[0] as f64 * pair[1] as f64).sum::<f64>();
    let count_by_work = (work_per_sample * config.batch_size() as f64 / MIN_SHARD_WORK) as usize;
    let preferred_count = count_by_work.min(config.batch_size() / 128).max(2);
    // Each shard sums a whole gradient and steps its environments together, so it needs several.
    let max_count = (config.env.n_envs / 8).min(config.batch_size() / 32);
    1 << preferred_count.min(max_count).clamp(1, MAX_AUTO_SHARDS).ilog2()
}

/// About how many floats training takes.
fn estimate_float_count(
    config: &Config,
    spaces: &Spaces,
    graph: &Graph,
    backend: Backend,
    precision: Precision,
    local_shard_count: usize,
) -> f64 {
    let slot_count =
        config.env.n_envs.div_ceil(config.shards.explicit_value().unwrap_or(local_shard_count));
    let rows = slot_count * (config.a2c.n_steps + 1);
    let rollout = rows as f64 * RolloutBuffer::estimate_floats_per_row(spaces);
    let factors = match config.optimizer {
        Optimizer::Kfac => Curvature::estimate_float_count(graph, config.kfac.max_block),
        _ => 0.0,
    };
    let tape = Tape::estimate_float_count(graph, backend, rows)
        * if precision == Precision::Bf16 { 0.5 } else { 1.0 };
    let buffers = tape + rollout + graph.weight_count();
    // Replays have buffers of their own, and the ring is copied on its way to a file.
    let replay = if config.replay_count() > 0 {
        buffers + 2.0 * rollout * config.replay_capacity_batches() as f64
    } else {
        0.0
    };
    // The weights, the optimizer's state, and a copy of both on its way to a file.
    local_shard_count as f64 * (buffers + factors + replay)
        + 8.0 * graph.weight_count()
        + (Block::FACTOR_COPY_COUNT + 2.0) * factors
}
