//! Borrowed parts of matrices.
//!
//! This is the only module that turns a matrix's memory into Rust references. That is sound because
//! a [`Matrix`](super::Matrix) is its memory's only owner, and views borrow it: a [`View`] is only
//! read through, and a [`ViewMut`] is exclusive.

use std::{marker::PhantomData, ops::Range, slice};

use half::bf16;

use super::{
    Backend, Element, Matrix, Precision,
    device::{self, Operand},
};
use crate::{Result, kernels::Table};

/// A part of a [`Matrix`], to read. Every method keeps it inside the matrix.
#[derive(Clone, Copy, Debug)]
pub struct View<'a, T = f32> {
    address: usize,
    rows: usize,
    cols: usize,
    row_stride: usize,
    col_stride: usize,
    backend: Backend,
    precision: Precision,
    matrix: PhantomData<&'a [T]>,
}

impl<'a, T: Element> View<'a, T> {
    /// # Safety
    /// `address` must hold a row-major matrix of this shape for `'a`, aligned for `T`.
    #[inline]
    pub(super) unsafe fn from_address(
        address: usize,
        (rows, cols): (usize, usize),
        backend: Backend,
        precision: Precision,
    ) -> Self {
        Self {
            address,
            rows,
            cols,
            row_stride: cols,
            col_stride: 1,
            backend,
            precision,
            matrix: PhantomData,
        }
    }

