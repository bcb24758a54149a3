//! Loads and validates settings from presets, files and overrides.

use std::{fs::File, io::Read, path::Path};

use toml::{Table, Value, de::DeTable};

use super::{
    Auto, Config, Env, KeyClass, presets,
    schema::{Constraint, list_leaf_fields},
};
use crate::{
    Error, Result,
    error::{require, suggest_name},
};

const MAX_FILE_BYTES: u64 = 1 << 20;
const MAX_BATCH_SIZE: usize = 1 << 26;
const MAX_LAYER_COUNT: usize = 256;

/// A single setting, as given by `--set key=value`.
#[derive(Clone, Debug, PartialEq)]
pub struct Override {
    /// The setting's dotted key.
    pub key: String,
    /// The new value.
    pub value: Value,
}

impl Override {
    /// Parses `key=value`.
    pub fn parse(text: &str) -> Result<Self> {
        match text.split_once('=') {
            Some((key, value)) => Ok(Self::new(key, value)),
            None => Err(Error::Config(format!("expected key=value, not `{text}`"))),
        }
    }

    /// Parses `value` as TOML, or leniently: an unquoted string, `.5`, `True` or `64,64`.
    pub fn new(key: &str, value: &str) -> Self {
        let text = value.trim();
        let value = (text.parse().ok())
            .or_else(|| text.to_lowercase().parse().ok().map(Value::Boolean))
            .or_else(|| text.parse().ok().map(Value::Float))
            .or_else(|| text.contains(',').then(|| format!("[{text}]").parse().ok())?)
            .unwrap_or_else(|| text.into());
        Self { key: key.trim().into(), value }
    }
}

impl Config {
    /// The settings for `source`, which is a TOML file or an environment's id, with overrides.
    ///
    /// An id selects its preset, if it has one. An override that has no effect is rejected.
    pub fn load(source: &str, overrides: &[Override]) -> Result<Self> {
        let mut config = if Self::is_file_name(source) {
            Self::read(source.as_ref())?
        } else {
            let mut config = Self::from_toml(
                presets::find_preset(&Env { id: source.into(), ..Env::default() })
                    .unwrap_or_default(),
                "the preset",
            )?;
            config.env.id = source.into();
            config
        };
        config.set_all(overrides)?;
        require!(!config.env.id.is_empty(), "`env.id` is not set in {source}");
        config.validate()?;
        Ok(config)
    }

