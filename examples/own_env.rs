//! Trains on an environment of your own: `cargo run --release --example own_env`.
//!
//! This one implements `VecEnv`, which suits a simulator that steps many environments at once. For
//! a single simple environment, implement `env::Task` and pass `Batch::<YourTask>::make` instead.

use std::ops::ControlFlow;

use kronrl::{
    Config, Result, Trainer,
    env::{Copies, Spaces, Step, VecEnv},
    random::{Purpose, Stream},
};
use rand::RngExt;

const TIME_LIMIT: u32 = 20;

/// Points on a line. The action moves a point, and the reward is minus its distance from the
/// origin.
struct Sliders {
    spaces: Spaces,
    positions: Vec<f32>,
    streams: Vec<Stream>,
    step_count: u32,
}

impl Sliders {
    fn make(copies: Copies) -> Result<Box<dyn VecEnv>> {
        Ok(Box::new(Self {
            spaces: Spaces::continuous(1, &[(-1.0, 1.0)]),
            positions: vec![0.0; copies.count],
            streams: copies.streams(Purpose::Env),
            step_count: 0,
        }))
    }
}

impl VecEnv for Sliders {
    fn name(&self) -> &str {
        "Sliders"
    }

    fn spaces(&self) -> &Spaces {
        &self.spaces
    }

    fn reset(&mut self, out: &mut Step) -> Result<()> {
        self.step_count = 0;
        for (position, rng) in self.positions.iter_mut().zip(&mut self.streams) {
            *position = rng.random_range(-2.0..2.0);
        }
        out.observations.values.copy_from_slice(&self.positions);
        Ok(())
    }

    fn step(&mut self, actions: &[f32], out: &mut Step) -> Result<()> {
        for ((position, action), reward) in
            self.positions.iter_mut().zip(actions).zip(&mut out.rewards)
        {
            *position += 0.5 * action;
            *reward = -f64::from(position.abs());
        }
        out.observations.values.copy_from_slice(&self.positions);
        self.step_count += 1;
        if self.step_count == TIME_LIMIT {
            // Truncation is not termination, so the trainer bootstraps from the final observation.
            out.truncated.fill(true);
            out.final_observations.values.copy_from_slice(&self.positions);
            self.reset(out)?;
        }
        Ok(())
    }
}

fn train() -> Result<Option<f64>> {
    let config = Config { total_timesteps: 100_000, ..Config::default() };
    let mut trainer = Trainer::with_env(config, Sliders::make)?;
    // `Run::create(trainer, directory)?.train(..)` would also keep logs and checkpoints.
    trainer.learn(|_| Ok(ControlFlow::Continue(())))?;
    Ok(trainer.episodes().mean_return())
}

fn main() -> Result<()> {
    println!(
        "mean return {:.2}; the zero action has mean return -20",
        train()?.unwrap_or(f64::NAN)
    );
    Ok(())
}

#[test]
fn trained_policy_keeps_points_near_the_origin() {
    assert!(train().unwrap().unwrap() > -3.0);
}
