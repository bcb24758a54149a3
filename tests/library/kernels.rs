//! Each primitive's CPU implementation equals its device implementation, on odd shapes and on views.

use kronrl::{
    Result,
    ops::{self, Activation, Backend, ConvGeometry, Matrix, Noise, Write},
    spaces::ImageShape,
};
use proptest::prelude::*;

use crate::common::*;

/// Runs `kernel` on random matrices of these shapes, on both backends, and compares all of them.
fn assert_backends_agree<const N: usize>(
    shapes: [(usize, usize); N],
    kernel: impl Fn(&mut [Matrix; N]) -> Result<()>,
) {
    let [actual, expected] = BACKENDS.map(|backend| {
        let mut matrices = std::array::from_fn(|index| {
            sample_matrix(backend, shapes[index].0, shapes[index].1, index as u64)
        });
        kernel(&mut matrices).unwrap();
        matrices.map(|matrix| matrix.to_vec().unwrap())
    });
    actual
        .iter()
        .zip(&expected)
        .for_each(|(actual, expected)| assert_close(actual, expected, 3e-5));
}

fn sample_side() -> impl Strategy<Value = usize> {
    prop_oneof![1..4_usize, 1..150_usize]
}

fn invert(out: &mut Matrix, matrix: &Matrix) -> Result<bool> {
    let mut inversions = [ops::Inversion {
        out: out.view_mut(),
        matrix: matrix.view(),
        damping: 0.5,
        has_succeeded: false,
    }];
    ops::invert_all(&mut inversions).map(|()| inversions[0].has_succeeded)
}

proptest! {
    #![proptest_config(create_seeded_cases(64))]

    #[test]
    fn products_agree(m in sample_side(), k in sample_side(), n in sample_side(), add: bool) {
        let write = if add { Write::Add } else { Write::Replace };
        assert_backends_agree([(m, n), (m, k), (k, n)], |[out, a, b]| ops::matmul(out.view_mut(), a.view(), b.view(), write));
        assert_backends_agree([(m, n + 3), (k, m), (n, k)], |[out, a, b]| ops::matmul(out.view_mut().cols(1..n + 1), a.view().t(), b.view().t(), write));
        let k = k - 1;
        assert_backends_agree([(m, n), (m, k + 2), (k + 1, n)], |[out, x, w]| ops::apply_affine(out.view_mut(), x.view().cols(1..k + 1), w.view()));
        assert_backends_agree([(k + 1, n), (m, k), (m, n)], |[out, x, g]| ops::compute_affine_gradient(out.view_mut(), x.view(), g.view(), write));
        assert_backends_agree([(2, 1), (m, n)], |[out, x]| ops::inner_product(out.rows_mut(1..2), x.view(), x.view()));
    }

    #[test]
    fn gram_matrices_and_inverses_agree(rows in sample_side(), n in sample_side(), ones in 0..2_usize) {
        let n = n - ones;
        assert_backends_agree([(n + ones, n + ones), (rows, n + 2)], |[out, x]| {
            ops::add_gram_matrix(out.view_mut(), x.view().cols(2..n + 2), 0.3)?;
            // Only the lower triangle is specified.
            (0..n + ones).try_for_each(|row| ops::fill(out.rows_mut(row..row + 1).cols(row + 1..n + ones), 0.0))
        });
        assert_backends_agree([(n + ones, n + ones), (n + ones, n + ones), (rows, n)], |[out, a, x]| {
            ops::fill(a.view_mut(), 0.0)?;
            ops::add_gram_matrix(a.view_mut(), x.view(), 0.1 / rows as f32)?;
            assert!(invert(out, a)?);
            ops::fill(a.view_mut().diagonal(), -1.0)?;
            assert!(!invert(out, a)?);
            ops::fill(a.view_mut(), 0.0)
        });
    }

    #[test]
    fn pointwise_kernels_agree(m in sample_side(), n in sample_side(), beta in prop_oneof![Just(0.0_f32), -2.0..2.0_f32]) {
        assert_backends_agree([(m, n); 2], |[out, x]| ops::axpby(out.view_mut(), beta, x.view(), 0.7));
        assert_backends_agree([(m, n + 2), (m, n)], |[out, x]| ops::axpby(out.view_mut().cols(1..n + 1), beta, x.view(), 0.7));
        assert_backends_agree([(m, n), (m, 1)], |[x, scales]| ops::scale_rows(x.view_mut(), scales.view()));
        for f in [Activation::Tanh, Activation::Relu] {
            assert_backends_agree([(m, n); 2], |[z, g]| {
                ops::activate(z.view_mut(), f)?;
                ops::activation_gradient(g.view_mut(), z.view(), f)
            });
            assert_backends_agree([(m, n); 2], |[z, noise]| ops::sample_gaussian_units(z.view_mut(), noise.view_mut(), 0.6, f));
        }
        assert_backends_agree([(m, n); 2], |[mean, noise]| ops::sample_bernoulli_units(mean.view_mut(), noise.view_mut()));
        assert_backends_agree([(m, n); 2], |[z, noise]| {
            ops::softmax(z.view_mut(), 0.6)?;
            ops::sample_categorical_units(z.view_mut(), noise.view_mut(), 0.6)
        });
        assert_backends_agree([(m, n), (1, n)], |[out, row]| ops::add_row(out.view_mut(), row.view()));
        for noise in [Noise::Normal(0.5), Noise::Uniform, Noise::Gumbel] {
            assert_backends_agree([(m, n)], |[out]| ops::fill_noise(out.view_mut(), 9, noise));
        }
        assert_backends_agree([(40 * m, n), (40 * m, 1), (n, 3)], |[x, valid, out]| {
            let mut moments = Matrix::zeros(x.backend(), n, 1)?;
            ops::activate(valid.view_mut(), Activation::Relu)?;
            ops::compute_moments(moments.view_mut(), x.view(), Some(valid.view()))?;
            let moments = moments.to_vec()?.into_iter().flat_map(|column| [column.count as f64 / 1e3, column.mean, column.variance]);
            out.view_mut().upload(&moments.map(|value| value as f32).collect::<Vec<_>>())
        });
    }

    #[test]
    fn image_kernels_agree(count in 1..4_usize, kernel in 1..6_usize, stride in 1..5_usize, extra in (0..9_usize, 0..9_usize), channels in 1..6_usize, channels_first: bool) {
        let image = ImageShape { height: kernel + extra.0, width: kernel + extra.1, channels };
        let geometry = ConvGeometry { image, kernel, stride };
        let shapes = [(count, image.size()), (count * geometry.positions(), geometry.patch_size())];
        assert_backends_agree(shapes, |[images, patches]| ops::im2col(patches.view_mut(), images.view(), geometry));
        let [outputs, weights] = [shapes[1].0, geometry.patch_size() + 1].map(|rows| (rows, 7));
        for constant in [0..0, 0..image.size() * 2 / 3, image.size() / 4..image.size() - 1, 0..image.size()] {
            assert_backends_agree([shapes[0], shapes[1], outputs, weights], |[images, scratch, z, w]| {
                ops::fill(images.view_mut().cols(constant.clone()), 0.0)?;
                ops::fill(images.rows_mut(count - 1..count).cols(constant.start..constant.end.midpoint(constant.start)), 0.5)?;
                ops::convolve(z.view_mut(), images.view(), geometry, w.view(), scratch.view_mut())?;
                let write = if channels_first { Write::Add } else { Write::Replace };
                ops::convolution_gradient(w.view_mut(), images.view(), geometry, z.view(), write, scratch.view_mut())?;
                ops::convolution_input_gradient(images.view_mut(), z.view(), geometry, w.view(), scratch.view_mut())?;
                ops::fill(scratch.view_mut(), 0.0)
            });
        }
        let pixels: Vec<u8> = (0..count * image.size()).map(|index| (index * 37) as u8).collect();
        assert_backends_agree([shapes[0]], |[images]| {
            let pixels = Matrix::from_values(images.backend(), count, image.size(), &pixels)?;
            ops::load_pixels(images.view_mut(), pixels.view(), image, channels_first, 0.01)
        });
    }
}

