//! The per-step linear actor-critics of Thomas, *Policy Gradient Coagent Networks* (2011), and his
//! two studies of them.
//!
//! ```
//! use kronrl::online::{Algorithm, gridworld::Parameters};
//!
//! let parameters = Parameters::tuned();
//! let mean_return = parameters.run_lifetime(Algorithm::Vcn, 0, 0);
//! assert!(mean_return.is_some_and(|mean| mean <= -18.0));
//! ```

mod actor;
mod critic;
pub mod gridworld;
mod learner;
pub mod search;
pub mod variance;

pub use actor::{LinearSoftmax, ModularActor};
pub use critic::TabularCritic;
pub use learner::{ActorCritic, Algorithm, Rates, Tabular};
