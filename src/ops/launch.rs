//! Runs a function of [`kernels`](crate::kernels) once for each thread, on its operands' backend.

use std::any::type_name;

use super::{
    Activation, Backend, Element, Precision, View, ViewMut,
    device::{self, Argument, Command, Domain, Operand, Recording},
};
use crate::{
    Result,
    kernels::{Input, Output, Table},
};

/// A value that can be passed to a kernel.
pub(crate) trait IntoParameter {
    /// What the kernel receives.
    type Parameter: Copy + Send + 'static;

    /// The backend of a view.
    fn backend(&self) -> Option<Backend> {
        None
    }

    /// # Safety
    /// The result may be used only on the host, in the order of the launches, while the view's
    /// memory is allocated.
    unsafe fn to_parameter(&self) -> Self::Parameter;

    /// The same value, with what always holds on [`Backend::Cpu`] as constants for the compiler.
    #[inline(always)]
    fn specialize_for_cpu(parameter: Self::Parameter) -> Self::Parameter {
        parameter
    }

    fn to_argument(&self, recording: &mut Recording) -> Argument;
}

impl<T: Element> IntoParameter for T {
    type Parameter = T;

    #[inline(always)]
    unsafe fn to_parameter(&self) -> T {
        *self
    }

    fn to_argument(&self, recording: &mut Recording) -> Argument {
        Argument::Scalar { offset: recording.push_scalar(*self), type_name: type_name::<T>() }
    }
}

macro_rules! impl_constant {
    ($($constant:ty),+) => {$(
        impl IntoParameter for $constant {
            type Parameter = Self;

            #[inline(always)]
            unsafe fn to_parameter(&self) -> Self {
                *self
            }

            fn to_argument(&self, _: &mut Recording) -> Argument {
                Argument::Constant { value: *self as usize, type_name: type_name::<Self>() }
            }
        }
    )+};
}
impl_constant!(usize, bool, Activation);

macro_rules! impl_view {
    ($($view:ty => $table:ty, $is_written:literal, $get_view:expr;)+) => {$(
        impl<T: Element> IntoParameter for $view {
            type Parameter = $table;

            #[inline(always)]
            fn backend(&self) -> Option<Backend> {
                let get_view: for<'a> fn(&'a Self) -> Option<View<'a, T>> = $get_view;
                get_view(self).map(View::backend)
            }

            #[inline(always)]
            unsafe fn to_parameter(&self) -> $table {
                let get_view: for<'a> fn(&'a Self) -> Option<View<'a, T>> = $get_view;
                // SAFETY: the caller's promise. A table without elements permits no access.
                unsafe {
                    match get_view(self) {
                        Some(view) => view.to_table(),
                        None => Table::new(std::ptr::null_mut(), (0, 0), (0, 0), false),
                    }
                }
            }

            #[inline(always)]
            fn specialize_for_cpu(table: $table) -> $table {
                table.require_f32_storage()
            }

            fn to_argument(&self, _: &mut Recording) -> Argument {
                let get_view: for<'a> fn(&'a Self) -> Option<View<'a, T>> = $get_view;
                Argument::Table(get_view(self).map_or_else(describe_absent::<T>, |view| view.to_operand($is_written)))
            }
        }
    )+};
}
impl_view! {
    View<'_, T> => Input<T>, false, |view| Some(*view);
    Option<View<'_, T>> => Input<T>, false, |view| *view;
    ViewMut<'_, T> => Output<T>, true, |view| Some(view.view());
    Option<ViewMut<'_, T>> => Output<T>, true, |view| view.as_ref().map(ViewMut::view);
}

fn describe_absent<T: Element>() -> Operand {
    // SAFETY: a matrix without elements needs no memory.
    unsafe { View::<T>::from_address(0, (0, 0), Backend::Cpu, Precision::F32) }.to_operand(false)
}

/// A tuple of values for the parameters of kernel `K`, after its thread index.
pub(crate) trait Arguments<K> {
    fn launch(self, domain: Domain, kernel: K) -> Result<()>;
}

macro_rules! impl_arguments {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl_arguments!(@tuple $first $($rest)*);
        impl_arguments!($($rest)*);
    };
    (@tuple $($name:ident)+) => {
        #[allow(non_snake_case)]
        impl<K, $($name: IntoParameter),+> Arguments<K> for ($($name,)+)
        where
            K: Fn(usize, $($name::Parameter),+) + Copy + Send + 'static,
        {
            #[inline(always)]
            fn launch(self, domain: Domain, kernel: K) -> Result<()> {
                let ($($name,)+) = &self;
                let backend = None$(.or($name.backend()))+.expect("a kernel has a table");
                assert!(
                    true $(&& $name.backend().is_none_or(|other| other == backend))+,
                    "the operands are on different backends"
                );
                // SAFETY: the closure runs either now, or in the order of the queue's commands, and
                // a matrix flushes the queue before its memory is released.
                let ($($name,)+) = unsafe { ($($name.to_parameter(),)+) };
                let thread_count = domain.count_threads();
                if thread_count == 0 {
                    return Ok(());
                }
                if matches!(backend, Backend::Cpu) {
                    let ($($name,)+) = ($(<$name>::specialize_for_cpu($name),)+);
                    for thread in 0..thread_count {
                        kernel(thread, $($name),+);
                    }
                    return Ok(());
                }
                let run_on_host = move || {
                    // As `FnMut` this has its own shim, so the compiler inlines the one above.
                    let (mut kernel, threads) = (kernel, 0..thread_count);
                    let kernel: &mut dyn FnMut(usize, $($name::Parameter),+) = &mut kernel;
                    threads.for_each(|thread| kernel(thread, $($name),+));
                };
                let ($($name,)+) = &self;
                device::submit(backend, |recording| {
                    if backend == Backend::CpuLibTorch {
                        recording.set_host_function(Box::new(run_on_host));
                    }
                    let arguments = vec![$($name.to_argument(recording)),+];
                    Command::Kernel { name: type_name::<K>(), domain, arguments }
                })
            }
        }
    };
}
impl_arguments!(A B C D E F G H I J);

/// Calls `kernel(thread, arguments...)` for each thread of `domain`.
///
/// `kernel` must be a function of `kernels`, since a GPU finds it by name.
#[inline(always)]
pub(crate) fn launch<K>(domain: Domain, kernel: K, arguments: impl Arguments<K>) -> Result<()> {
    arguments.launch(domain, kernel)
}
