//! K-FAC on its own, fitting a curve: `cargo run --release --example supervised`.

use kronrl::{
    Result,
    nn::{Graph, Network, Tape},
    ops::{self, Activation, Backend},
    optim::{
        Group,
        kfac::{Curvature, Kfac, Settings, TrustRegion},
    },
};

const ROWS: usize = 256;
const OUTPUT: usize = 2;

/// Returns the mean squared error before each step.
fn fit(steps: usize) -> Result<Vec<f32>> {
    let inputs: Vec<f32> = (0..ROWS).map(|row| 4.0 * row as f32 / ROWS as f32 - 2.0).collect();
    let targets: Vec<f32> = inputs.iter().map(|x| (3.0 * x).sin() * (-0.5 * x * x).exp()).collect();

    let mut network = Network::new(Graph::mlp(1, &[32, 32], 1, Activation::Tanh), Backend::Cpu, 0)?;
    let settings = Settings { damping: 1e-4, ..Settings::default() };
    let mut kfac = Kfac::new(&network, settings)?;
    let mut curvature = Curvature::new(&network, settings.max_block)?;
    let (mut tape, mut gradient) = (Tape::new(&network, ROWS)?, network.zeros()?);
    let pace = TrustRegion { kl: 0.01, max_step: 0.3, momentum: 0.5 };
    let groups = [Group { name: "all".into(), layers: vec![0, 1, OUTPUT], pace }];
    tape.input_mut(0).upload(&inputs)?;

    let mut losses = Vec::new();
    for _ in 0..steps {
        network.forward(&mut tape, 0..ROWS)?;
        let outputs = tape.output(OUTPUT).to_vec()?;
        let errors: Vec<f32> = outputs.iter().zip(&targets).map(|(y, target)| y - target).collect();
        losses.push(errors.iter().map(|error| error * error).sum::<f32>() / ROWS as f32);

        // The curvature comes from the model, a unit Gaussian about the output, not from the targets.
        ops::fill(tape.seed_mut(OUTPUT), 1.0)?;
        curvature.measure(&network, &mut tape, 0..ROWS, 1.0)?;
        kfac.observe(&curvature)?;

        let seeds: Vec<f32> = errors.iter().map(|error| error / ROWS as f32).collect();
        tape.seed_mut(OUTPUT).upload(&seeds)?;
        network.gradient(&mut tape, 0..ROWS, &mut gradient)?;
        kfac.step(network.weights_mut(), &gradient, &groups)?;
    }
    Ok(losses)
}

fn main() -> Result<()> {
    for (step, loss) in fit(201)?.iter().enumerate().step_by(20) {
        println!("step {step:3}: mean squared error {loss:.2e}");
    }
    Ok(())
}

#[test]
fn the_error_falls_a_thousandfold() {
    let losses = fit(200).unwrap();
    assert!(losses[199] < 1e-3 * losses[0], "{} to {}", losses[0], losses[199]);
}
