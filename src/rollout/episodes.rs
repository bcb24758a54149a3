//! Episodes in raw reward: counted on the backend, and read once for each rollout.

use std::{collections::VecDeque, ops::Range};

use serde::{Deserialize, Serialize};

use crate::{
    Result,
    env::{Episode, EpisodeInfo, EpisodeSummary},
    kernels::{self, EpisodeProgress, Transition},
    ops::{self, Backend, Domain, HostMirror, Matrix, View},
};

/// How many episodes the running means cover.
const WINDOW_SIZE: usize = 100;
/// Lengths are scanned in blocks of this many, most of which hold no finished episode.
const SCAN_BLOCK_SIZE: usize = 32;

/// Each slot's current episode, and dense columns of those that finished, by the row of their last step.
pub(super) struct EpisodeTracker {
    pub progress: Matrix<EpisodeProgress>,
    finished_returns: Matrix<f64>,
    finished_lengths: Matrix<u32>,
    return_mirror: HostMirror<f64>,
    length_mirror: HostMirror<u32>,
    /// In the order of their steps.
    pub infos: Vec<EpisodeInfo>,
}

impl EpisodeTracker {
    pub fn new(backend: Backend, slot_count: usize, rows: usize) -> Result<Self> {
        Ok(Self {
            progress: Matrix::zeros(backend, slot_count, 1)?,
            finished_returns: Matrix::zeros(backend, rows, 1)?,
            finished_lengths: Matrix::zeros(backend, rows, 1)?,
            return_mirror: HostMirror::new(backend, rows)?,
            length_mirror: HostMirror::new(backend, rows)?,
            infos: Vec::new(),
        })
    }

    pub fn track_step(&mut self, rows: Range<usize>, transitions: View<Transition>) -> Result<()> {
        let (returns, lengths) = (
            self.finished_returns.rows_mut(rows.clone()),
            self.finished_lengths.rows_mut(rows.clone()),
        );
        ops::launch(
            Domain::Rows(rows.len()),
            kernels::track_episode,
            (self.progress.view_mut(), returns, lengths, transitions),
        )
    }

    /// Starts to copy these rows to the host.
    pub fn start_reading(&mut self, rows: Range<usize>) -> Result<()> {
        self.length_mirror.start(self.finished_lengths.rows(rows.clone()))?;
        self.return_mirror.start(self.finished_returns.rows(rows))
    }

    /// Waits for the rows that were started, and passes each finished episode to `visit`, with its
    /// row's offset among them. `visit` is to set `ended_at`.
    pub fn finish_reading(
        &mut self,
        rows: Range<usize>,
        mut visit: impl FnMut(usize, Episode),
    ) -> Result<()> {
        let lengths = self.length_mirror.finish(self.finished_lengths.rows(rows.clone()))?;
        let returns = self.return_mirror.finish(self.finished_returns.rows(rows.clone()))?;
        let mut infos: Vec<_> =
            self.infos.extract_if(.., |info| rows.contains(&info.row)).collect();
        infos.sort_by_key(|info| info.row);
        let mut infos = infos.into_iter().peekable();
        let blocks = lengths.chunks(SCAN_BLOCK_SIZE).enumerate();
        for (block_index, block) in
            blocks.filter(|(_, block)| block.iter().fold(0, |any, length| any | length) != 0)
        {
            for (offset, &length) in
                (block_index * SCAN_BLOCK_SIZE..).zip(block).filter(|(_, length)| **length != 0)
            {
                let mut episode = Episode::new(
                    EpisodeProgress { total_reward: returns[offset], length: length.into() },
                    0,
                );
                while let Some(info) = infos.next_if(|info| info.row <= rows.start + offset) {
                    episode.info.extend(
                        (info.row == rows.start + offset).then_some((info.key, info.value)),
                    );
                }
                visit(offset, episode);
            }
        }
        Ok(())
    }
}

/// The finished episodes of a run.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct EpisodeStats {
    count: u64,
    recent: VecDeque<Episode>,
    #[serde(skip)]
    latest: Vec<Episode>,
}

impl EpisodeStats {
    /// How many have finished.
    pub fn count(&self) -> u64 {
        self.count
    }

    /// Those that finished in the last update, by step and then by environment.
    pub fn latest(&self) -> &[Episode] {
        &self.latest
    }

    /// The last 100.
    pub fn recent(&self) -> impl Iterator<Item = &Episode> {
        self.recent.iter()
    }

    /// The means over the last 100, unless none has finished.
    pub fn summarize(&self) -> Option<EpisodeSummary> {
        (!self.recent.is_empty()).then(|| EpisodeSummary::new(&self.recent))
    }

    /// The mean return of the last 100.
    pub fn mean_return(&self) -> Option<f64> {
        self.summarize().map(|summary| summary.mean_return)
    }

    pub(crate) fn clear_latest(&mut self) {
        self.latest.clear();
    }

    /// Adds one rollout's episodes, shard by shard.
    pub(crate) fn record(&mut self, mut episodes: Vec<Episode>) {
        episodes.sort_by_key(|episode| episode.ended_at);
        self.count = self.count.saturating_add(episodes.len() as u64);
        self.recent.extend(episodes[episodes.len().saturating_sub(WINDOW_SIZE)..].iter().cloned());
        self.recent.drain(..self.recent.len().saturating_sub(WINDOW_SIZE));
        self.latest.append(&mut episodes);
    }
}
