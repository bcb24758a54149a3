//! Environments that run on the host.

mod adapter;
mod batch;
mod frame_stack;
mod step;

pub(crate) use adapter::HostEnv;
pub use batch::{Batch, Task};
pub use frame_stack::wrap_frame_stack;
pub(super) use step::get_row;
pub use step::{Observations, Step};
