//! Every setting, with its help, general default, constraint, classes and requirements.

use super::{
    Auto, Conv, Device, HiddenUnits,
    KeyClass::{IgnoredForGrouping, Resumable, RunOption, Selector},
    ModuleSpec, Optimizer, Precision, Returns, Schedule, Update, Wrapper,
    applicability::Requirement::*,
    schema::{
        Constraint::{AnyTable, Float, Integer},
        DECAY, FRACTION, LOG_STD, NOISE_SCALE, NON_NEGATIVE, OPERATIONAL, POSITIVE,
        POSITIVE_FRACTION, SIZE, STEP_COUNT, settings,
    },
};
use crate::kernels::Activation;

settings! {
    /// All the settings of a run.
    Config {
        /// Environment steps to train for, rounded up to a multiple of the batch size.
        total_timesteps: u64 = 1_000_000, constraint: STEP_COUNT, classes: &[Resumable];
        /// The seed of every random stream.
        seed: u64 = 0, constraint: Integer(0, i64::MAX), classes: &[IgnoredForGrouping];
        /// The credit assignment rule: "backprop" or "coagent".
        update: Update = Update::Backprop, classes: &[Selector];
        /// The optimizer: "kfac", "rmsprop", "adam" or "sgd".
        optimizer: Optimizer = Optimizer::Kfac, classes: &[Selector];
        /// "auto", "cpu", "cuda", "cuda:N", or "cpu-libtorch" to run the CUDA code path on the CPU.
        device: Device = Device::Auto, classes: OPERATIONAL;
        /// The arithmetic of the networks' matrix products on a GPU: "auto", "f32", "tf32" or
        /// "bf16". "auto" is "bf16", or "tf32" with convolutions.
        precision: Precision = Precision::Auto,
            classes: &[Resumable, RunOption], requires: &[NonCpuDevice];
        /// The maximum number of threads. Results do not depend on it.
        threads: Auto<usize> = Auto::Auto, constraint: Integer(1, 1024), classes: OPERATIONAL;
        /// The number of groups of environments that run in parallel. Results depend on it.
        shards: Auto<usize> = Auto::Auto,
            constraint: Integer(1, 1024), classes: &[RunOption, IgnoredForGrouping];
        /// A policy file or run directory with the initial weights. Empty means random weights.
        init: String = String::new(), classes: &[RunOption];

        tables {
            /// The environment.
            env: Env;
            /// Rollouts, returns and losses.
            a2c: A2c;
            /// The policy's layers.
            policy: Policy;
            /// The critic, which is trained by backprop under both update rules.
            critic: Critic, requires: &[HasCritic];
            /// Used when update = "backprop".
            backprop: Backprop, requires: &[UpdateIs(Update::Backprop)];
            /// Used when update = "coagent".
            coagent: Coagent, requires: &[UpdateIs(Update::Coagent)];
            /// Used when optimizer = "kfac".
            kfac: Kfac, requires: &[OptimizerIs(Optimizer::Kfac)];
            /// Used when optimizer = "rmsprop".
            rmsprop: RmsProp, requires: &[OptimizerIs(Optimizer::Rmsprop)];
            /// Used when optimizer = "adam".
            adam: Adam, requires: &[OptimizerIs(Optimizer::Adam)];
            /// Used when optimizer = "sgd".
            sgd: Sgd, requires: &[OptimizerIs(Optimizer::Sgd)];
            /// TensorBoard logging.
            log: Log;
            /// Evaluation during training, on separate environments.
            eval: Eval;
            /// Checkpoints. The final state is always saved.
            checkpoint: Checkpoint;
        }
    }

    /// The environment.
    Env {
        /// The environment's id. `kronrl envs` lists the available ids.
        id: String = String::new();
        /// The number of parallel environments.
        n_envs: usize = 16, constraint: SIZE;
        /// Truncate episodes after this many steps. "auto" keeps the environment's time limit.
        max_episode_steps: Auto<u64> = Auto::Auto, constraint: STEP_COUNT;
        /// Normalize each continuous observation value to zero mean and unit variance, and subtract
        /// a per-pixel offset, measured on the first batch, from each image.
        norm_obs: bool = true, requires: &[NormalizableObservation];
        /// Clip normalized observations to this many standard deviations.
        clip_obs: f64 = 10.0, constraint: POSITIVE, requires: &[ObservationNormalization];
        /// Divide rewards by the root mean square of the discounted return. Logs show raw rewards.
        norm_reward: bool = true;
        /// Train on the sign of each reward. Logs show raw rewards.
        clip_reward: bool = false;
        /// The number of consecutive observations in the policy's input.
        frame_stack: usize = 1, constraint: Integer(1, 1024);
        /// Keyword arguments for a Python environment.
        kwargs: toml::Table = toml::Table::new(), constraint: AnyTable;
        /// Gymnasium wrappers, innermost first: "Name", "module.Name", "file.py:Name", or
        /// { name = "Name", kwargs = { ... } }.
        wrappers: Vec<Wrapper> = Vec::new();
        /// The number of Python processes that run the environments. "auto" is one for each core.
        workers: Auto<usize> = Auto::Auto,
            constraint: Integer(1, 1024), classes: OPERATIONAL, requires: &[ExternalEnv];
        /// The timeout in seconds for a Python worker to start or to step.
        timeout: f64 = 60.0,
            constraint: Float(|x| (0.001..=1e9).contains(&x), "from 0.001 to 1e9"),
            classes: OPERATIONAL, requires: &[ExternalEnv];
        /// Numeric keys to log from the `info` of each episode's last step, besides `is_success`.
        info_keys: Vec<String> = Vec::new(),
            classes: &[IgnoredForGrouping], requires: &[ExternalEnv];
    }

    /// Rollouts, returns and losses.
    A2c {
        /// Steps of each environment between updates.
        n_steps: usize = 16, constraint: SIZE;
        /// "discounted", "average" (reward per step, for continuing tasks), or "episodic"
        /// (REINFORCE: no critic, and each batch's last episodes run to completion).
        returns: Returns = Returns::Discounted;
        /// With "average" returns, the step size of the average-reward estimate for each batch.
        average_rate: f64 = 0.1, constraint: POSITIVE_FRACTION, requires: &[AverageReturns];
        /// A3C: each shard updates the shared weights without synchronizing with the others.
        /// Such a run is not reproducible.
        asynchronous: bool = false;
        /// The discount factor.
        gamma: f64 = 0.99, constraint: FRACTION, requires: &[Discounting];
        /// 0 gives the one-step TD error as the advantage, and 1 the n-step return.
        gae_lambda: f64 = 0.9, constraint: FRACTION, requires: &[HasCritic];
        /// Normalize each batch's advantages to zero mean and unit variance.
        normalize_advantage: bool = true;
        /// The decay of the running estimate of spikes in advantage variance. Batches with a much
        /// lower variance get a smaller policy step. With 0, every batch gets a full step. "auto"
        /// is 0.99, or 0 with critic replays.
        advantage_decay: Auto<f64> = Auto::Auto,
            constraint: DECAY, requires: &[AdvantageNormalization];
        /// The coefficient of the entropy bonus, which applies to action modules only.
        ent_coef: f64 = 0.0, constraint: NON_NEGATIVE;
        /// The schedule of ent_coef: "constant", "linear" or "cosine".
        ent_schedule: Schedule = Schedule::Constant, requires: &[EntropyBonus];
        /// The final multiplier of the standard deviation of continuous actions. Most of the
        /// annealing occurs in the last third of the run.
        final_noise: f64 = 1.0, constraint: POSITIVE_FRACTION, requires: &[ContinuousActions];
        /// The coefficient of the critic's mean squared error.
        vf_coef: f64 = 0.5, constraint: POSITIVE, requires: &[HasCritic];
    }

    /// The policy's layers.
    Policy {
        /// The width of each hidden layer.
        net_arch: Vec<usize> = vec![64, 64], constraint: SIZE, requires: &[PolicyWidthsUsed];
        /// "tanh" or "relu".
        activation: Activation = Activation::Tanh;
        /// The convolutions for images: "auto", "nature" or [[channels, kernel, stride], ...].
        conv: Conv = Conv::Auto, constraint: Integer(1, 4096), requires: &[Images];
    }

    /// The critic.
    Critic {
        /// The width of each hidden layer. "auto" uses policy.net_arch.
        net_arch: Auto<Vec<usize>> = Auto::Auto,
            constraint: SIZE, requires: &[SeparateTrunks { alternative: "policy.net_arch" }];
        /// "tanh" or "relu". "auto" uses policy.activation.
        activation: Auto<Activation> = Auto::Auto,
            requires: &[SeparateTrunks { alternative: "policy.activation" }];
        /// Additional critic steps after each update, each on a batch from the replay buffer.
        replays: usize = 0, constraint: Integer(0, 1024);
        /// The replay buffer's capacity in environment steps, rounded up to a multiple of the
        /// batch size.
        memory: usize = 16_384, constraint: Integer(1, 1 << 26), requires: &[CriticReplays];
    }

    /// Settings of the backprop update.
    Backprop {
        /// The initial log standard deviation of continuous actions, with bounds scaled to ±1.
        log_std_init: f64 = -0.5, constraint: LOG_STD, requires: &[ContinuousActions];
        /// The critic reads the policy's last hidden layer, and the two are optimized jointly.
        shared_trunk: bool = false, requires: &[HasCritic];
    }

    /// Settings of the coagent update.
    Coagent {
        /// The initial log standard deviation of continuous actions, with bounds scaled to ±1.
        log_std_init: f64 = -1.0, constraint: LOG_STD, requires: &[ContinuousActions];
        /// The policy's hidden widths under this rule. "auto" uses policy.net_arch, and an
        /// override of policy.net_arch resets this to "auto".
        net_arch: Auto<Vec<usize>> = Auto::Auto, constraint: SIZE, requires: &[NoModuleGraph];
        /// The policy's activation under this rule. "auto" uses policy.activation, and an
        /// override of policy.activation resets this to "auto".
        activation: Auto<Activation> = Auto::Auto, requires: &[HiddenLayers];
        /// The distribution of hidden units: "gaussian" or "bernoulli".
        units: HiddenUnits = HiddenUnits::Gaussian, requires: &[HiddenLayers, DefaultUnitsUsed];
        /// The standard deviation of the noise in a Gaussian unit.
        sigma: f64 = 0.2, constraint: NOISE_SCALE, requires: &[HiddenLayers, DefaultSigmaUsed];
        /// The final multiplier of sigma, on the schedule of a2c.final_noise.
        hidden_final_noise: f64 = 1.0,
            constraint: POSITIVE_FRACTION, requires: &[HiddenLayers, GaussianUnits];
        /// The probability that a module explores and learns at a step. Otherwise it acts greedily.
        epsilon: f64 = 1.0, constraint: POSITIVE_FRACTION;
        /// A graph of modules, instead of one module for each layer of policy.net_arch.
        modules: Vec<ModuleSpec> = Vec::new();
        /// Keep hidden layers at their initial weights, as a control experiment.
        freeze_hidden: bool = false, requires: &[HiddenLayers];
        /// Under K-FAC, a hidden module's KL budget for each of its units.
        hidden_kl: f64 = 0.005,
            constraint: POSITIVE, requires: &[HiddenLayers, HiddenUnfrozen, HiddenKfacStep];
        /// Under K-FAC, the momentum of hidden modules.
        hidden_momentum: f64 = 0.0,
            constraint: DECAY, requires: &[HiddenLayers, HiddenUnfrozen, HiddenKfacStep];
        /// Under other optimizers, the multiplier of the learning rate for hidden modules.
        hidden_rate_scale: f64 = 1.0,
            constraint: POSITIVE, requires: &[HiddenLayers, HiddenUnfrozen, HiddenFirstOrderStep];
    }

    /// Settings of K-FAC.
    Kfac {
        /// The policy's KL budget for one update. It replaces the learning rate.
        kl: f64 = 0.005, constraint: POSITIVE;
        /// The schedule of the policy's KL budgets: "constant", "linear" or "cosine".
        schedule: Schedule = Schedule::Linear;
        /// The policy's maximum step size, as a multiple of the natural gradient.
        max_step: f64 = 1.0, constraint: POSITIVE;
        /// The policy's momentum.
        momentum: f64 = 0.5, constraint: DECAY;
        /// The critic's budget: half the mean squared change in its values.
        critic_kl: f64 = 0.02, constraint: POSITIVE,
            requires: &[HasCritic, SeparateTrunks { alternative: "a2c.vf_coef" }];
        /// The critic's maximum step size, as a multiple of the natural gradient.
        critic_max_step: f64 = 0.3, constraint: POSITIVE,
            requires: &[HasCritic, SeparateTrunks { alternative: "a2c.vf_coef" }];
        /// Added to the curvature's diagonal. Larger values move the step toward the gradient.
        damping: f64 = 0.03, constraint: POSITIVE;
        /// The decay of the factors' moving average, for each curvature estimate.
        decay: f64 = 0.9, constraint: DECAY;
        /// The maximum number of a batch's samples in a curvature estimate.
        samples: usize = 512, constraint: SIZE;
        /// Updates between curvature estimates.
        measure_every: u64 = 1, constraint: SIZE;
        /// Curvature estimates between inversions of the factors.
        refresh_every: u64 = 4, constraint: SIZE;
        /// Updates between the start of a factor inversion and its first use, during which it runs
        /// in the background. "auto" is 0 on "cpu". On a GPU it is 1, or 4 for a built-in task.
        inversion_delay: Auto<u64> = Auto::Auto,
            constraint: Integer(0, 1024), classes: &[Resumable];
        /// The input factor of a layer with more inputs than this is split into diagonal blocks.
        max_block: usize = 4096, constraint: SIZE;
    }

    /// Settings of RMSProp.
    RmsProp {
        /// The step size.
        learning_rate: f64 = 2e-3, constraint: POSITIVE;
        /// The schedule of learning_rate: "constant", "linear" or "cosine".
        schedule: Schedule = Schedule::Linear;
        /// The gradient of each module, and of the critic, is clipped to this norm.
        max_grad_norm: f64 = 0.5, constraint: POSITIVE;
        /// The decay of the mean squared gradient.
        alpha: f64 = 0.99, constraint: DECAY;
        /// Added to the root mean squared gradient.
        eps: f64 = 1e-5, constraint: POSITIVE;
    }

    /// Settings of Adam.
    Adam {
        /// The step size.
        learning_rate: f64 = 3e-3, constraint: POSITIVE;
        /// The schedule of learning_rate: "constant", "linear" or "cosine".
        schedule: Schedule = Schedule::Linear;
        /// The gradient of each module, and of the critic, is clipped to this norm.
        max_grad_norm: f64 = 0.5, constraint: POSITIVE;
        /// The decay of the mean gradient.
        beta1: f64 = 0.9, constraint: DECAY;
        /// The decay of the mean squared gradient.
        beta2: f64 = 0.999, constraint: DECAY;
        /// Added to the root mean squared gradient.
        eps: f64 = 1e-5, constraint: POSITIVE;
    }

    /// Settings of SGD.
    Sgd {
        /// The step size.
        learning_rate: f64 = 0.02, constraint: POSITIVE;
        /// The schedule of learning_rate: "constant", "linear" or "cosine".
        schedule: Schedule = Schedule::Linear;
        /// The gradient of each module, and of the critic, is clipped to this norm.
        max_grad_norm: f64 = 0.5, constraint: POSITIVE;
        /// The fraction of the previous step that is added to the next.
        momentum: f64 = 0.9, constraint: DECAY;
    }

    /// Settings of TensorBoard logging.
    Log {
        /// Environment steps between logged points. "auto" gives at most 1,000 points, at least
        /// 4,096 steps and 8 updates apart.
        every: Auto<u64> = Auto::Auto, constraint: STEP_COUNT, classes: OPERATIONAL;
    }

    /// Settings of evaluation during training.
    Eval {
        /// Episodes in each evaluation. 0 disables evaluation.
        episodes: usize = 5, constraint: Integer(0, 1 << 20), classes: OPERATIONAL;
        /// Environment steps between evaluations. "auto" limits evaluation to about 2% of all
        /// steps, or 20% if target_return is set.
        every: Auto<u64> = Auto::Auto,
            constraint: STEP_COUNT, classes: OPERATIONAL, requires: &[Evaluation];
        /// Select the most probable action, with no noise in hidden layers.
        deterministic: bool = false, classes: &[Resumable, RunOption], requires: &[Evaluation];
        /// Stop once an evaluation's mean return reaches this.
        target_return: f64 = f64::INFINITY, constraint: Float(|x| !x.is_nan(), "or inf"),
            classes: &[Resumable, RunOption], requires: &[Evaluation];
    }

    /// Settings of checkpoints.
    Checkpoint {
        /// Environment steps between checkpoints. "auto" saves every 5 seconds, or less often if
        /// saving would take over 1% of the time.
        every: Auto<u64> = Auto::Auto, constraint: STEP_COUNT, classes: OPERATIONAL;
    }
}
