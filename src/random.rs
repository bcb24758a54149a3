//! Random streams, each derived from the run's seed, a purpose and an index.

use rand::{Rng, SeedableRng, rngs::Xoshiro256PlusPlus};

use crate::kernels::Generator;

/// The generator of every stream. Its output is the same on every platform.
pub type Stream = Xoshiro256PlusPlus;

/// The use of a stream. Streams with different purposes are independent.
#[derive(Clone, Copy, Debug)]
pub enum Purpose {
    /// Initial weights.
    Weights = 1,
    /// An environment's transitions and resets, by environment index.
    Env = 2,
    /// Action sampling, by environment index.
    Action = 3,
    /// Hidden-unit noise and K-FAC's row sampling, by a shard's first environment index.
    Shard = 4,
    /// The seed of evaluation episodes.
    Evaluation = 5,
    /// Resampling, searches and lifetimes in reports and studies.
    Study = 6,
    /// The seed of environments that are reset when a run resumes, by step count.
    Restart = 7,
    /// Action sampling for inference, by the policy's training step count.
    Prediction = 8,
}

/// The stream for one purpose and index under `seed`.
///
/// Each key is hashed before the next is mixed in, so that adjacent seeds share no stream.
pub fn create_stream(seed: u64, purpose: Purpose, index: u64) -> Stream {
    [purpose as u64, index].iter().fold(Stream::seed_from_u64(seed), |mut parent, key| {
        Stream::seed_from_u64(parent.next_u64() ^ key)
    })
}

/// The state of `stream`, in the form that a matrix can hold.
pub fn to_generator(stream: &Stream) -> Generator {
    // Serde is the only access to the state. A word takes at most ten bytes.
    let mut buffer = [0; 40];
    let bytes = postcard::to_slice(stream, &mut buffer).expect("the state is four words");
    postcard::from_bytes(bytes).expect("the state is four words")
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::HashSet;

    #[test]
    fn adjacent_seeds_purposes_and_indices_share_no_stream() {
        let mut seen = HashSet::new();
        for seed in 0..16 {
            for purpose in [Purpose::Weights, Purpose::Env, Purpose::Action, Purpose::Shard] {
                for index in 0..64 {
                    let mut stream = create_stream(seed, purpose, index);
                    assert!((0..8).all(|_| seen.insert(stream.next_u64())));
                }
            }
        }
    }
}
