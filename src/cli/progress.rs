//! Progress output: a bar on a terminal, and plain lines otherwise.

use std::time::{Duration, Instant};

use indicatif::{HumanDuration, MultiProgress, ProgressBar, ProgressStyle};

use super::output::{format_count, print_status};
use crate::Trainer;

const BAR_INTERVAL: Duration = Duration::from_millis(100);
/// The interval between lines grows from the minimum to the maximum, to keep long logs short.
const MIN_LINE_INTERVAL: Duration = Duration::from_secs(1);
const MAX_LINE_INTERVAL: Duration = Duration::from_secs(60);

pub struct ProgressReporter {
    bar: ProgressBar,
    label: String,
    /// When this process started training, and the run's step count at that time.
    start_time: Instant,
    start_steps: u64,
    /// When to report next, relative to `start_time`.
    next_report_time: Duration,
}

impl ProgressReporter {
    pub fn new(bars: &MultiProgress, label: &str, trainer: &Trainer) -> Self {
        let style = ProgressStyle::with_template("{prefix}{wide_bar} {msg}")
            .expect("the template is valid");
        let bar = bars.add(
            ProgressBar::new(trainer.config().total_timesteps)
                .with_style(style)
                .with_prefix(label.to_owned()),
        );
        Self {
            bar,
            label: label.into(),
            start_time: Instant::now(),
            start_steps: trainer.steps(),
            next_report_time: BAR_INTERVAL,
        }
    }

    pub fn update(&mut self, trainer: &Trainer) {
        let elapsed = self.start_time.elapsed();
        if elapsed < self.next_report_time && !trainer.is_finished() {
            return;
        }
        let (steps, total_steps) = (trainer.steps(), trainer.config().total_timesteps);
        let steps_per_second = (steps - self.start_steps) as f64 / elapsed.as_secs_f64();
        let remaining_time = Duration::try_from_secs_f64(
            total_steps.saturating_sub(steps) as f64 / steps_per_second,
        )
        .unwrap_or_default();
        let status = format!(
            "{}/{} steps, return {}, {} steps/s, {:#} left",
            format_count(steps as f64),
            format_count(total_steps as f64),
            trainer.episodes().mean_return().map_or("-".into(), |mean| format!("{mean:.1}")),
            format_count(steps_per_second),
            HumanDuration(remaining_time)
        );
        if self.bar.is_hidden() {
            print_status(format!("{}{status}", self.label));
            self.next_report_time =
                elapsed + (elapsed / 4).clamp(MIN_LINE_INTERVAL, MAX_LINE_INTERVAL);
        } else {
            self.bar.set_position(steps);
            self.bar.set_message(status);
            self.next_report_time = elapsed + BAR_INTERVAL;
        }
    }
}

impl Drop for ProgressReporter {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
