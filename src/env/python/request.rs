//! The first message to a worker: its source code, and the environments to create.

use std::io;

use serde::{Serialize, Serializer};
use toml::Value;

use crate::{
    config,
    env::{Copies, EnvMode},
};

macro_rules! worker_source {
    ($name:literal) => {
        ($name, include_str!(concat!("../../../python/kronrl/worker/", $name, ".py")))
    };
}

/// The program that reads the request and loads [`MODULES`].
pub(super) const BOOT_SOURCE: &str = worker_source!("boot").1;
/// The name and source of each worker module, in dependency order.
const MODULES: &[(&str, &str)] = &[
    worker_source!("channel"),
    worker_source!("spaces"),
    worker_source!("step_buffer"),
    worker_source!("sync_envs"),
    worker_source!("vector_envs"),
    worker_source!("serve"),
];

#[derive(Serialize)]
pub(super) struct WorkerRequest<'a> {
    modules: &'static [(&'static str, &'static str)],
    source: &'a str,
    task: &'a str,
    seeds: Vec<u64>,
    mode: EnvMode,
    info_keys: &'a [String],
    max_episode_steps: Option<u64>,
    #[serde(serialize_with = "serialize_for_python")]
    kwargs: Value,
    #[serde(serialize_with = "serialize_for_python")]
    wrappers: Value,
}

impl<'a> WorkerRequest<'a> {
    pub fn new(settings: &'a config::Env, copies: Copies, mode: EnvMode) -> Self {
        let (source, task) = settings.python_task();
        Self {
            modules: MODULES,
            source,
            task,
            seeds: copies.seeds(),
            mode,
            info_keys: &settings.info_keys,
            max_episode_steps: settings.max_episode_steps.explicit_value(),
            kwargs: settings.kwargs.clone().into(),
            wrappers: Value::try_from(&settings.wrappers).expect("wrappers are valid TOML"),
        }
    }

    /// One line of JSON in Python's dialect, which has `NaN` and `Infinity`.
    pub fn to_json_line(&self) -> Vec<u8> {
        let mut line = Vec::new();
        self.serialize(&mut serde_json::Serializer::with_formatter(&mut line, PythonFormatter))
            .expect("the request has only string keys");
        line.push(b'\n');
        line
    }
}

fn serialize_for_python<S: Serializer>(value: &Value, serializer: S) -> Result<S::Ok, S::Error> {
    PythonValue(value).serialize(serializer)
}

/// Serializes a non-finite float, which serde_json would write as `null`, as the bytes of its
/// literal. TOML has no byte strings, so [`PythonFormatter`] can write all bytes verbatim.
struct PythonValue<'a>(&'a Value);

impl Serialize for PythonValue<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Value::Float(number) if number.is_nan() => serializer.serialize_bytes(b"NaN"),
            Value::Float(f64::INFINITY) => serializer.serialize_bytes(b"Infinity"),
            Value::Float(f64::NEG_INFINITY) => serializer.serialize_bytes(b"-Infinity"),
            Value::Datetime(datetime) => serializer.collect_str(datetime),
            Value::Array(items) => serializer.collect_seq(items.iter().map(PythonValue)),
            Value::Table(table) => {
                serializer.collect_map(table.iter().map(|(key, value)| (key, PythonValue(value))))
            }
            scalar => scalar.serialize(serializer),
        }
    }
}

struct PythonFormatter;

impl serde_json::ser::Formatter for PythonFormatter {
    fn write_byte_array<W: ?Sized + io::Write>(
        &mut self,
        writer: &mut W,
        literal: &[u8],
    ) -> io::Result<()> {
        writer.write_all(literal)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn non_finite_kwargs_are_written_as_python_literals() {
        let kwargs = "a = [inf, -inf, nan, 1.0, 2]\nb = { c = 'inf', d = 2020-01-02 }";
        let settings = config::Env { kwargs: kwargs.parse().unwrap(), ..config::Env::default() };
        let request =
            WorkerRequest::new(&settings, Copies { seed: 0, first: 0, count: 1 }, EnvMode::Step);
        let line = String::from_utf8(request.to_json_line()).unwrap();
        let expected =
            r#""kwargs":{"a":[Infinity,-Infinity,NaN,1.0,2],"b":{"c":"inf","d":"2020-01-02"}}"#;
        assert!(line.contains(expected));
    }
}
