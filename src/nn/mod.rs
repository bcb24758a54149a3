//! Feed-forward networks with an explicit backward pass.
//!
//! A [`Graph`] describes layers, a [`Network`] adds their weights, and a [`Tape`] holds one
//! batch's activations. The backward pass reuses them, and passes each layer's
//! input rows and output-gradient rows to its caller, which is what K-FAC needs.
//!
//! A gradient passes back only through [`UnitKind::Deterministic`] layers. Every other layer ends a *module*,
//! and starts the backward pass from its own output gradient.
//!
//! ```
//! use kronrl::nn::{Graph, Network, Tape};
//! use kronrl::ops::{Activation, Backend};
//!
//! let graph = Graph::mlp(3, &[16], 2, Activation::Tanh);
//! let network = Network::new(graph, Backend::Cpu, 0)?;
//! let mut tape = Tape::new(&network, 1)?;
//! tape.input_mut(0).upload(&[0.1, 0.2, 0.3])?;
//! network.forward(&mut tape, 0..1)?;
//! assert_eq!(tape.output(1).shape(), (1, 2));
//! # Ok::<(), kronrl::Error>(())
//! ```

mod backward;
mod graph;
mod input;
mod layer;
mod network;
mod tape;

pub use backward::LayerRows;
pub use graph::{Graph, Node, Source};
pub use input::Input;
pub use layer::{Layer, UnitKind};
pub use network::{Network, Sampling};
pub use tape::Tape;
