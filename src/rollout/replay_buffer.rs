//! A ring of a shard's latest rollouts, which the critic trains on again.
//!
//! A critic that sees each sample once lags behind the policy, and its errors are most of the noise in
//! the advantages. The rollouts are recent, so they count as the current policy's. They are stored
//! raw, so that each replay normalises them and recomputes their targets.

use rand::RngExt;
use serde::{Deserialize, Serialize};

use super::{RolloutBuffer, Trajectories};
use crate::{
    Result,
    archive::StateTensor,
    ops::{self, Matrix},
    random::Stream,
    spaces::Spaces,
};

/// Which entries of the ring are filled.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct ReplayCursor {
    pub rollout_count: usize,
    /// The entry of the oldest rollout.
    pub oldest: usize,
}

pub(crate) struct RolloutReplayBuffer {
    /// Each entry has the rows of a rollout's observations, in every column.
    entries: Trajectories,
    entry_rows: usize,
    capacity: usize,
    cursor: ReplayCursor,
    /// The first row that each slot is sampled from.
    first_rows: Matrix<u32>,
}

impl RolloutReplayBuffer {
    /// Allocates `capacity` rollouts of the size of `buffer`.
    pub fn new(spaces: &Spaces, buffer: &RolloutBuffer, capacity: usize) -> Result<Self> {
        let (backend, entry_rows) =
            (buffer.values.backend(), buffer.row_count() + buffer.slot_count());
        let unmasked = Spaces { masked: false, ..spaces.clone() };
        Ok(Self {
            entries: Trajectories::new(
                &unmasked,
                backend,
                capacity * entry_rows,
                capacity * entry_rows,
            )?,
            entry_rows,
            capacity,
            cursor: ReplayCursor::default(),
            first_rows: Matrix::zeros(backend, buffer.slot_count(), 1)?,
        })
    }

    /// Adds a rollout, in place of the oldest if the ring is full.
    pub fn push(&mut self, rollout: &Trajectories) -> Result<()> {
        let ReplayCursor { rollout_count, oldest } = &mut self.cursor;
        let offset = (*oldest + *rollout_count) % self.capacity * self.entry_rows;
        if *rollout_count < self.capacity {
            *rollout_count += 1;
        } else {
            *oldest = (*oldest + 1) % self.capacity;
        }
        self.entries.observations.copy_rows_from(offset, &rollout.observations, self.entry_rows)?;
        let mut columns = self.entries.list_columns_mut().into_iter().zip(rollout.list_columns());
        columns.try_for_each(|(own, other)| {
            ops::copy_rows(own.view_mut(), offset, other.view(), 0, other.shape().0)
        })
    }

    /// Overwrites `out`. Each slot's steps come from a random rollout of its own.
    pub fn sample_into(&mut self, out: &mut Trajectories, rng: &mut Stream) -> Result<()> {
        let ReplayCursor { rollout_count, oldest } = self.cursor;
        self.first_rows.view_mut().write_from_host(|first_rows| {
            for (slot, first_row) in first_rows.iter_mut().enumerate() {
                let entry = (oldest + rng.random_range(0..rollout_count)) % self.capacity;
                *first_row = (entry * self.entry_rows + slot) as u32;
            }
        })?;
        out.observations.gather_rows_from(
            self.entry_rows,
            &self.entries.observations,
            self.first_rows.view(),
        )?;
        let mut columns = out.list_columns_mut().into_iter().zip(self.entries.list_columns());
        columns.try_for_each(|(out, own)| {
            ops::gather_rows(out.view_mut(), own.view(), self.first_rows.view())
        })
    }

    pub fn cursor(&self) -> ReplayCursor {
        self.cursor
    }

    /// Returns false, and changes nothing, if the ring cannot have this cursor.
    pub fn set_cursor(&mut self, cursor: ReplayCursor) -> bool {
        let is_full = cursor.rollout_count == self.capacity && cursor.oldest < self.capacity;
        let is_valid = is_full || cursor.rollout_count < self.capacity && cursor.oldest == 0;
        if is_valid {
            self.cursor = cursor;
        }
        is_valid
    }

    /// The filled entries.
    pub fn list_state(&mut self) -> Vec<StateTensor<'_>> {
        self.entries.list_state(self.cursor.rollout_count * self.entry_rows)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::{
        ops::Backend,
        random::{Purpose, create_stream},
    };

    #[test]
    fn each_slot_is_sampled_whole_from_one_of_the_latest_rollouts() -> Result<()> {
        for backend in [Backend::Cpu, Backend::CpuLibTorch] {
            // Two steps of two slots. Each value is 100·time + 10·column + row.
            let spaces = Spaces::discrete(1, 2);
            let mut buffer = RolloutBuffer::new(&spaces, backend, 2, 2)?;
            let mut ring = RolloutReplayBuffer::new(&spaces, &buffer, 2)?;
            let encode =
                |time: usize, column: usize, row: usize| (100 * time + 10 * column + row) as f32;
            for time in 0..5 {
                let rollout = &mut buffer.trajectories;
                rollout
                    .observations
                    .values
                    .view_mut()
                    .upload(&[0, 1, 2, 3, 4, 5].map(|row| encode(time, 4, row)))?;
                for (index, column) in rollout.list_columns_mut().into_iter().enumerate() {
                    column.view_mut().upload(&[0, 1, 2, 3].map(|row| encode(time, index, row)))?;
                }
                ring.push(rollout)?;
            }

            let (mut rng, mut sampled_times) =
                (create_stream(0, Purpose::Shard, 0), BTreeSet::new());
            for _ in 0..50 {
                let sample = &mut buffer.trajectories;
                ring.sample_into(sample, &mut rng)?;
                let rewards = sample.rewards.to_vec()?;
                let times = [0, 1].map(|slot| rewards[slot] as usize / 100);
                for (index, column) in sample
                    .list_columns()
                    .into_iter()
                    .chain([&sample.observations.values])
                    .enumerate()
                {
                    let expected =
                        (0..column.shape().0).map(|row| encode(times[row % 2], index, row));
                    assert_eq!(column.to_vec()?, expected.collect::<Vec<_>>());
                }
                sampled_times.insert(times);
            }
            assert_eq!(sampled_times, BTreeSet::from([[3, 3], [3, 4], [4, 3], [4, 4]]));
        }
        Ok(())
    }
}
