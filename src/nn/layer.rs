//! One layer: z = [x 1]·W, where x is a row of inputs or a patch of an image, then its units.

use serde::{Deserialize, Serialize};

use super::Source;
use crate::ops::{Activation, ConvGeometry};

/// The function from a layer's pre-activation z to its output h.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum UnitKind {
    /// h = f(z). Gradients are backpropagated through it.
    #[serde(rename = "plain")]
    Deterministic(Activation),
    /// h = f(z + σε) with ε standard normal. The score is ε/σ, or its mean where a ReLU is off.
    Gaussian {
        /// The activation f.
        activation: Activation,
        /// The standard deviation σ.
        sigma: f32,
    },
    /// h = ±1 with mean tanh z. The score is h − tanh z.
    Bernoulli,
    /// One-hot samples of softmax(z/T) in groups. The score is (h − softmax(z/T))/T.
    Softmax {
        /// The units in each group.
        #[serde(rename = "options")]
        category_count: usize,
        /// The temperature T.
        temperature: f32,
    },
    /// h = z. The caller reads it and supplies its gradient.
    Output,
}

impl UnitKind {
    /// The elementwise function of z that gives the mean or noiseless output, if there is one.
    pub fn activation(self) -> Option<Activation> {
        match self {
            Self::Deterministic(activation) | Self::Gaussian { activation, .. } => Some(activation),
            Self::Bernoulli => Some(Activation::Tanh),
            Self::Softmax { .. } | Self::Output => None,
        }
    }
}

/// A dense or convolutional layer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Layer {
    /// Its name in files, logs and errors.
    pub name: String,
    /// Its inputs, which are concatenated. With no inputs, z is the bias.
    pub inputs: Vec<Source>,
    /// If set, the layer is a convolution over its single input.
    #[serde(rename = "window")]
    pub convolution: Option<ConvGeometry>,
    /// The number of units, or of output channels for a convolution.
    pub width: usize,
    /// The type of its units.
    pub units: UnitKind,
    /// The scale of its initial orthogonal weights.
    #[serde(rename = "gain")]
    pub init_gain: f32,
    /// The probability that a stochastic layer explores in a sample. Otherwise it outputs its mode,
    /// and its score is zero (Thomas 2011, section 6).
    #[serde(rename = "epsilon")]
    pub exploration_probability: f32,
    /// Whether its weights are excluded from training.
    pub frozen: bool,
}

impl Layer {
    /// A trainable dense layer, with the default initialization gain for `units`.
    pub fn new(
        name: impl Into<String>,
        inputs: Vec<Source>,
        width: usize,
        units: UnitKind,
    ) -> Self {
        let gain = if units == UnitKind::Output { 1.0 } else { std::f32::consts::SQRT_2 };
        Self {
            name: name.into(),
            inputs,
            convolution: None,
            width,
            units,
            init_gain: gain,
            exploration_probability: 1.0,
            frozen: false,
        }
    }

    /// The length of x.
    pub fn fan_in(&self) -> usize {
        match self.convolution {
            Some(geometry) => geometry.patch_size(),
            None => self.inputs.iter().map(|source| source.columns.len()).sum(),
        }
    }

    /// The number of rows of x for each sample.
    pub fn positions(&self) -> usize {
        self.convolution.map_or(1, ConvGeometry::positions)
    }

    /// The number of output values for each sample.
    pub fn output_count(&self) -> usize {
        self.positions() * self.width
    }

    /// Whether gradients are backpropagated into this layer from the layers that read it.
    pub fn is_deterministic(&self) -> bool {
        matches!(self.units, UnitKind::Deterministic(_))
    }

    /// Whether it outputs a random sample.
    pub fn is_stochastic(&self) -> bool {
        !self.is_deterministic() && self.units != UnitKind::Output
    }

    /// c, if the layer's G at each position is taken to be c·I: the Fisher information of z + σε.
    pub fn score_variance(&self) -> Option<f32> {
        match self.units {
            UnitKind::Gaussian { sigma, .. } => Some(self.exploration_probability * sigma.powi(-2)),
            _ => None,
        }
    }

    /// The source that x is a view of, unless x must be gathered.
    pub(super) fn direct_source(&self) -> Option<&Source> {
        match (&self.inputs[..], self.convolution) {
            ([source], None) => Some(source),
            _ => None,
        }
    }
}
