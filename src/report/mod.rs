//! GIF recording, export and comparison of policies and runs.

mod compare;
mod gif_recorder;
pub mod onnx;
pub mod plot;
pub mod statistics;

pub use compare::{Comparison, Group, Improvement};
pub use gif_recorder::GifRecorder;
