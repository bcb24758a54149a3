//! The C++ entry point of a fused kernel, specialised for its tables' widths, strides and storage.

use std::fmt::Write;

use super::{Argument, Command, Domain, Operand};
use crate::{kernels::CHUNK, ops::Precision};

/// A function of `thread` and `parameters`. Addresses, row counts and scalars are not compiled in.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct EntryPoint {
    /// Each parameter's type, all of 8 bytes. Parameter i is named `p{i}`.
    pub parameter_types: Vec<String>,
    pub body: String,
    /// The kernels' names, for profilers.
    pub label: String,
    /// Whether the thread index needs 64 bits.
    pub is_large: bool,
}

/// An entry point, and the values of its parameters for one launch.
pub(super) struct KernelLaunch {
    pub entry_point: EntryPoint,
    /// The first is the thread count, and the second the address of the scalars.
    pub words: Vec<usize>,
    pub domain: Domain,
}

impl KernelLaunch {
    /// The launch that runs these kernels in turn, or `None` for a library call.
    pub fn new(commands: &[Command], scalars_address: usize) -> Option<Self> {
        let Command::Kernel { domain, .. } = commands[0] else { return None };
        let is_large = domain.count_threads() > i32::MAX as usize;
        let mut launch = Self {
            entry_point: EntryPoint { is_large, ..EntryPoint::default() },
            words: Vec::new(),
            domain,
        };
        launch.add_parameter("usize".into(), domain.count_threads());
        launch.add_parameter("const u8* __restrict__".into(), scalars_address);

        let operands: Vec<Operand> = commands.iter().flat_map(Command::list_operands).collect();
        let mut tables: Vec<(Operand, String)> = Vec::new();
        for command in commands {
            let Command::Kernel { name, arguments, .. } = command else { return None };
            let name = strip_paths(name);
            let mut call = format!("fn_{name}(thread");
            for argument in arguments {
                call += ", ";
                call += &match *argument {
                    Argument::Constant { value, type_name } => {
                        format!("({}){value}", strip_paths(type_name))
                    }
                    Argument::Scalar { offset, type_name } => {
                        let offset = launch.add_parameter("usize".into(), offset);
                        format!("*(const {}*)(p1 + {offset})", strip_paths(type_name))
                    }
                    // One pointer for each view lets the compiler keep its values in registers.
                    Argument::Table(table) => {
                        match tables.iter().find(|(other, _)| other.is_same_view(&table)) {
                            Some((_, expression)) => expression.clone(),
                            None => {
                                let expression = launch.add_table(table, &operands);
                                tables.push((table, expression.clone()));
                                expression
                            }
                        }
                    }
                };
            }
            let _ = writeln!(launch.entry_point.body, "{call});");
            let _ =
                write!(launch.entry_point.label, "{}_", name.split('<').next().unwrap_or_default());
        }
        Some(launch)
    }

    /// Returns the parameter's name.
    fn add_parameter(&mut self, parameter_type: String, word: usize) -> String {
        self.entry_point.parameter_types.push(parameter_type);
        self.words.push(word);
        format!("p{}", self.words.len() - 1)
    }

    /// Returns the table as an expression. `operands` are all those of the launch.
    fn add_table(&mut self, table: Operand, operands: &[Operand]) -> String {
        let Operand { address, cols, row_stride, col_stride, element_size, .. } = table;
        let element = strip_paths(table.type_name);
        let stored = if table.precision == Precision::Bf16 { "bf16" } else { &element };
        let is_aligned = cols > 0
            && cols.is_multiple_of(CHUNK)
            && col_stride == 1
            && address.is_multiple_of(16)
            && (row_stride * element_size).is_multiple_of(16);
        let as_written = Operand { is_written: true, ..table };
        let is_aliased = operands
            .iter()
            .any(|other| !other.is_same_view(&table) && other.conflicts_with(&as_written));
        let pointer = self.add_parameter(
            format!("{stored}*{}", if is_aliased { "" } else { " __restrict__" }),
            address,
        );
        let rows = self.add_parameter("usize".into(), table.rows);
        format!(
            "Table<{element}, {stored}, {cols}, {row_stride}, {col_stride}, {is_aligned}>{{{pointer}, {rows}}}"
        )
    }
}

impl EntryPoint {
    /// The parameter list, without parentheses.
    pub fn declare_parameters(&self) -> String {
        let parameters = self.parameter_types.iter().enumerate();
        parameters
            .map(|(index, parameter_type)| format!("{parameter_type} p{index}"))
            .collect::<Vec<_>>()
            .join(", ")
    }
}

/// `a::f<b::T>` becomes `f<T>`.
fn strip_paths(name: &str) -> String {
    name.split_inclusive('<').map(|path| path.rsplit("::").next().unwrap_or_default()).collect()
}
