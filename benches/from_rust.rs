//! Times the library on CartPole's preset for the given steps, and prints one JSON line.

use std::{ops::ControlFlow, time::Instant};

use kronrl::{Config, Trainer};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut config = Config::load("CartPole-v1", &[])?;
    config.total_timesteps = std::env::args().nth(1).ok_or("give a number of steps")?.parse()?;
    let mut trainer = Trainer::new(config)?;

    let start = Instant::now();
    trainer.learn(|_| Ok(ControlFlow::Continue(())))?;
    let rate = trainer.steps() as f64 / start.elapsed().as_secs_f64();
    println!("{}", serde_json::json!({ "steps_per_second": rate }));
    Ok(())
}