    /// # Safety
    /// Nothing else may use these elements for `'a`.
    #[inline]
    pub(super) unsafe fn assume_exclusive(self) -> ViewMut<'a, T> {
        ViewMut(self)
    }

    /// Rows and columns.
    #[inline]
    pub fn shape(self) -> (usize, usize) {
        (self.rows, self.cols)
    }

    /// Where the matrix lives.
    #[inline]
    pub fn backend(self) -> Backend {
        self.backend
    }

    pub(super) fn precision(self) -> Precision {
        self.precision
    }

    #[inline]
    fn is_bf16(self) -> bool {
        T::IS_FLOAT && self.precision == Precision::Bf16
    }

    #[inline]
    fn element_size(self) -> usize {
        if self.is_bf16() { size_of::<bf16>() } else { size_of::<T>() }
    }

    /// Some of the rows.
    #[inline]
    pub fn rows(self, rows: Range<usize>) -> Self {
        assert!(rows.start <= rows.end && rows.end <= self.rows, "rows out of range");
        let address = self.address + rows.start * self.row_stride * self.element_size();
        Self { address, rows: rows.len(), ..self }
    }

    /// Some of the columns.
    #[inline]
    pub fn cols(self, cols: Range<usize>) -> Self {
        self.t().rows(cols).t()
    }

    /// The transpose.
    #[inline]
    pub fn t(self) -> Self {
        Self {
            rows: self.cols,
            cols: self.rows,
            row_stride: self.col_stride,
            col_stride: self.row_stride,
            ..self
        }
    }

    /// The main diagonal, as a column.
    pub fn diagonal(self) -> Self {
        let rows = self.rows.min(self.cols);
        Self { rows, cols: 1, row_stride: self.row_stride + self.col_stride, col_stride: 1, ..self }
    }

    /// The same contiguous values, in `rows` rows.
    #[inline]
    pub fn reshape(self, rows: usize) -> Self {
        if rows == self.rows {
            return self;
        }
        assert!(self.is_contiguous() && self.len().is_multiple_of(rows), "cannot reshape");
        let cols = self.len() / rows;
        Self { rows, cols, row_stride: cols, col_stride: 1, ..self }
    }

    /// Copies the values to the host, row by row. On a device this waits for the queued commands.
    pub fn download(self, out: &mut [T]) -> Result<()> {
        assert_eq!(out.len(), self.len());
        let is_dense = self.is_contiguous() && !self.is_bf16();
        match (self.uses_cpu_kernels(), is_dense) {
            _ if out.is_empty() => {}
            (true, true) => out.copy_from_slice(self.slice()),
            (false, true) => {
                device::download(self.backend, self.address, bytemuck::cast_slice_mut(out))?
            }
            (true, false) => {
                // SAFETY: the view is host memory that is borrowed for `'a`.
                let table = unsafe { self.to_table::<false>() };
                for (index, value) in out.iter_mut().enumerate() {
                    *value = table.get(index / self.cols, index % self.cols);
                }
            }
            (false, false) => {
                let mut dense = Matrix::zeros(self.backend, self.rows, self.cols)?;
                super::copy_rows(dense.view_mut(), 0, self, 0, self.rows)?;
                dense.view().download(out)?;
            }
        }
        Ok(())
    }

    /// A copy of the values, row by row.
    pub fn to_vec(self) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); self.len()];
        self.download(&mut values)?;
        Ok(values)
    }

    /// The first value.
    pub(crate) fn read_first(self) -> Result<T> {
        let mut value = [T::zeroed()];
        self.rows(0..1).cols(0..1).download(&mut value)?;
        Ok(value[0])
    }

    #[inline]
    pub(super) fn len(self) -> usize {
        self.rows * self.cols
    }

    #[inline]
    pub(super) fn is_contiguous(self) -> bool {
        self.len() == 0
            || self.has_contiguous_rows() && (self.rows == 1 || self.row_stride == self.cols)
    }

    #[inline]
    pub(super) fn has_contiguous_rows(self) -> bool {
        self.cols == 1 || self.col_stride == 1
    }

    /// Whether primitives run their CPU implementation on this view.
    #[inline]
    pub(super) fn uses_cpu_kernels(self) -> bool {
        matches!(self.backend, Backend::Cpu)
    }

    /// The view as an operand of a device command.
    pub(super) fn to_operand(self, is_written: bool) -> Operand {
        let Self { address, rows, cols, row_stride, col_stride, precision, .. } = self;
        let (element_size, type_name) = (self.element_size(), std::any::type_name::<T>());
        Operand {
            address,
            rows,
            cols,
            row_stride,
            col_stride,
            element_size,
            type_name,
            precision,
            is_written,
        }
    }

    /// # Safety
    /// The contract of [`Table::new`] must hold whenever the table is used.
    #[inline(always)]
    pub(super) unsafe fn to_table<const IS_OUTPUT: bool>(self) -> Table<T, IS_OUTPUT> {
        let strides = (self.row_stride, self.col_stride);
        // SAFETY: the caller's promise.
        unsafe { Table::new(self.address as *mut T, self.shape(), strides, self.is_bf16()) }
    }

    #[inline]
    fn host_pointer(self) -> *mut T {
        assert!(self.uses_cpu_kernels(), "the operands are on different backends");
        self.address as *mut T
    }

    #[inline]
    pub(super) fn slice(self) -> &'a [T] {
        assert!(self.is_contiguous());
        // SAFETY: the view is contiguous and inside a matrix that is borrowed for `'a`.
        unsafe { slice::from_raw_parts(self.host_pointer(), self.len()) }
    }
}

impl<'a> View<'a> {
    /// The memory from the first element to the last, and the distance between rows in it.
    pub(super) fn strided_rows(self) -> (&'a [f32], usize) {
        assert_eq!(self.col_stride, 1);
        let span = if self.len() == 0 { 0 } else { (self.rows - 1) * self.row_stride + self.cols };
        // SAFETY: both ends, and so all between, are inside a matrix that is borrowed for `'a`.
        (unsafe { slice::from_raw_parts(self.host_pointer(), span) }, self.row_stride.max(1))
    }

    #[inline]
    pub(super) fn faer(self) -> faer::MatRef<'a, f32> {
        let (row_stride, col_stride) = (self.row_stride as isize, self.col_stride as isize);
        // SAFETY: every element is inside a matrix that is borrowed for `'a`.
        unsafe {
            faer::MatRef::from_raw_parts(
                self.host_pointer(),
                self.rows,
                self.cols,
                row_stride,
                col_stride,
            )
        }
    }
}

/// A part of a [`Matrix`], to write.
#[derive(Debug)]
pub struct ViewMut<'a, T = f32>(View<'a, T>);

