//! Advantage actor-critic with K-FAC natural gradients and coagent networks, on LibTorch.
//!
//! A [`Trainer`] learns a [`Policy`] from a [`Config`]. A [`Run`] drives one and keeps its directory.
//! To train on your own environment, implement [`env::Task`] or [`env::VecEnv`]. To use K-FAC on
//! its own, see [`nn`] and [`optim::kfac`].

mod archive;
pub mod cli;
pub mod config;
pub mod distributed;
pub mod env;
mod error;
mod kernels;
pub mod nn;
pub mod online;
pub mod ops;
pub mod optim;
pub mod parallel;
pub mod policy;
#[cfg(feature = "python")]
mod python;
pub mod random;
pub mod report;
pub mod rollout;
pub mod run;
pub mod spaces;
pub mod train;

pub use config::Config;
pub use error::{Error, Result};
pub use policy::Policy;
pub use run::Run;
pub use train::Trainer;
