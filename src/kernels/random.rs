//! Random numbers that are the same on every device: a sequential generator for each environment,
//! and counter-based noise for hidden units.

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

use super::{Input, Output, PI, evaluate_polynomial, ln};

/// The layers of the normal distribution's ziggurat (Marsaglia and Tsang 2000).
pub const ZIGGURAT_LAYER_COUNT: usize = 256;
/// Where its tail starts.
pub const ZIGGURAT_TAIL_START: f64 = 3.654_152_885_361_009;
const TWO_TO_THE_52: f64 = 4_503_599_627_370_496.0;

/// The state of a [`Stream`](crate::random::Stream), xoshiro256++ (Blackman and Vigna 2021), in a
/// form that a matrix can hold. It draws the same numbers as the stream does under `rand`.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable, Serialize, Deserialize)]
#[repr(C)]
pub struct Generator {
    s: [u64; 4],
}

/// A placeholder for a kernel that draws nothing.
#[inline(always)]
pub fn create_idle_generator() -> Generator {
    Generator { s: [0_u64; 4] }
}

impl Generator {
    #[inline(always)]
    fn next_bits(&mut self) -> u64 {
        let [a, b, c, d] = self.s;
        self.s = [a ^ b ^ d, a ^ b ^ c, a ^ c ^ (b << 17), (b ^ d).rotate_left(45)];
        a.wrapping_add(d).rotate_left(23).wrapping_add(a)
    }

    /// Uniform on [0, 1), with 24 bits.
    #[inline(always)]
    pub(crate) fn sample_unit_f32(&mut self) -> f32 {
        (self.next_bits() >> 40) as u32 as f32 / 16_777_216.0
    }

    /// Uniform on [0, 1), with 52 bits.
    #[inline(always)]
    pub(crate) fn sample_unit_f64(&mut self) -> f64 {
        (self.next_bits() >> 12) as f64 / TWO_TO_THE_52
    }

    /// A standard normal. Row i of `ziggurat` holds layer i's half-width and the density there.
    #[inline(always)]
    pub(crate) fn sample_normal(&mut self, ziggurat: Input<f64>) -> f64 {
        loop {
            let bits = self.next_bits();
            let layer = bits as usize % ZIGGURAT_LAYER_COUNT;
            let x = ((bits >> 12) as f64 * (2.0 / TWO_TO_THE_52) - 1.0) * ziggurat.get(layer, 0);
            if x.abs() < ziggurat.get(layer + 1, 0) {
                return x;
            }
            if layer == 0 {
                let tail = self.sample_normal_tail();
                return if x < 0.0 { -tail } else { tail };
            }
            let fraction = (self.next_bits() >> 11) as f64 / (2.0 * TWO_TO_THE_52);
            let top = ziggurat.get(layer + 1, 1);
            if top + (ziggurat.get(layer, 1) - top) * fraction < (-0.5 * x * x).exp() {
                return x;
            }
        }
    }

    /// A standard normal beyond `ZIGGURAT_TAIL_START`, by rejection from an exponential.
    fn sample_normal_tail(&mut self) -> f64 {
        loop {
            let excess = -(self.sample_unit_f64() + 0.5 / TWO_TO_THE_52).ln() / ZIGGURAT_TAIL_START;
            let threshold = -(self.sample_unit_f64() + 0.5 / TWO_TO_THE_52).ln();
            if 2.0 * threshold >= excess * excess {
                return ZIGGURAT_TAIL_START + excess;
            }
        }
    }
}

/// One round of the MurmurHash3 finaliser, keyed by `key`.
#[inline(always)]
fn mix_bits(x: u32, key: u32) -> u32 {
    let x = x.wrapping_add(key);
    let x = (x ^ (x >> 16)).wrapping_mul(0x85eb_ca6b);
    let x = (x ^ (x >> 13)).wrapping_mul(0xc2b2_ae35);
    x ^ (x >> 16)
}

/// Word number `counter` of the noise `key`.
#[inline(always)]
fn hash_counter(key: u64, counter: u32) -> u32 {
    mix_bits(mix_bits(counter, key as u32), (key >> 32) as u32)
}

/// Uniform on (0, 1), from the top 23 bits.
#[inline(always)]
fn to_unit_interval(bits: u32) -> f32 {
    ((bits >> 9) as i32 as f32 + 0.5) / 8_388_608.0
}

/// Two independent standard normals (Box and Muller), for pair number `pair` of the noise `key`.
#[inline(always)]
pub fn sample_normal_pair(key: u64, pair: u32) -> [f32; 2] {
    let radius = (-2.0 * ln(to_unit_interval(hash_counter(key, pair << 1)))).sqrt();
    let bits = hash_counter(key, pair << 1 | 1);
    // An angle on the right half-circle, where short Taylor series suffice. A spare bit mirrors it.
    let a = PI as f32 * (to_unit_interval(bits) - 0.5);
    let sin = a * evaluate_polynomial(
        a * a,
        &[1.0, -1.0 / 6.0, 1.0 / 120.0, -1.0 / 5040.0, 1.0 / 362_880.0],
    );
    let cos = evaluate_polynomial(
        a * a,
        &[1.0, -0.5, 1.0 / 24.0, -1.0 / 720.0, 1.0 / 40_320.0, -1.0 / 3_628_800.0],
    );
    [radius * f32::from_bits(cos.to_bits() ^ (bits << 31)), radius * sin]
}

/// Uniform on (−1, 1).
#[inline(always)]
pub fn sample_signed_uniform(key: u64, index: u32) -> f32 {
    2.0 * to_unit_interval(hash_counter(key, index)) - 1.0
}

/// A standard Gumbel variate.
#[inline(always)]
pub fn sample_gumbel(key: u64, index: u32) -> f32 {
    -ln(-ln(to_unit_interval(hash_counter(key, index))))
}

/// Pair i goes to element i of each half of `out`. An odd last element has a pair of its own.
pub fn write_normal_noise(pair: usize, out: Output<f32>, key: u64, scale: f32) {
    let half = out.rows() * out.cols() / 2;
    let [first, second] = sample_normal_pair(key, pair as u32);
    let index = if pair < half { pair } else { 2 * half };
    out.set(index / out.cols(), index % out.cols(), scale * first);
    if pair < half {
        out.set((half + pair) / out.cols(), (half + pair) % out.cols(), scale * second);
    }
}

pub fn write_uniform_or_gumbel_noise(index: usize, out: Output<f32>, key: u64, is_gumbel: bool) {
    let value = if is_gumbel {
        sample_gumbel(key, index as u32)
    } else {
        sample_signed_uniform(key, index as u32)
    };
    out.set(index / out.cols(), index % out.cols(), value);
}