impl<'a, T: Element> ViewMut<'a, T> {
    /// Host memory as a single row.
    pub(super) fn from_slice(values: &'a mut [T]) -> Self {
        let address = values.as_mut_ptr().expose_provenance();
        // SAFETY: the slice has this shape, and is borrowed exclusively for `'a`.
        Self(unsafe {
            View::from_address(address, (1, values.len()), Backend::Cpu, Precision::F32)
        })
    }

    /// Rows and columns.
    #[inline]
    pub fn shape(&self) -> (usize, usize) {
        self.0.shape()
    }

    /// The same part, to read.
    #[inline]
    pub fn view(&self) -> View<'_, T> {
        self.0
    }

    /// The same part, borrowed for a shorter time.
    #[inline]
    pub fn reborrow(&mut self) -> ViewMut<'_, T> {
        ViewMut(self.0)
    }

    /// Some of the rows.
    #[inline]
    pub fn rows(self, rows: Range<usize>) -> Self {
        Self(self.0.rows(rows))
    }

    /// Some of the columns.
    #[inline]
    pub fn cols(self, cols: Range<usize>) -> Self {
        Self(self.0.cols(cols))
    }

    /// The rows before `row`, and the rest.
    pub(crate) fn split_at_row(self, row: usize) -> (Self, Self) {
        (Self(self.0.rows(0..row)), Self(self.0.rows(row..self.0.rows)))
    }

    /// The transpose.
    pub(crate) fn t(self) -> Self {
        Self(self.0.t())
    }

    /// The main diagonal, as a column.
    pub fn diagonal(self) -> Self {
        Self(self.0.diagonal())
    }

    /// The same contiguous values, in `rows` rows.
    #[inline]
    pub fn reshape(self, rows: usize) -> Self {
        Self(self.0.reshape(rows))
    }

    /// The bytes of each contiguous row.
    pub(crate) fn into_bytes(self) -> ViewMut<'a, u8> {
        let view = self.0;
        assert!(view.is_contiguous());
        let shape = (view.rows, view.cols * view.element_size());
        // SAFETY: these are the same bytes, and any bytes are a valid `T`.
        ViewMut(unsafe { View::from_address(view.address, shape, view.backend, Precision::F32) })
    }

    /// Copies `values` in from the host, row by row.
    pub fn upload(self, values: &[T]) -> Result<()> {
        let view = self.0;
        assert_eq!(values.len(), view.len());
        if values.is_empty() {
            Ok(())
        } else if !view.is_contiguous() || view.is_bf16() {
            let dense = Matrix::from_values(view.backend, view.rows, view.cols, values)?;
            super::copy_rows(self, 0, dense.view(), 0, view.rows)
        } else if view.uses_cpu_kernels() {
            self.slice().copy_from_slice(values);
            Ok(())
        } else {
            device::upload(view.backend, view.address, bytemuck::cast_slice(values))
        }
    }

    /// Sets every value from the host, with no copy if the view is already there.
    pub fn write_from_host(self, write: impl FnOnce(&mut [T])) -> Result<()> {
        if self.uses_cpu_kernels() {
            write(self.slice());
            return Ok(());
        }
        let mut values = vec![T::zeroed(); self.0.len()];
        write(&mut values);
        self.upload(&values)
    }

    #[inline]
    pub(super) fn uses_cpu_kernels(&self) -> bool {
        self.0.uses_cpu_kernels()
    }

    #[inline]
    pub(super) fn slice(self) -> &'a mut [T] {
        assert!(self.0.is_contiguous());
        // SAFETY: the view is contiguous and inside a matrix that is exclusively borrowed for `'a`.
        unsafe { slice::from_raw_parts_mut(self.0.host_pointer(), self.0.len()) }
    }
}

impl<'a> ViewMut<'a> {
    #[inline]
    pub(super) fn faer(self) -> faer::MatMut<'a, f32> {
        let View { rows, cols, row_stride, col_stride, .. } = self.0;
        let (row_stride, col_stride) = (row_stride as isize, col_stride as isize);
        // SAFETY: the elements are distinct, and inside a matrix exclusively borrowed for `'a`.
        unsafe {
            faer::MatMut::from_raw_parts_mut(
                self.0.host_pointer(),
                rows,
                cols,
                row_stride,
                col_stride,
            )
        }
    }
}
