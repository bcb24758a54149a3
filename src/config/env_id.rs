//! What an environment's id refers to, and whether creating the environment runs user code.

use super::Env;

/// The ids of the built-in environments.
pub const BUILTIN_ENV_IDS: [&str; 6] = [
    "CartPole-v1",
    "Acrobot-v1",
    "MountainCar-v0",
    "MountainCarContinuous-v0",
    "Pendulum-v1",
    "Gridworld-v0",
];

/// Where the environment settings of a policy file refer to Python code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UntrustedCode {
    /// In `env.wrappers`, or in a value of `env.kwargs` that may be a module or a path.
    Arguments,
    /// In `env.id`, which names a module or a file.
    Id,
}

impl Env {
    /// Whether the id is one of [`BUILTIN_ENV_IDS`].
    pub fn is_builtin(&self) -> bool {
        BUILTIN_ENV_IDS.contains(&&*self.id)
    }

    /// Whether the id names an environment that runs in Python.
    pub fn is_python(&self) -> bool {
        !self.id.is_empty() && !self.is_builtin()
    }

    /// The Python library that the id selects, and the id without that prefix.
    pub fn python_task(&self) -> (&str, &str) {
        let prefixed = self
            .id
            .split_once(':')
            .filter(|(source, _)| ["gym", "envpool", "ale"].contains(source));
        prefixed.unwrap_or(("gym", &self.id))
    }

    /// For settings from a policy file: the code that they would run without the user naming it.
    ///
    /// `is_id_from_user` means that the user replaced the file's id.
    pub fn find_untrusted_code(&self, is_id_from_user: bool) -> Option<UntrustedCode> {
        if !self.wrappers.is_empty() || self.kwargs.values().any(may_reference_code) {
            Some(UntrustedCode::Arguments)
        } else {
            (!is_id_from_user && self.python_task().1.contains(':')).then_some(UntrustedCode::Id)
        }
    }
}

fn may_reference_code(value: &toml::Value) -> bool {
    match value {
        toml::Value::String(text) => text.contains([':', '/', '.']),
        toml::Value::Array(items) => items.iter().any(may_reference_code),
        toml::Value::Table(table) => table.values().any(may_reference_code),
        _ => false,
    }
}
