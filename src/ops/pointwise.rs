//! Elementwise primitives.

use super::{Activation, Domain, View, ViewMut, launch, simd::vectorized};
use crate::{
    Result,
    kernels::{self, StepCoefficients},
};

/// Expands `$kernel` once for each activation, so that no vector loop branches on it.
macro_rules! for_activation {
    ($activation:ident, $kernel:expr) => {
        match $activation {
            Activation::Tanh => vectorized!({
                let $activation = Activation::Tanh;
                $kernel
            }),
            Activation::Relu => vectorized!({
                let $activation = Activation::Relu;
                $kernel
            }),
        }
    };
}

/// Adds one row to each row of `out`.
pub fn add_row(out: ViewMut, row: View) -> Result<()> {
    assert_eq!(row.shape(), (1, out.shape().1));
    if !out.uses_cpu_kernels() {
        return launch(Domain::Chunks(out.shape()), kernels::add_row_to_chunk, (out, row));
    }
    let (out, row) = (out.slice(), row.slice());
    vectorized!(for out in out.chunks_exact_mut(row.len()) {
        out.iter_mut().zip(row).for_each(|(out, x)| *out += x);
    });
    Ok(())
}

/// out ← out + addend.
pub(crate) fn add_constant(out: ViewMut, addend: f32) -> Result<()> {
    launch(Domain::Threads(out.view().len()), kernels::add_constant, (out, addend))
}

/// out ← value.
pub fn fill(out: ViewMut, value: f32) -> Result<()> {
    if !out.uses_cpu_kernels() || !out.view().is_contiguous() {
        return launch(Domain::Chunks(out.shape()), kernels::fill_chunk, (out, value));
    }
    out.slice().fill(value);
    Ok(())
}

/// out ← x.
pub fn copy(out: ViewMut, x: View) -> Result<()> {
    assert_eq!(out.shape(), x.shape());
    if out.uses_cpu_kernels() {
        super::copy_rows(out, 0, x, 0, x.shape().0)
    } else {
        launch(Domain::Chunks(out.shape()), kernels::copy_chunk, (out, x))
    }
}

/// out ← beta·out + alpha·x. With `beta` zero, the previous `out` does not matter, even if NaN.
pub fn axpby(out: ViewMut, beta: f32, x: View, alpha: f32) -> Result<()> {
    assert_eq!(out.shape(), x.shape());
    if !out.uses_cpu_kernels() || !out.view().is_contiguous() || !x.is_contiguous() {
        return launch(Domain::Chunks(out.shape()), kernels::axpby_chunk, (out, beta, x, alpha));
    }
    let (out, x) = (out.slice(), x.slice());
    vectorized!(for (out, x) in out.iter_mut().zip(x) {
        *out = kernels::compute_axpby(beta, *out, alpha, *x);
    });
    Ok(())
}

/// Multiplies each row of `x` by its entry in the column `scales`.
pub fn scale_rows(x: ViewMut, scales: View) -> Result<()> {
    let (rows, cols) = x.shape();
    assert_eq!(scales.shape(), (rows, 1));
    if !x.uses_cpu_kernels() {
        return launch(Domain::Chunks(x.shape()), kernels::scale_chunk, (x, scales));
    }
    let (x, scales) = (x.slice(), scales.slice());
    vectorized!(for (row, scale) in x.chunks_exact_mut(cols).zip(scales) {
        for x in row {
            *x *= scale;
        }
    });
    Ok(())
}

/// z ← f(z).
pub fn activate(z: ViewMut, f: Activation) -> Result<()> {
    if !z.uses_cpu_kernels() {
        return launch(Domain::Chunks(z.shape()), kernels::activate_chunk, (z, f));
    }
    let z = z.slice();
    for_activation!(
        f,
        for z in z {
            *z = kernels::apply_activation(*z, f);
        }
    );
    Ok(())
}

