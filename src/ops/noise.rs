//! Noise as a function of a key and each element's index, the same on every backend.

use rand::{Rng, SeedableRng};

use super::{Domain, ViewMut, launch, simd::vectorized};
use crate::{Result, kernels, random::Stream};

/// A distribution of noise.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Noise {
    /// Normal, with this standard deviation.
    Normal(f32),
    /// Uniform on (−1, 1).
    Uniform,
    /// Standard Gumbel.
    Gumbel,
}

/// Adjacent keys would give one sequence, shifted, so every key is hashed first.
fn hash_key(key: u64) -> u64 {
    Stream::seed_from_u64(key).next_u64()
}

/// Fills `out` with normal noise of standard deviation `scale`, as a function of `key`.
pub fn fill_normal(out: &mut [f32], key: u64, scale: f32) {
    let key = hash_key(key);
    let (first, second) = out.split_at_mut(out.len() / 2);
    if let Some(odd) = second.get_mut(first.len()) {
        *odd = scale * kernels::sample_normal_pair(key, first.len() as u32)[0];
    }
    vectorized!(for (pair, (a, b)) in first.iter_mut().zip(second).enumerate() {
        let [x, y] = kernels::sample_normal_pair(key, pair as u32);
        (*a, *b) = (scale * x, scale * y);
    });
}

/// Fills `out` with `noise`, as a function of `key`.
pub fn fill_noise(out: ViewMut, key: u64, noise: Noise) -> Result<()> {
    let (length, hashed_key) = (out.view().len(), hash_key(key));
    match (noise, out.uses_cpu_kernels()) {
        (Noise::Normal(scale), true) => fill_normal(out.slice(), key, scale),
        (Noise::Uniform, true) => {
            vectorized!(for (index, out) in out.slice().iter_mut().enumerate() {
                *out = kernels::sample_signed_uniform(hashed_key, index as u32);
            })
        }
        (Noise::Gumbel, true) => {
            vectorized!(for (index, out) in out.slice().iter_mut().enumerate() {
                *out = kernels::sample_gumbel(hashed_key, index as u32);
            })
        }
        (Noise::Normal(scale), false) => launch(
            Domain::Threads(length.div_ceil(2)),
            kernels::write_normal_noise,
            (out, hashed_key, scale),
        )?,
        (_, false) => {
            let arguments = (out, hashed_key, noise == Noise::Gumbel);
            launch(Domain::Threads(length), kernels::write_uniform_or_gumbel_noise, arguments)?
        }
    }
    Ok(())
}
