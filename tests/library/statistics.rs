//! Estimates and their intervals.

use kronrl::report::statistics::*;

use crate::common::sample_normal;

#[test]
fn estimates_match_known_values() {
    let scores = [100.0, 1.0, 2.0, 3.0, 4.0, 5.0, 9.0, -50.0, 6.0];
    assert_eq!(Bootstrap::new(9, 100, 0).estimate_interquartile_mean(&scores).value, 4.0);
    assert!(
        (estimate_improvement_probability(&[1.0, 3.0], &[1.0, 2.0, 4.0], 100).value - 2.5 / 6.0)
            .abs()
            < 1e-12
    );
    let (low, high) = estimate_mean(&[1.0, 2.0, 3.0]).interval.unwrap();
    assert!((low + 0.4841).abs() < 1e-4 && (high - 4.4841).abs() < 1e-4);
    assert_eq!(estimate_mean(&[1.0]).interval, None);
    assert_eq!(Bootstrap::new(1, 100, 0).estimate_interquartile_mean(&[1.0]).interval, None);
}

#[test]
fn bootstrap_intervals_have_about_95_percent_coverage() {
    let draw_sample = |key| sample_normal(30, key).into_iter().map(f64::from).collect::<Vec<_>>();
    let contains = |estimate: Estimate, true_value| {
        estimate.interval.is_some_and(|(low, high)| low <= true_value && true_value <= high)
    };
    let bootstrap = Bootstrap::new(30, 500, 0);
    let iqm_coverage = (0..400)
        .filter(|&key| contains(bootstrap.estimate_interquartile_mean(&draw_sample(key)), 0.0))
        .count();
    let improvement_coverage = (0..400)
        .filter(|&key| {
            contains(
                estimate_improvement_probability(&draw_sample(key), &draw_sample(key + 400), 500),
                0.5,
            )
        })
        .count();
    assert!(
        (360..=394).contains(&iqm_coverage) && (360..=394).contains(&improvement_coverage),
        "{iqm_coverage}, {improvement_coverage}"
    );
}
