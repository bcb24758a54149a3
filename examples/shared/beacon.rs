//! A small image task: select the quadrant of a noisy image that contains a bright square.
//!
//! Each episode is one step. A random policy has mean return 0.25, and the optimal policy 1.

use kronrl::{
    Result,
    env::{Copies, ObservationKind, Spaces, Step, VecEnv},
    random::{Purpose, Stream},
};
use rand::RngExt;

const IMAGE_SIZE: usize = 16;
const SQUARE_SIZE: usize = 6;

pub struct Beacon {
    spaces: Spaces,
    /// Each environment's target quadrant and random stream.
    states: Vec<(usize, Stream)>,
}

impl Beacon {
    pub fn make(copies: Copies) -> Result<Box<dyn VecEnv>> {
        let mut spaces = Spaces::discrete(1, 4);
        spaces.observation[0].shape = vec![1, IMAGE_SIZE, IMAGE_SIZE];
        spaces.observation[0].kind = ObservationKind::Image { channels_first: true, max: u8::MAX };
        let states = copies.streams(Purpose::Env).into_iter().map(|rng| (0, rng)).collect();
        Ok(Box::new(Self { spaces, states }))
    }
}

impl VecEnv for Beacon {
    fn name(&self) -> &str {
        "Beacon"
    }

    fn spaces(&self) -> &Spaces {
        &self.spaces
    }

    fn reset(&mut self, out: &mut Step) -> Result<()> {
        let images = out.observations.images[0].chunks_exact_mut(IMAGE_SIZE * IMAGE_SIZE);
        for ((quadrant, rng), image) in self.states.iter_mut().zip(images) {
            image.fill_with(|| rng.random_range(0..32));
            *quadrant = rng.random_range(0..4);
            let [top, left] = [*quadrant / 2, *quadrant % 2].map(|half| {
                half * IMAGE_SIZE / 2 + rng.random_range(0..=IMAGE_SIZE / 2 - SQUARE_SIZE)
            });
            (top..top + SQUARE_SIZE)
                .for_each(|row| image[row * IMAGE_SIZE + left..][..SQUARE_SIZE].fill(u8::MAX));
        }
        Ok(())
    }

    fn step(&mut self, actions: &[f32], out: &mut Step) -> Result<()> {
        for (((quadrant, _), action), reward) in
            self.states.iter().zip(actions).zip(&mut out.rewards)
        {
            *reward = f64::from(*quadrant as f32 == *action);
        }
        out.terminated.fill(true);
        self.reset(out)
    }
}
