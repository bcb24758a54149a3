//! Tests of the library. Those that drive the program are in `tests/python`.

#[path = "../../examples/shared/beacon.rs"]
mod beacon;
mod coagents;
mod common;
mod devices;
mod files;
mod gradients;
mod graphs;
mod gymnasium;
mod imports;
mod kernels;
mod learning;
mod online;
mod optimizers;
mod released;
mod replays;
mod returns;
mod robustness;
mod settings;
mod statistics;
