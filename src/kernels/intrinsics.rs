//! What kernels need and cannot express: memory access and sums across threads.
//! `intrinsics.cuh` has the C++ counterpart of each item.

use std::ops::Add;

use half::bf16;

use super::{CHUNK, tanh};

/// A type that a matrix can hold, and that has the same layout in C++.
pub trait Element: bytemuck::Pod + Send + Sync {
    /// Whether this is `f32`, which a matrix may store as bfloat16.
    const IS_FLOAT: bool = false;
}

impl Element for f32 {
    const IS_FLOAT: bool = true;
}

macro_rules! impl_element {
    ($($element:ty),+) => {$(impl Element for $element {})+};
}
impl_element!(u8, u32, u64, f64);
impl_element!(super::ActionComponent, super::FeatureSegment, super::ColumnMoments);
impl_element!(super::Transform, super::AverageReward, super::VarianceSpikeTracker);
impl_element!(super::Transition, super::EpisodeProgress, super::Generator);
impl_element!(super::GroupStep, super::StepCoefficients, super::FirstOrderConstants);
impl_element!(super::CartPole, super::Acrobot, super::Pendulum, super::Gridworld);
impl_element!(super::MountainCar, super::MountainCarContinuous);

/// A kernel's access to part of a matrix. An absent operand has no columns.
#[derive(Clone, Copy, Debug)]
pub struct Table<T, const IS_OUTPUT: bool> {
    address: *mut T,
    shape: (usize, usize),
    strides: (usize, usize),
    is_bf16: bool,
}

/// A table that a kernel reads.
pub type Input<T> = Table<T, false>;
/// A table that a kernel reads and writes.
pub type Output<T> = Table<T, true>;

// SAFETY: the contract of `Table::new` holds on whichever thread uses the table.
unsafe impl<T: Element, const IS_OUTPUT: bool> Send for Table<T, IS_OUTPUT> {}

impl<T: Element, const IS_OUTPUT: bool> Table<T, IS_OUTPUT> {
    /// # Safety
    /// While the table is in use, every element must be valid host memory that no other thread
    /// writes, and that no other thread reads if `IS_OUTPUT`.
    pub unsafe fn new(
        address: *mut T,
        shape: (usize, usize),
        strides: (usize, usize),
        is_bf16: bool,
    ) -> Self {
        Self { address, shape, strides, is_bf16 }
    }

    #[inline(always)]
    pub fn rows(self) -> usize {
        self.shape.0
    }

    #[inline(always)]
    pub fn cols(self) -> usize {
        self.shape.1
    }

    #[inline(always)]
    pub fn is_bf16(self) -> bool {
        T::IS_FLOAT && self.is_bf16
    }

    /// This table, without the branch on bfloat16 in its accesses. Only the host calls this.
    #[inline(always)]
    pub fn require_f32_storage(self) -> Self {
        assert!(!self.is_bf16(), "the table is stored as bfloat16");
        Self { is_bf16: false, ..self }
    }

    #[inline(always)]
    fn compute_offset(self, row: usize, col: usize) -> usize {
        assert!(row < self.shape.0 && col < self.shape.1, "a kernel's index is out of range");
        row * self.strides.0 + col * self.strides.1
    }

    #[inline(always)]
    pub fn get(self, row: usize, col: usize) -> T {
        let offset = self.compute_offset(row, col);
        // SAFETY: the element is inside the table, and `is_bf16` gives its size.
        unsafe {
            if self.is_bf16() {
                bytemuck::cast(self.address.cast::<bf16>().add(offset).read().to_f32())
            } else {
                self.address.add(offset).read()
            }
        }
    }
}

impl<T: Element> Output<T> {
    #[inline(always)]
    pub fn set(self, row: usize, col: usize, value: T) {
        let offset = self.compute_offset(row, col);
        // SAFETY: the element is inside the table, and `is_bf16` gives its size.
        unsafe {
            if self.is_bf16() {
                self.address
                    .cast::<bf16>()
                    .add(offset)
                    .write(bf16::from_f32(bytemuck::cast(value)));
            } else {
                self.address.add(offset).write(value);
            }
        }
    }

    /// Stores the sum of `value` over `lane_count` consecutive threads, which all make this call.
    ///
    /// `lane_count` is a power of two up to 32, and `lane` is the thread's index modulo it.
    #[inline(always)]
    pub fn set_lane_sum(self, lane: usize, _lane_count: usize, row: usize, col: usize, value: T)
    where
        T: Add<Output = T>,
    {
        self.set(row, col, if lane == 0 { value } else { self.get(row, col) + value });
    }
}

impl<const IS_OUTPUT: bool> Table<f32, IS_OUTPUT> {
    /// The elements from `col`, a multiple of `CHUNK`, with zeros past the last column.
    #[inline(always)]
    pub fn load_chunk(self, row: usize, col: usize) -> [f32; CHUNK] {
        std::array::from_fn(
            |lane| if col + lane < self.cols() { self.get(row, col + lane) } else { 0.0 },
        )
    }
}

impl Output<f32> {
    /// The inverse of `load_chunk`.
    #[inline(always)]
    pub fn store_chunk(self, row: usize, col: usize, values: [f32; CHUNK]) {
        (col..self.cols()).zip(values).for_each(|(col, value)| self.set(row, col, value));
    }
}

/// tanh to the precision of bfloat16, which is one instruction on a GPU.
#[inline(always)]
pub fn approximate_tanh(x: f32) -> f32 {
    tanh(x)
}