/// g ← g·f′(z), given the output y = f(z).
pub fn activation_gradient(g: ViewMut, y: View, f: Activation) -> Result<()> {
    assert_eq!(g.shape(), y.shape());
    if !g.uses_cpu_kernels() {
        return launch(Domain::Chunks(g.shape()), kernels::backpropagate_chunk, (g, y, f));
    }
    let (g, y) = (g.slice(), y.slice());
    for_activation!(
        f,
        for (g, y) in g.iter_mut().zip(y) {
            *g = kernels::backpropagate_activation(*g, *y, f);
        }
    );
    Ok(())
}

/// Samples h = f(z + σε): given `noise` = ε/σ, leaves h in `z` and the score ∂ log P(h)/∂z in `noise`.
///
/// The score is ε/σ itself, except where a ReLU is off. There it is ∂ log Φ(−z/σ)/∂z.
pub fn sample_gaussian_units(
    mut z: ViewMut,
    noise: ViewMut,
    sigma: f32,
    f: Activation,
) -> Result<()> {
    assert_eq!(z.shape(), noise.shape());
    if z.uses_cpu_kernels() {
        let (z, noise) = (z.reborrow().slice(), noise.slice());
        for_activation!(
            f,
            for (z, score) in z.iter_mut().zip(noise) {
                [*z, *score] = kernels::perturb_unit(*z, *score, sigma, f);
            }
        );
    } else {
        launch(Domain::Chunks(z.shape()), kernels::perturb_chunk, (z.reborrow(), noise, sigma, f))?;
    }
    activate(z, f)
}

/// Samples h = ±1 with mean m: given `mean` = m and `noise` uniform on (−1, 1), leaves h in `mean`
/// and h − m in `noise`. If m = tanh z, then h − m is the score ∂ log P(h)/∂z.
pub fn sample_bernoulli_units(mean: ViewMut, noise: ViewMut) -> Result<()> {
    assert_eq!(mean.shape(), noise.shape());
    if !mean.uses_cpu_kernels() {
        return launch(Domain::Chunks(mean.shape()), kernels::sample_sign_chunk, (mean, noise));
    }
    let (mean, noise) = (mean.slice(), noise.slice());
    vectorized!(for (mean, noise) in mean.iter_mut().zip(noise) {
        [*mean, *noise] = kernels::sample_sign(*mean, *noise);
    });
    Ok(())
}

/// One optimizer step, by the one element of `coefficients`. It needs `means`, `squares` or both.
pub(crate) fn apply_step(
    weights: ViewMut,
    means: Option<ViewMut>,
    squares: Option<ViewMut>,
    gradient: View,
    coefficients: View<StepCoefficients>,
) -> Result<()> {
    assert!(
        means.iter().chain(&squares).chain([&weights]).all(|view| view.shape() == gradient.shape())
    );
    if !weights.uses_cpu_kernels() {
        let arguments = (weights, means, squares, gradient, coefficients);
        return launch(Domain::Chunks(gradient.shape()), kernels::step_chunk, arguments);
    }
    let (step, weights, gradient) = (coefficients.slice()[0], weights.slice(), gradient.slice());
    if step.is_enabled == 0 {
        return Ok(());
    }
    let directions = means.map_or(gradient, |means| {
        let means = means.slice();
        vectorized!(for (mean, gradient) in means.iter_mut().zip(gradient) {
            *mean = kernels::update_mean(*mean, *gradient, step);
        });
        means
    });
    let pairs = weights.iter_mut().zip(directions);
    match squares.map(ViewMut::slice) {
        Some(squares) => vectorized!(for ((weight, direction), (square, gradient)) in
            pairs.zip(squares.iter_mut().zip(gradient))
        {
            [*weight, *square] =
                kernels::descend(*weight, *square, *gradient, *direction, step, true);
        }),
        None => vectorized!(for (weight, direction) in pairs {
            [*weight, _] = kernels::descend(*weight, 0.0, 0.0, *direction, step, false);
        }),
    }
    Ok(())
}
