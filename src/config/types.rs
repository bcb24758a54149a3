//! The enum types of settings.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

/// The credit assignment rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Update {
    /// The policy is one module, trained by backpropagation.
    Backprop,
    /// Each layer is a stochastic module that learns from the advantage alone.
    Coagent,
}

/// The algorithm that converts a gradient to a weight update.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Optimizer {
    /// Natural gradient within a KL budget.
    Kfac,
    /// RMSProp, as in PyTorch.
    Rmsprop,
    /// Adam, as in PyTorch.
    Adam,
    /// Gradient descent with momentum.
    Sgd,
}

/// The arithmetic of the networks' matrix products on a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    /// The fastest that is shown to learn equally well.
    Auto,
    /// IEEE single precision.
    F32,
    /// TensorFloat-32.
    Tf32,
    /// bfloat16.
    Bf16,
}

/// The distribution of a coagent's hidden units.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum HiddenUnits {
    /// The activation of z plus normal noise.
    Gaussian,
    /// ±1 with mean tanh z.
    Bernoulli,
    /// Groups of units, each of which outputs a one-hot categorical sample.
    Softmax,
}

/// The policy's objective and its estimator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Returns {
    /// Discounted return, with a critic.
    Discounted,
    /// Reward per step, with a critic of differential values.
    Average,
    /// Discounted return to the episode's end, with no critic: REINFORCE.
    Episodic,
}

/// The decay schedule of a hyperparameter over a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Schedule {
    /// No decay.
    Constant,
    /// Linear decay to zero.
    Linear,
    /// Decay to zero along half a cosine period.
    Cosine,
}

impl Schedule {
    /// The multiplier of the initial value at `progress`, from 0 to 1.
    pub fn factor(self, progress: f64) -> f64 {
        match self {
            Self::Constant => 1.0,
            Self::Linear => 1.0 - progress,
            Self::Cosine => 0.5 + 0.5 * (std::f64::consts::PI * progress).cos(),
        }
    }
}

/// Implements `Display` with the serialized name of each variant.
macro_rules! impl_display_via_serde {
    ($($enum_type:ty),+) => {$(
        impl fmt::Display for $enum_type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.serialize(f)
            }
        }
    )+};
}
impl_display_via_serde!(Update, Optimizer, Precision);

/// An explicit value, or "auto" for one that is derived at run time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", expecting = "expected \"auto\" or a value of the right type")]
pub enum Auto<T> {
    /// Derived at run time.
    Auto,
    /// An explicit value.
    #[serde(untagged)]
    Given(T),
}

impl<T: Clone> Auto<T> {
    /// The value, unless it is "auto".
    pub fn explicit_value(&self) -> Option<T> {
        match self {
            Self::Auto => None,
            Self::Given(value) => Some(value.clone()),
        }
    }
}

/// The convolutional layers for an image.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(
    rename_all = "lowercase",
    expecting = "expected \"auto\", \"nature\" or a list of [channels, kernel, stride]"
)]
pub enum Conv {
    /// Selected by the image's size.
    Auto,
    /// The architecture of Mnih et al. (2015).
    Nature,
    /// Channels, kernel size and stride of each layer.
    #[serde(untagged)]
    Layers(Vec<[usize; 3]>),
}

impl Conv {
    /// Channels, kernel size and stride of each layer, given the image's `shorter_side` in pixels.
    pub fn layers(&self, shorter_side: usize) -> &[[usize; 3]] {
        match (self, shorter_side) {
            (Self::Layers(layers), _) => layers,
            (Self::Nature, _) | (Self::Auto, 64..) => &[[32, 8, 4], [64, 4, 2], [64, 3, 1]],
            (Self::Auto, 16..) => &[[16, 4, 2], [32, 4, 2]],
            (Self::Auto, 3..) => &[[16, 3, 1]],
            (Self::Auto, _) => &[],
        }
    }
}

/// A Gymnasium wrapper.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(
    untagged,
    deny_unknown_fields,
    expecting = "expected a name, or { name = ..., kwargs = { ... } }"
)]
pub enum Wrapper {
    /// A wrapper whose only argument is the environment.
    Named(String),
    /// A wrapper with keyword arguments.
    WithArguments {
        /// The wrapper's name.
        name: String,
        /// The keyword arguments.
        #[serde(default)]
        kwargs: toml::Table,
    },
}

/// The compute device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Device {
    /// The CPU or a GPU, whichever is estimated to be faster.
    Auto,
    /// The CPU.
    Cpu,
    /// The CPU, through the same LibTorch calls as CUDA.
    CpuLibTorch,
    /// A GPU, by index.
    Cuda(usize),
}

impl FromStr for Device {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cpu-libtorch" => Ok(Self::CpuLibTorch),
            "cuda" => Ok(Self::Cuda(0)),
            _ => (text.strip_prefix("cuda:").and_then(|index| index.parse().ok()).map(Self::Cuda))
                .ok_or_else(|| format!("unknown device `{text}`, expected `auto`, `cpu`, `cuda`, `cuda:N` or `cpu-libtorch`")),
        }
    }
}

impl TryFrom<String> for Device {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Device> for String {
    fn from(device: Device) -> Self {
        match device {
            Device::Auto => "auto".into(),
            Device::Cpu => "cpu".into(),
            Device::CpuLibTorch => "cpu-libtorch".into(),
            Device::Cuda(index) => format!("cuda:{index}"),
        }
    }
}
