//! Estimates with 95% confidence intervals, following Agarwal et al. (2021).

use std::ops::Range;

use rand::RngExt;
use serde::Serialize;
use statrs::distribution::{ContinuousCDF, StudentsT};

use crate::random::{Purpose, create_stream};

/// An estimate, and its 95% interval unless there was only one sample.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Estimate {
    /// The point estimate.
    pub value: f64,
    /// The lower and upper bounds of the interval.
    pub interval: Option<(f64, f64)>,
}

impl std::fmt::Display for Estimate {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:.2}", self.value)?;
        self.interval.map_or(Ok(()), |(low, high)| write!(f, " [{low:.2}, {high:.2}]"))
    }
}

/// The mean, which is NaN if there are no samples.
pub fn compute_mean(samples: impl IntoIterator<Item = f64>) -> f64 {
    let (sum, count) =
        samples.into_iter().fold((0.0, 0.0), |(sum, count), x| (sum + x, count + 1.0));
    sum / count
}

/// The mean and its standard error.
pub fn compute_mean_and_standard_error(samples: &[f64]) -> (f64, f64) {
    let mean = compute_mean(samples.iter().copied());
    (
        mean,
        (compute_mean(samples.iter().map(|x| (x - mean).powi(2))) / (samples.len() as f64 - 1.0))
            .sqrt(),
    )
}

/// The mean, with a Student's t interval.
pub fn estimate_mean(samples: &[f64]) -> Estimate {
    let (value, standard_error) = compute_mean_and_standard_error(samples);
    let half_width = StudentsT::new(0.0, 1.0, samples.len() as f64 - 1.0)
        .ok()
        .map(|t| t.inverse_cdf(0.975) * standard_error);
    Estimate {
        value,
        interval: half_width.map(|half_width| (value - half_width, value + half_width)),
    }
}

/// The mean of the middle half of the samples.
pub fn compute_interquartile_mean(samples: &[f64]) -> f64 {
    let (sorted, interquartile_range) = sort_with_interquartile_range(samples);
    compute_mean(sorted[interquartile_range].iter().copied())
}

/// The samples in ascending order, and the index range of their middle half.
fn sort_with_interquartile_range(samples: &[f64]) -> (Vec<f64>, Range<usize>) {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    (sorted, samples.len() / 4..samples.len() - samples.len() / 4)
}

/// Bootstrap resamples, drawn once so that all points of a curve share them. The seed is fixed, so
/// reports are reproducible.
#[derive(Debug)]
pub struct Bootstrap {
    /// Each resample's indices, in ascending order.
    resamples: Vec<Vec<usize>>,
}

impl Bootstrap {
    /// Draws `resample_count` resamples of `sample_count` indices. Bootstraps with a different
    /// `index` are independent.
    pub fn new(sample_count: usize, resample_count: usize, index: u64) -> Self {
        let mut rng = create_stream(0, Purpose::Study, index);
        let resample = |_| {
            let mut indices: Vec<usize> =
                (0..sample_count).map(|_| rng.random_range(..sample_count)).collect();
            indices.sort_unstable();
            indices
        };
        Self { resamples: (0..resample_count).map(resample).collect() }
    }

    /// The interquartile mean, with a percentile interval.
    pub fn estimate_interquartile_mean(&self, samples: &[f64]) -> Estimate {
        let (sorted, interquartile_range) = sort_with_interquartile_range(samples);
        let resampled = self.resamples.iter().map(|indices| {
            compute_mean(indices[interquartile_range.clone()].iter().map(|&index| sorted[index]))
        });
        Estimate {
            value: compute_interquartile_mean(samples),
            interval: (samples.len() > 1).then(|| compute_percentile_interval(resampled.collect())),
        }
    }
}

/// The probability that a sample of `x` exceeds one of `y`, with ties counted as one half, and a
/// percentile interval.
pub fn estimate_improvement_probability(x: &[f64], y: &[f64], resample_count: usize) -> Estimate {
    let mut y = y.to_vec();
    y.sort_by(f64::total_cmp);
    // `baselines` is in ascending order, as every resample of a sorted list is.
    let compute_probability = |candidates: &mut dyn Iterator<Item = f64>, baselines: &[f64]| {
        let count_half_wins =
            |x: f64| baselines.partition_point(|y| *y < x) + baselines.partition_point(|y| *y <= x);
        compute_mean(candidates.map(|x| count_half_wins(x) as f64 / (2 * baselines.len()) as f64))
    };
    let pairs = Bootstrap::new(x.len(), resample_count, 0)
        .resamples
        .into_iter()
        .zip(Bootstrap::new(y.len(), resample_count, 1).resamples);
    let resampled = pairs.map(|(candidates, baselines)| {
        compute_probability(
            &mut candidates.iter().map(|&index| x[index]),
            &baselines.iter().map(|&index| y[index]).collect::<Vec<_>>(),
        )
    });
    Estimate {
        value: compute_probability(&mut x.iter().copied(), &y),
        interval: (x.len().min(y.len()) > 1)
            .then(|| compute_percentile_interval(resampled.collect())),
    }
}

fn compute_percentile_interval(mut values: Vec<f64>) -> (f64, f64) {
    values.sort_by(f64::total_cmp);
    let tail = values.len() / 40;
    (values[tail], values[values.len() - 1 - tail])
}
