//! Per-element and per-environment logic, written once for every device.
//!
//! The CPU calls these functions directly. The build script also translates them to CUDA C++, which
//! NVRTC compiles at run time. A *kernel* is a function whose first parameter is a thread index, and
//! which [`launch`](crate::ops::launch) runs once for each thread.
//!
//! # The subset of Rust
//!
//! Every module but `intrinsics` is limited to what the translator knows, and the build names
//! anything else: constants, `#[repr(C)]` structs, enums without fields, functions and methods,
//! arrays, `let`, `if`, `match` on an enum, `loop`, `for` over a range with `step_by` or `rev`, and
//! the methods of `intrinsics.cuh`. All modules share one namespace, and a type precedes its uses.
//! A variable that starts as a literal needs a suffix (`0.0_f32`), `!` applies to `bool` only, a
//! float is cast to an integer only within range, a type parameter that no argument has as its own
//! type is named (`f::<T>`), and an expression has at most one side effect.
//!
//! # Parameters of a kernel
//!
//! | Type | On a device |
//! |---|---|
//! | [`Input`], [`Output`] | an address and a row count; the width and strides are compiled in |
//! | `usize`, `bool`, [`Activation`] | compiled in |
//! | any other [`Element`] | read from the row of scalars, so a CUDA graph does not freeze it |

// The subset has no iterators, and a kernel's parameters are its whole interface.
#![allow(clippy::needless_range_loop, clippy::too_many_arguments)]

mod intrinsics;

mod math;
mod random;

mod advantages;
mod distribution;
mod elementwise;
mod moments;
mod observations;
mod products;
mod rollout;
mod steps;
mod tasks;

pub use self::{
    advantages::Transform,
    intrinsics::Element,
    math::Activation,
    moments::ColumnMoments,
    random::Generator,
    tasks::{Acrobot, CartPole, Gridworld, MountainCar, MountainCarContinuous, Pendulum},
};
pub(crate) use self::{
    advantages::*, distribution::*, elementwise::*, intrinsics::*, math::*, moments::*,
    observations::*, products::*, random::*, rollout::*, steps::*, tasks::*,
};

/// The C++ source of every kernel.
pub(crate) const CUDA_SOURCE: &str =
    concat!(include_str!("intrinsics.cuh"), include_str!(concat!(env!("OUT_DIR"), "/kernels.cu")));
