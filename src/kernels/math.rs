//! Branch-free scalar functions, which the compiler turns into vector code on the CPU.

use serde::{Deserialize, Serialize};

/// The columns that one thread of an elementwise kernel processes.
pub const CHUNK: usize = 8;
/// The threads of a GPU warp, which is the most that `set_lane_sum` adds.
pub const WARP: usize = 32;
// The subset has no paths into the standard library.
#[allow(clippy::approx_constant)]
pub const PI: f64 = 3.141_592_653_589_793;
#[allow(clippy::approx_constant)]
const LN_2: f32 = 0.693_147_2;
/// The bits of √½ as an `f32`.
const SQRT_HALF_BITS: i32 = 0x3f35_04f3;

/// A layer's nonlinearity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Activation {
    /// tanh z
    Tanh,
    /// max(z, 0)
    Relu,
}

/// The polynomial with these coefficients, lowest power first.
#[inline(always)]
pub fn evaluate_polynomial(x: f32, coefficients: &[f32]) -> f32 {
    let mut sum: f32 = coefficients[coefficients.len() - 1];
    for power in (0..coefficients.len() - 1).rev() {
        sum = sum.mul_add(x, coefficients[power]);
    }
    sum
}

/// tanh as x·P(x²)/Q(x²), a minimax fit on [0, 8.9] whose error is below `f32` rounding.
#[inline(always)]
pub fn tanh(x: f32) -> f32 {
    let x = x.clamp(-8.9, 8.9);
    let p = evaluate_polynomial(
        x * x,
        &[1.0, 0.133_904_2, 3.506_665_4e-3, 2.078_847_5e-5, 1.359_848_9e-8],
    );
    let q = evaluate_polynomial(
        x * x,
        &[1.0, 0.467_237_4, 2.591_932_8e-2, 3.303_621_5e-4, 7.877_318e-7],
    );
    x * p / q
}

/// The standard normal's hazard φ(t)/Φ(−t), to within 10⁻⁶ for t up to 8.
#[inline(always)]
pub fn compute_hazard(t: f32) -> f32 {
    // A minimax fit on [0, 8].
    let a = t.abs().min(8.0);
    let above = evaluate_polynomial(
        a,
        &[0.797_884_7, 1.187_089_3, 0.723_827_24, 0.219_717_1, 0.029_714_897],
    ) / evaluate_polynomial(a, &[1.0, 0.689_918_4, 0.220_030_15, 0.029_704_705]);
    // Below zero it follows from Φ(a) = 1 − Φ(−a), with the exponential in φ computed from a tanh.
    let half = tanh(0.25 * a * a);
    let density = (1.0 - half) / ((1.0 + half) * (2.0 * PI as f32).sqrt());
    if t < 0.0 { density * above / (above - density) } else { above }
}

/// ln x for normal x > 0: split off the power of two, then ln m = 2 artanh((m − 1)/(m + 1)).
#[inline(always)]
pub fn ln(x: f32) -> f32 {
    let exponent = (x.to_bits() as i32 - SQRT_HALF_BITS) >> 23;
    let m = f32::from_bits((x.to_bits() as i32 - (exponent << 23)) as u32);
    let s = (m - 1.0) / (m + 1.0);
    (exponent as f32)
        .mul_add(LN_2, s * evaluate_polynomial(s * s, &[2.0, 2.0 / 3.0, 2.0 / 5.0, 2.0 / 7.0]))
}

/// 1 if `flag` is set, else 0.
#[inline(always)]
pub fn to_indicator(flag: bool) -> f32 {
    flag as u32 as f32
}

/// The row and first column of chunk number `thread`, in a matrix of `cols` columns.
#[inline(always)]
pub fn locate_chunk(thread: usize, cols: usize) -> [usize; 2] {
    let chunks_per_row = cols.div_ceil(CHUNK).max(1);
    [thread / chunks_per_row, thread % chunks_per_row * CHUNK]
}
