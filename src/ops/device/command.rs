//! Device work as plain data. Two equal sequences of commands differ only in their scalars.

use std::ops::Range;

use tch::{Kind, Tensor};

use crate::{
    Result,
    kernels::CHUNK,
    ops::{Backend, ConvGeometry, Precision, Write},
};

/// The threads of a kernel, and what each may touch. Fusion relies on the latter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Domain {
    /// This many threads, which may access anything.
    Threads(usize),
    /// A thread for each of this many rows. In a table of that many rows, it touches only its own.
    Rows(usize),
    /// A thread for each chunk of this shape. In a table of that shape, it touches only its own.
    Chunks((usize, usize)),
}

impl Domain {
    #[inline(always)]
    pub fn count_threads(self) -> usize {
        match self {
            Self::Threads(count) | Self::Rows(count) => count,
            Self::Chunks((rows, cols)) => rows * cols.div_ceil(CHUNK),
        }
    }
}

/// A view, without its lifetime and element type. Strides are in elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Operand {
    pub address: usize,
    pub rows: usize,
    pub cols: usize,
    pub row_stride: usize,
    pub col_stride: usize,
    pub element_size: usize,
    pub type_name: &'static str,
    pub precision: Precision,
    pub is_written: bool,
}

impl Operand {
    /// The addresses from its first byte to its last.
    pub fn span(&self) -> Range<usize> {
        if self.rows * self.cols == 0 {
            return 0..0;
        }
        let last = (self.rows - 1) * self.row_stride + (self.cols - 1) * self.col_stride;
        self.address..self.address + (last + 1) * self.element_size
    }

    /// Whether the order of the two accesses matters.
    pub fn conflicts_with(&self, other: &Self) -> bool {
        let (own, others) = (self.span(), other.span());
        (self.is_written || other.is_written) && own.start < others.end && others.start < own.end
    }

    /// Whether both describe the same elements.
    pub fn is_same_view(&self, other: &Self) -> bool {
        *self == Self { is_written: self.is_written, ..*other }
    }

    /// A LibTorch alias of a matrix of floats, which must not outlive that matrix.
    pub fn to_tensor(self, backend: Backend) -> Result<Tensor> {
        super::host::limit_libtorch_threads(backend);
        let kind = if self.precision == Precision::Bf16 { Kind::BFloat16 } else { Kind::Float };
        let (size, strides) = (
            [self.rows as i64, self.cols as i64],
            [self.row_stride as i64, self.col_stride as i64],
        );
        // SAFETY: an operand is made from a view, so this shape is inside its matrix.
        Ok(unsafe {
            Tensor::f_from_blob(self.address as *const u8, &size, &strides, kind, backend.device())
        }?)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Argument {
    Table(Operand),
    /// A value that is compiled into the kernel.
    Constant {
        value: usize,
        type_name: &'static str,
    },
    /// A value at this offset in the recording's scalars.
    Scalar {
        offset: usize,
        type_name: &'static str,
    },
}

/// out ← a·b, or out + a·b.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Product {
    pub out: Operand,
    pub a: Operand,
    pub b: Operand,
    pub workspace: Operand,
    /// If the product is scaled, the offset in the scalars of the factors of a·b and of `out`.
    pub factors: Option<usize>,
    pub write: Write,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum ConvolutionPass {
    /// Replaces `outputs`.
    Forward,
    /// Replaces `filter` by its gradient. `outputs` holds theirs.
    FilterGradient,
    /// Adds their gradient to `images`. `outputs` holds theirs.
    InputGradient,
}

/// All three operands are contiguous and channels last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Convolution {
    pub pass: ConvolutionPass,
    pub geometry: ConvGeometry,
    pub images: Operand,
    pub filter: Operand,
    pub outputs: Operand,
    pub workspace: Operand,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Command {
    /// A function of `kernels`, by its Rust path.
    Kernel {
        name: &'static str,
        domain: Domain,
        arguments: Vec<Argument>,
    },
    Product(Box<Product>),
    Convolution(Box<Convolution>),
}

impl Command {
    /// All the memory that it touches, apart from scalars.
    pub fn list_operands(&self) -> Vec<Operand> {
        match self {
            Self::Kernel { arguments, .. } => {
                arguments
                    .iter()
                    .filter_map(|argument| {
                        if let Argument::Table(table) = argument { Some(*table) } else { None }
                    })
                    .collect()
            }
            Self::Product(product) => vec![product.out, product.a, product.b, product.workspace],
            Self::Convolution(pass) => vec![pass.images, pass.filter, pass.outputs, pass.workspace],
        }
    }
}

type HostFunction = Box<dyn Fn() + Send>;

/// Commands that have not been launched.
#[derive(Default)]
pub(crate) struct Recording {
    pub(super) commands: Vec<Command>,
    /// Every value that may change between two runs of the same commands: step sizes, KL budgets,
    /// noise scales, random keys and row offsets.
    pub(super) scalars: Vec<u8>,
    /// On `cpu-libtorch`, the Rust instantiation of each kernel, by the index of its command.
    pub(super) host_functions: Vec<Option<HostFunction>>,
}

impl Recording {
    /// Returns the value's offset, which is aligned to 8 bytes.
    pub fn push_scalar<T: bytemuck::Pod>(&mut self, value: T) -> usize {
        let offset = self.scalars.len();
        self.scalars.extend_from_slice(bytemuck::bytes_of(&value));
        self.scalars.resize(self.scalars.len().next_multiple_of(8), 0);
        offset
    }

    /// Sets the Rust instantiation of the next command.
    pub fn set_host_function(&mut self, function: HostFunction) {
        self.host_functions.resize_with(self.commands.len(), || None);
        self.host_functions.push(Some(function));
    }

    pub(super) fn clear(&mut self) {
        self.commands.clear();
        self.scalars.clear();
        self.host_functions.clear();
    }
}
