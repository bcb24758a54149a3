//! Matrices that own their memory.

use std::{marker::PhantomData, ops::Range};

use super::{Backend, Element, Precision, View, ViewMut, storage::Storage};
use crate::Result;

/// A row-major matrix, of `f32` by default.
#[derive(Debug)]
pub struct Matrix<T = f32> {
    storage: Storage,
    rows: usize,
    cols: usize,
    precision: Precision,
    element: PhantomData<T>,
}

impl Matrix {
    /// A matrix of zeros whose products use `precision`, which must be `F32` on [`Backend::Cpu`].
    pub fn zeros_with_precision(
        backend: Backend,
        rows: usize,
        cols: usize,
        precision: Precision,
    ) -> Result<Self> {
        assert!(backend != Backend::Cpu || precision == Precision::F32);
        Self::allocate(backend, rows, cols, precision)
    }
}

impl<T: Element> Matrix<T> {
    /// A matrix of zeros.
    pub fn zeros(backend: Backend, rows: usize, cols: usize) -> Result<Self> {
        Self::allocate(backend, rows, cols, Precision::F32)
    }

    fn allocate(backend: Backend, rows: usize, cols: usize, precision: Precision) -> Result<Self> {
        let element_size = if precision == Precision::Bf16 { 2 } else { size_of::<T>() };
        let storage = Storage::allocate_zeroed(
            backend,
            rows.saturating_mul(cols).saturating_mul(element_size),
        )?;
        Ok(Self { storage, rows, cols, precision, element: PhantomData })
    }

    /// A matrix that holds `values`, row by row.
    pub fn from_values(backend: Backend, rows: usize, cols: usize, values: &[T]) -> Result<Self> {
        let mut matrix = Self::zeros(backend, rows, cols)?;
        matrix.view_mut().upload(values)?;
        Ok(matrix)
    }

    /// Zeros of the same shape and precision, on the same backend.
    pub fn zeros_like(&self) -> Result<Self> {
        Self::allocate(self.backend(), self.rows, self.cols, self.precision)
    }

    /// The same values on `backend`.
    pub fn copy_to(&self, backend: Backend) -> Result<Self> {
        Self::from_values(backend, self.rows, self.cols, &self.to_vec()?)
    }

    /// Rows and columns.
    pub fn shape(&self) -> (usize, usize) {
        (self.rows, self.cols)
    }

    /// Where the matrix lives.
    pub fn backend(&self) -> Backend {
        self.storage.backend
    }

    /// The whole matrix, to read.
    #[inline]
    pub fn view(&self) -> View<'_, T> {
        // SAFETY: the storage has this shape, and the view borrows its only owner.
        unsafe {
            View::from_address(self.storage.address, self.shape(), self.backend(), self.precision)
        }
    }

    /// The whole matrix, to write.
    #[inline]
    pub fn view_mut(&mut self) -> ViewMut<'_, T> {
        // SAFETY: the view borrows the matrix exclusively.
        unsafe { self.view().assume_exclusive() }
    }

    /// Some rows, to read.
    #[inline]
    pub fn rows(&self, rows: Range<usize>) -> View<'_, T> {
        self.view().rows(rows)
    }

    /// Some rows, to write.
    #[inline]
    pub fn rows_mut(&mut self, rows: Range<usize>) -> ViewMut<'_, T> {
        self.view_mut().rows(rows)
    }

    /// A copy of the values, row by row.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        self.view().to_vec()
    }

    /// Copies `count` rows from row `from` to row `to`. The two ranges must not overlap.
    pub(crate) fn copy_within(&mut self, from: usize, to: usize, count: usize) -> Result<()> {
        assert!(from.abs_diff(to) >= count);
        // SAFETY: the matrix is borrowed exclusively, and the two ranges are disjoint.
        let out = unsafe { self.rows(to..to + count).assume_exclusive() };
        super::copy_rows(out, 0, self.rows(from..from + count), 0, count)
    }
}
