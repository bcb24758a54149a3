//! The library's one error type.

use std::{io, path::Path, path::PathBuf};

/// The result of anything in this library that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error whose message is written for the end user.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting, space or network description that cannot be used.
    #[error("{0}")]
    Config(String),
    /// An environment failed or violated the [`VecEnv`](crate::env::VecEnv) contract.
    #[error("environment `{name}` {cause}")]
    Env {
        /// The environment's id.
        name: String,
        /// The rest of the message, after the environment's id.
        cause: String,
    },
    /// The device is unavailable or has insufficient memory.
    #[error("{0}")]
    Device(String),
    /// A GPU could not provide more memory. The policy is as it was before the failed step.
    #[error(
        "the GPU is out of memory: {0}\n  stop other programs that use it, or use a smaller `env.n_envs`, `a2c.n_steps` or `policy.net_arch`"
    )]
    OutOfGpuMemory(String),
    /// A gradient is not finite. It was not applied to the weights.
    #[error("training diverged: the gradient of `{0}` is not finite")]
    Diverged(String),
    /// A file operation failed.
    #[error("cannot {action} {}: {cause}", path.display())]
    Io {
        /// The operation, as a verb.
        action: &'static str,
        /// The file or directory.
        path: PathBuf,
        /// The underlying error.
        cause: io::Error,
    },
    /// A file or directory has invalid contents.
    #[error("{} {cause}", path.display())]
    File {
        /// The file or directory.
        path: PathBuf,
        /// The rest of the message, after the path.
        cause: String,
    },
    /// LibTorch raised an exception.
    #[error("LibTorch: {0}")]
    Torch(String),
}

impl From<tch::TchError> for Error {
    fn from(error: tch::TchError) -> Self {
        // Everything after the first line is a C++ stack trace.
        let message = error.to_string().lines().next().unwrap_or_default().to_owned();
        // `tch` passes on an exception's text, and not its type.
        match message.split_once("out of memory") {
            Some((_, details)) => {
                let sentences: Vec<_> =
                    details.split(". ").filter(|text| !text.is_empty()).take(2).collect();
                Self::OutOfGpuMemory(sentences.join(". "))
            }
            None => Self::Torch(message),
        }
    }
}

impl Error {
    /// An [`Error::Env`].
    pub fn env(name: &str, cause: impl ToString) -> Self {
        Self::Env { name: name.into(), cause: cause.to_string() }
    }

    pub(crate) fn file(path: &Path, cause: impl ToString) -> Self {
        Self::File { path: path.into(), cause: cause.to_string() }
    }

    /// For `map_err`: adds the `action` and `path` to an I/O error.
    pub(crate) fn io<'a>(action: &'static str, path: &'a Path) -> impl Fn(io::Error) -> Self + 'a {
        move |cause| Self::Io { action, path: path.into(), cause }
    }
}

/// Returns early with an [`Error::Config`] unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        let is_satisfied: bool = $condition;
        if !is_satisfied {
            return Err($crate::Error::Config(format!($($message)+)));
        }
    };
}
pub(crate) use require;

/// A second line for an error message that suggests the candidate most similar to `input`, or an
/// empty string.
///
/// Dotted names are also compared by their last segment, so `gamma` matches `a2c.gamma`.
pub(crate) fn suggest_name<S: AsRef<str>>(
    input: &str,
    candidates: impl IntoIterator<Item = S>,
) -> String {
    let input = input.to_lowercase();
    let get_leaf = |name: &str| name.rsplit('.').next().unwrap_or_default().to_owned();
    let similarity = |name: &str| {
        let name = name.to_lowercase();
        let full_score = strsim::normalized_damerau_levenshtein(&input, &name);
        let leaf_score =
            strsim::normalized_damerau_levenshtein(&get_leaf(&input), &get_leaf(&name));
        full_score.max(0.9 * leaf_score) + 0.01 * full_score
    };
    candidates
        .into_iter()
        .map(|name| (similarity(name.as_ref()), name))
        .filter(|(similarity, _)| *similarity >= 0.6)
        .min_by(|a, b| b.0.total_cmp(&a.0))
        .map(|(_, name)| format!("\n  did you mean `{}`?", name.as_ref()))
        .unwrap_or_default()
}
