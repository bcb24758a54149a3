//! A layer's x for some samples, which is assembled only when it is needed.

use std::ops::Range;

use super::{Layer, Node, Source};
use crate::{
    Result,
    ops::{self, Matrix, View, ViewMut, Write},
};

/// A layer's x, with a row for each of some samples and each position.
#[derive(Debug)]
pub struct Input<'a> {
    pub(super) layer: &'a Layer,
    pub(super) samples: Range<usize>,
    /// The tape's inputs, and its outputs of at least the earlier layers.
    pub(super) inputs: &'a [Matrix],
    pub(super) outputs: &'a [Matrix],
    /// A buffer for x, unless that is a view of one source.
    pub(super) scratch: &'a mut Matrix,
}

impl<'a> Input<'a> {
    /// Only the first `count` samples.
    pub fn truncate(self, count: usize) -> Self {
        Self {
            samples: self.samples.start..self.samples.end.min(self.samples.start + count),
            ..self
        }
    }

    /// x itself.
    pub fn matrix(self) -> Result<View<'a>> {
        if let Some(source) = self.layer.direct_source() {
            return Ok(self.read_source(source));
        }
        if let Some(geometry) = self.layer.convolution {
            let images = self.read_source(&self.layer.inputs[0]);
            ops::im2col(self.scratch.rows_mut(self.rows()), images, geometry)?;
        } else {
            let mut column = 0;
            for source in &self.layer.inputs {
                let (columns, values) =
                    (column..column + source.columns.len(), self.read_source(source));
                column = columns.end;
                ops::copy(self.scratch.rows_mut(self.rows()).cols(columns), values)?;
            }
        }
        Ok(self.scratch.rows(self.rows()))
    }

    /// z ← [x 1]·weights, where z has a row for each sample.
    pub(super) fn apply_affine(self, z: ViewMut, weights: View) -> Result<()> {
        let Some(geometry) = self.layer.convolution else {
            return ops::apply_affine(z, self.matrix()?, weights);
        };
        let (images, rows) = (self.read_source(&self.layer.inputs[0]), self.rows());
        ops::convolve(z.reshape(rows.len()), images, geometry, weights, self.scratch.rows_mut(rows))
    }

    /// out ← [x 1]ᵀ·g, or out + that.
    pub(super) fn compute_affine_gradient(self, out: ViewMut, g: View, write: Write) -> Result<()> {
        let Some(geometry) = self.layer.convolution else {
            return ops::compute_affine_gradient(out, self.matrix()?, g, write);
        };
        let (images, rows) = (self.read_source(&self.layer.inputs[0]), self.rows());
        ops::convolution_gradient(out, images, geometry, g, write, self.scratch.rows_mut(rows))
    }

    fn rows(&self) -> Range<usize> {
        0..self.samples.len() * self.layer.positions()
    }

    fn read_source(&self, source: &Source) -> View<'a> {
        let matrix = match source.node {
            Node::Input(input) => &self.inputs[input],
            Node::Layer(layer) => &self.outputs[layer],
        };
        matrix.rows(self.samples.clone()).cols(source.columns.clone())
    }
}
