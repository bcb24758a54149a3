//! Run-time selection of the CPU's vector instructions.

/// Runs `kernel` compiled for the widest vector instructions that this CPU has.
///
/// Only code inlined into the closure is compiled that way.
macro_rules! vectorized {
    ($kernel:expr) => {
        $crate::ops::simd::dispatch(
            #[inline(always)]
            || $kernel,
        )
    };
}
pub(super) use vectorized;

/// The bound makes the closure `FnOnce` itself. Any other kind would be called through a shim that
/// is not inlined, and so is compiled for the baseline CPU.
#[inline(always)]
pub(super) fn dispatch<R>(kernel: impl FnOnce() -> R) -> R {
    pulp::Arch::new().dispatch(kernel)
}

/// Floats in the widest vector. Sums keep this many partial results on every CPU.
pub(super) const LANES: usize = 16;

/// Σ aᵢbᵢ.
#[inline(always)]
pub(super) fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut sums = [0.0_f32; LANES];
    for (a, b) in a.iter().zip(b) {
        for lane in 0..LANES {
            sums[lane] = a[lane].mul_add(b[lane], sums[lane]);
        }
    }
    let rest = a_rest.iter().zip(b_rest).map(|(a, b)| a * b);
    sums.into_iter().chain(rest).sum()
}
