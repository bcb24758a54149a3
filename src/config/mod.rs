//! Settings: their defaults, presets, files and overrides.
//!
//! ```
//! use kronrl::config::{Config, Optimizer, Override};
//!
//! let config = Config::load("CartPole-v1", &[Override::parse("optimizer=adam")?])?;
//! assert_eq!(config.optimizer, Optimizer::Adam);
//! # Ok::<(), kronrl::Error>(())
//! ```

mod applicability;
mod derived;
mod env_id;
mod keys;
mod load;
mod modules;
mod presets;
mod schema;
mod serialize;
mod settings;
mod types;

pub use env_id::{BUILTIN_ENV_IDS, UntrustedCode};
pub use load::Override;
pub use modules::ModuleSpec;
pub use schema::KeyClass;
pub use settings::{
    A2c, Adam, Backprop, Checkpoint, Coagent, Config, Critic, Env, Eval, Kfac, Log, Policy,
    RmsProp, Sgd,
};
pub use types::{
    Auto, Conv, Device, HiddenUnits, Optimizer, Precision, Returns, Schedule, Update, Wrapper,
};