    /// Whether [`Config::load`] interprets `source` as a path instead of an environment's id.
    pub fn is_file_name(source: &str) -> bool {
        let path = Path::new(source);
        path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("toml"))
            || path.is_file()
    }

    /// The general defaults, overridden by a TOML file.
    pub fn read(path: &Path) -> Result<Self> {
        let mut text = String::new();
        let file = File::open(path).map_err(Error::io("read", path))?;
        if file.metadata().is_ok_and(|file| file.len() > MAX_FILE_BYTES) {
            return Err(Error::file(path, "is larger than 1 MB, so it is not a settings file"));
        }
        file.take(MAX_FILE_BYTES).read_to_string(&mut text).map_err(Error::io("read", path))?;
        Self::from_toml(&text, &path.display().to_string())
    }

    /// The general defaults, overridden by TOML `text`. Error messages name `origin` as its source.
    pub fn from_toml(text: &str, origin: &str) -> Result<Self> {
        let table: Table = text
            .parse()
            .map_err(|error| Error::Config(format!("{origin}: {error}").trim_end().into()))?;
        let mut config = Self::default();
        for (key, value) in flatten_table(table, "") {
            config.set_value(&key, value, &|| {
                format!(" in {origin}, line {}", find_line_number(text, &key))
            })?;
        }
        Ok(config)
    }

    /// Applies `overrides`, and rejects any that has no effect.
    pub fn set_all(&mut self, overrides: &[Override]) -> Result<()> {
        let overrides_policy_key = |name: &str| {
            overrides.iter().any(|Override { key, value }| {
                key.strip_prefix("policy.") == Some(name)
                    || key == "policy" && value.get(name).is_some()
            })
        };
        if overrides_policy_key("net_arch") {
            self.coagent.net_arch = Auto::Auto;
        }
        if overrides_policy_key("activation") {
            self.coagent.activation = Auto::Auto;
        }
        // Selectors are applied first, because the suggestions for other keys depend on them.
        let (selectors, rest): (Vec<_>, Vec<_>) =
            overrides.iter().partition(|entry| KeyClass::Selector.contains(&entry.key));
        for Override { key, value } in selectors.into_iter().chain(rest) {
            for (key, value) in flatten_table(Table::from_iter([(key.clone(), value.clone())]), "")
            {
                self.set_value(&key, value, &String::new)?;
            }
        }
        self.reject_unused_overrides(overrides, None)
    }

    /// Rejects settings that are out of range or contradict each other.
    pub fn validate(&self) -> Result<()> {
        let mut table = self.to_table()?;
        for (key, field) in list_leaf_fields(Self::FIELDS) {
            let value = get_or_insert_value(&mut table, &key).clone();
            field.constraint.coerce_value(value.clone()).map_err(|expected| {
                Error::Config(format!("`{key}` must be {expected}, not {value}"))
            })?;
        }
        require!(
            self.batch_size() <= MAX_BATCH_SIZE,
            "`env.n_envs` × `a2c.n_steps` must be at most {MAX_BATCH_SIZE}"
        );
        let depths = [
            self.policy.net_arch.len(),
            self.policy_widths().len(),
            self.critic.net_arch.explicit_value().map_or(0, |arch| arch.len()),
            self.policy.conv.layers(0).len(),
        ];
        require!(
            depths.iter().all(|&depth| depth <= MAX_LAYER_COUNT),
            "a network may have at most {MAX_LAYER_COUNT} layers"
        );
        self.coagent.validate()
    }

    pub(super) fn to_table(&self) -> Result<Table> {
        Table::try_from(self)
            .map_err(|error| Error::Config(format!("a setting cannot be written as TOML: {error}")))
    }

    /// Sets `key` to `value`. `source_location` returns the file and line for an error message.
    fn set_value(
        &mut self,
        key: &str,
        value: Value,
        source_location: &dyn Fn() -> String,
    ) -> Result<()> {
        let leaf_fields = list_leaf_fields(Self::FIELDS);
        let is_nested_in =
            |table: &str| key.strip_prefix(table).is_some_and(|rest| rest.starts_with('.'));
        let constraint = leaf_fields.iter().find_map(|(name, field)| match field.constraint {
            Constraint::AnyTable if is_nested_in(name) => Some(Constraint::Any),
            constraint => (name == key).then_some(constraint),
        });
        let Some(constraint) = constraint else {
            return Err(Error::Config(format!(
                "unknown setting `{key}`{}{}",
                source_location(),
                self.suggest_key(key)
            )));
        };
        let mut table = self.to_table()?;
        let target = get_or_insert_value(&mut table, key);
        // A single item is accepted as a list of length one.
        let is_single_item = if key.ends_with("net_arch") {
            value.is_integer() || value.is_float()
        } else {
            target.is_array() && value.is_str()
        };
        let value = if is_single_item { Value::Array(vec![value]) } else { value };
        *target = constraint.coerce_value(value.clone()).map_err(|expected| {
            Error::Config(format!("`{key}`{} must be {expected}, not {value}", source_location()))
        })?;
        *self = table.try_into().map_err(|error: toml::de::Error| {
            // serde's message lists the valid variants in backticks, after the unknown one.
            let variants = error.message().split('`').skip(3).step_by(2);
            let suggestion =
                value.as_str().map(|keyword| suggest_name(keyword, variants)).unwrap_or_default();
            let value_text = Some(value.to_string())
                .filter(|value_text| value_text.len() < 60)
                .unwrap_or("this value".into());
            Error::Config(format!(
                "`{key}`{} cannot be {value_text}: {}{suggestion}",
                source_location(),
                error.message()
            ))
        })?;
        Ok(())
    }
}

/// The settings in `table`, by dotted key. A table that is a setting's value is not flattened.
fn flatten_table(table: Table, prefix: &str) -> Vec<(String, Value)> {
    let leaf_fields = list_leaf_fields(Config::FIELDS);
    let entries = table.into_iter().map(|(name, value)| (format!("{prefix}{name}"), value));
    entries
        .flat_map(|(key, value)| match value {
            Value::Table(inner)
                if !leaf_fields
                    .iter()
                    .any(|(name, _)| *name == key || key.starts_with(&format!("{name}."))) =>
            {
                flatten_table(inner, &format!("{key}."))
            }
            value => vec![(key, value)],
        })
        .collect()
}

/// The value at a dotted `key`. Missing parent tables are created.
pub(super) fn get_or_insert_value<'a>(table: &'a mut Table, key: &str) -> &'a mut Value {
    let (name, rest) = key.split_once('.').map_or((key, None), |(name, rest)| (name, Some(rest)));
    let value = table.entry(name).or_insert(Value::Boolean(false));
    let Some(rest) = rest else { return value };
    if !value.is_table() {
        *value = Table::new().into();
    }
    get_or_insert_value(value.as_table_mut().expect("`value` is a table"), rest)
}

/// The 1-based number of the line of `text` that defines `key`.
fn find_line_number(text: &str, key: &str) -> usize {
    fn find_offset(table: &DeTable, key: &str) -> Option<usize> {
        table.iter().find_map(|(name, value)| match key.strip_prefix(&**name.get_ref())? {
            "" => Some(name.span().start),
            rest => find_offset(value.get_ref().as_table()?, rest.strip_prefix('.')?),
        })
    }
    let offset = DeTable::parse(text).ok().and_then(|table| find_offset(table.get_ref(), key));
    1 + text.bytes().take(offset.unwrap_or(0)).filter(|&byte| byte == b'\n').count()
}