#[test]
fn products_that_are_split_for_threads_agree() {
    for (m, n) in [(700, 530), (301, 1100)] {
        assert_backends_agree([(m, n), (m, 900), (900, n)], |[out, a, b]| {
            ops::matmul(out.view_mut(), a.view(), b.view(), Write::Add)
        });
    }
}

#[test]
fn tanh_is_within_a_few_roundings_everywhere() {
    let mut inputs: Vec<f32> = (-12_000..12_000).map(|x| x as f32 / 1000.0).collect();
    inputs.extend([1e-30, 1e-6, 1e30, f32::NEG_INFINITY]);
    let mut z = Matrix::from_values(Backend::Cpu, 1, inputs.len(), &inputs).unwrap();
    ops::activate(z.view_mut(), Activation::Tanh).unwrap();
    for (x, y) in inputs.iter().zip(z.to_vec().unwrap()) {
        assert!((y - x.tanh()).abs() <= 5e-7 * x.tanh().abs(), "tanh {x} is not {y}");
    }
}

#[test]
fn noise_has_the_right_distributions_and_no_correlation() {
    const N: usize = 400_001;
    type Case = (Noise, fn(f64) -> f64);
    let cases: [Case; 3] = [
        (Noise::Normal(2.0), |x| 0.5 * statrs::function::erf::erfc(-x / 8_f64.sqrt())),
        (Noise::Uniform, |x| 0.5 * (x + 1.0)),
        (Noise::Gumbel, |x| (-(-x).exp()).exp()),
    ];
    for (noise, distribution) in cases {
        let mut values = Matrix::zeros(Backend::Cpu, 1, N).unwrap();
        ops::fill_noise(values.view_mut(), 7, noise).unwrap();
        let values = values.to_vec().unwrap();
        let mut uniform: Vec<f64> = values.iter().map(|&x| distribution(x.into())).collect();
        for lag in [1, 2, 64, N / 2] {
            let covariance: f64 = uniform
                .iter()
                .zip(&uniform[lag..])
                .map(|(a, b)| 12.0 * (a - 0.5) * (b - 0.5))
                .sum();
            assert!(covariance.abs() < 4.0 * ((N - lag) as f64).sqrt(), "lag {lag}");
        }
        // Kolmogorov and Smirnov's test, at the 0.1% level.
        uniform.sort_by(f64::total_cmp);
        let distance = uniform
            .iter()
            .enumerate()
            .map(|(rank, u)| (u - rank as f64 / N as f64).abs())
            .fold(0.0, f64::max);
        assert!(distance < 1.95 / (N as f64).sqrt(), "{distance}");
    }
}
