//! One entry of `coagent.modules`.

use serde::{Deserialize, Serialize};

use super::{
    Coagent, HiddenUnits,
    schema::{NOISE_SCALE, POSITIVE_FRACTION, SIZE},
};
use crate::{Error, Result, error::require};

const MAX_LAYER_COUNT: usize = 1024;

/// A module of a coagent graph: deterministic layers, trained by backprop, then a distribution.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ModuleSpec {
    /// The name that other modules' `inputs` refer to.
    pub name: String,
    /// Other modules' names, or `observation` or `observation.KEY` with an optional slice `[i:j]`.
    pub inputs: Vec<String>,
    /// The widths of the deterministic layers before the distribution.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub layers: Vec<usize>,
    /// `action` or `action.KEY`, with an optional slice `[i:j]`. The action space then determines
    /// the distribution.
    pub output: Option<String>,
    /// A hidden module's distribution. The default is `coagent.units`.
    pub distribution: Option<HiddenUnits>,
    /// A hidden module's number of units or softmax groups. The default is 1.
    pub size: Option<usize>,
    /// The number of categories in each softmax group. The default is 2.
    pub options: Option<usize>,
    /// The softmax temperature. The default is 1.
    pub temperature: Option<f64>,
    /// The standard deviation of a Gaussian unit's noise. The default is `coagent.sigma`.
    pub sigma: Option<f64>,
    /// The probability of exploring and learning at a step. The default is `coagent.epsilon`.
    pub epsilon: Option<f64>,
}

impl Coagent {
    /// Rejects a module attribute that is out of range or has no effect.
    pub(super) fn validate(&self) -> Result<()> {
        require!(
            self.units != HiddenUnits::Softmax || !self.modules.is_empty(),
            "softmax units need `coagent.modules`, to define their groups"
        );
        require!(
            self.modules.iter().map(|spec| 1 + spec.layers.len()).sum::<usize>() <= MAX_LAYER_COUNT,
            "`coagent.modules` may have at most {MAX_LAYER_COUNT} layers"
        );
        for spec in &self.modules {
            let hidden_units =
                spec.output.is_none().then(|| spec.distribution.unwrap_or(self.units));
            let to_integer = |count: usize| toml::Value::Integer(count as i64);
            let attributes = [
                (
                    "layers",
                    Some(spec.layers.iter().copied().map(to_integer).collect::<Vec<_>>().into()),
                    SIZE,
                    true,
                ),
                (
                    "distribution",
                    spec.distribution.map(|_| to_integer(1)),
                    SIZE,
                    hidden_units.is_some(),
                ),
                ("size", spec.size.map(to_integer), SIZE, hidden_units.is_some()),
                (
                    "options",
                    spec.options.map(to_integer),
                    SIZE,
                    hidden_units == Some(HiddenUnits::Softmax),
                ),
                (
                    "temperature",
                    spec.temperature.map(Into::into),
                    NOISE_SCALE,
                    hidden_units.is_none_or(|hidden_units| hidden_units == HiddenUnits::Softmax),
                ),
                (
                    "sigma",
                    spec.sigma.map(Into::into),
                    NOISE_SCALE,
                    hidden_units == Some(HiddenUnits::Gaussian),
                ),
                ("epsilon", spec.epsilon.map(Into::into), POSITIVE_FRACTION, true),
            ];
            for (key, value, constraint, applies) in attributes {
                let Some(value) = value else { continue };
                require!(applies, "`{key}` has no effect in module `{}`", spec.name);
                constraint.coerce_value(value).map_err(|expected| {
                    Error::Config(format!("`{key}` of module `{}` must be {expected}", spec.name))
                })?;
            }
        }
        Ok(())
    }
}
