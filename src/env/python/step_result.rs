//! Deserializes the result of a step or reset, in the layout of `step_buffer.py`.

use std::ops::Range;

use serde::Deserialize;

use crate::env::{Observations, Step};

/// An item of the JSON list that ends a message.
#[derive(Deserialize)]
#[serde(untagged)]
enum Annotation {
    /// An environment index, an info key and its value.
    Info(usize, String, f64),
    Violation {
        violation: String,
    },
}

/// Reads `message` into the rows `env_range` of `out`.
pub(crate) fn read_step_result(
    message: &[u8],
    env_range: Range<usize>,
    out: &mut Step,
) -> Result<(), &'static str> {
    StepReader { message, env_range, env_count: out.env_count() }
        .read_step(out)
        .ok_or("sent a step result that does not match its spaces")
}

struct StepReader<'a> {
    message: &'a [u8],
    env_range: Range<usize>,
    env_count: usize,
}

impl StepReader<'_> {
    fn read_step(&mut self, out: &mut Step) -> Option<()> {
        self.read_values(&mut out.rewards)?;
        for flags in [
            &mut out.terminated,
            &mut out.truncated,
            &mut out.life_lost,
            &mut out.is_autoreset_step,
            &mut out.masks,
        ] {
            let flags = self.select_rows(flags);
            let bytes = self.message.split_off(..flags.len())?;
            flags.iter_mut().zip(bytes).for_each(|(flag, byte)| *flag = *byte != 0);
        }
        self.read_observations(&mut out.observations)?;
        if self.select_rows(&mut out.truncated).contains(&true) {
            self.read_observations(&mut out.final_observations)?;
        }
        if !self.message.is_empty() {
            for annotation in serde_json::from_slice::<Vec<Annotation>>(self.message).ok()? {
                match annotation {
                    Annotation::Info(index, key, value) => {
                        out.info.push((self.env_range.start + index, key, value))
                    }
                    Annotation::Violation { violation } => out.contract_violations.push(violation),
                }
            }
        }
        Some(())
    }

    fn select_rows<'b, T>(&self, rows: &'b mut [T]) -> &'b mut [T] {
        let width = rows.len() / self.env_count;
        &mut rows[self.env_range.start * width..self.env_range.end * width]
    }

    fn read_values<T: bytemuck::Pod>(&mut self, rows: &mut [T]) -> Option<()> {
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(self.select_rows(rows));
        bytes.copy_from_slice(self.message.split_off(..bytes.len())?);
        Some(())
    }

    fn read_observations(&mut self, out: &mut Observations) -> Option<()> {
        self.read_values(&mut out.values)?;
        out.images.iter_mut().try_for_each(|pixels| self.read_values(pixels))
    }
}
