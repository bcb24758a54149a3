//! Queries on the keys of settings: their classes, short names and near matches.

use toml::Value;

use super::{
    Config, Device, KeyClass, Optimizer, Precision,
    schema::{list_leaf_fields, resolve_field_path},
};
use crate::{Result, error::suggest_name};

/// The dotted key of every setting.
pub(super) fn list_keys() -> impl Iterator<Item = String> {
    list_leaf_fields(Config::FIELDS).into_iter().map(|(key, _)| key)
}

impl KeyClass {
    /// Whether the setting with this dotted key is in the class.
    pub fn contains(self, key: &str) -> bool {
        resolve_field_path(Config::FIELDS, key).iter().any(|field| field.classes.contains(&self))
    }
}

impl Config {
    /// These settings, with every [`KeyClass::RunOption`] at its default.
    pub fn without_run_options(&self) -> Self {
        let mut config = self.clone();
        config.reset_class(KeyClass::RunOption);
        config
    }

    /// The keys and values that identify the experiment that this run is a repetition of.
    pub fn grouping_entries(&self) -> Result<Vec<(String, Value)>> {
        // `device` is ignored, so it must not separate runs by making `precision` inactive.
        let precision = if self.device == Device::Cpu { Precision::Auto } else { self.precision };
        let config = Self { device: Device::Auto, precision, ..self.clone() };
        let active_keys = config.active_keys(None);
        let mut entries = config.entries()?;
        entries.retain(|(key, _)| {
            active_keys.contains(key) && !KeyClass::IgnoredForGrouping.contains(key)
        });
        Ok(entries)
    }

    /// The dotted key for a short name such as `gamma`, or `name` if it is unknown or ambiguous.
    ///
    /// `net_arch` and `activation` are the policy's, as in Stable-Baselines3.
    pub fn resolve_short_name(&self, name: &str) -> String {
        let has_name = |key: &String| key.split_once('.').is_some_and(|(_, leaf)| leaf == name);
        let mut active_matches = self.active_keys(None).into_iter().filter(has_name);
        let first_match = active_matches.next().or_else(|| list_keys().find(has_name));
        let is_unambiguous = ["net_arch", "activation"].contains(&name)
            || (active_matches.next().is_none() && name != "every");
        first_match.filter(|_| is_unambiguous).unwrap_or_else(|| name.into())
    }

    /// The second line of the error for an unknown `key`, or an empty string.
    pub(super) fn suggest_key(&self, key: &str) -> String {
        let name = key.rsplit('.').next().unwrap_or_default();
        if self.optimizer == Optimizer::Kfac && ["learning_rate", "max_grad_norm"].contains(&name) {
            return "\n  K-FAC derives its step size from a KL budget: use `kfac.kl`".into();
        }
        let suggestion = suggest_name(key, self.active_keys(None));
        if suggestion.is_empty() { suggest_name(key, list_keys()) } else { suggestion }
    }
}
