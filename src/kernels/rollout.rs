//! What a rollout records about each step of each slot.

use bytemuck::{Pod, Zeroable};

use super::{Input, Output, to_indicator};

/// A row index that stands for no row.
pub const NO_ROW: u32 = 0xffff_ffff;

/// The outcome of one step of one slot, apart from observations. Flags are 0 or 1.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Transition {
    /// The raw reward.
    pub reward: f64,
    /// The logged episode ended.
    pub is_done: u8,
    /// The value of the final observation replaces the rest of the return.
    pub needs_bootstrap: u8,
    pub is_life_lost: u8,
    pub is_autoreset_step: u8,
    pub padding: u32,
}

/// The totals of an episode so far.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct EpisodeProgress {
    pub total_reward: f64,
    pub length: u64,
}

impl EpisodeProgress {
    /// Counts one step. Returns the episode if that ended it, and otherwise one of length zero.
    #[inline(always)]
    pub fn count_step(&mut self, transition: Transition) -> EpisodeProgress {
        let empty = EpisodeProgress { total_reward: 0.0, length: 0 };
        if transition.is_autoreset_step != 0 {
            return empty;
        }
        let total_reward = self.total_reward + transition.reward;
        let counted = EpisodeProgress { total_reward, length: self.length.saturating_add(1) };
        *self = if transition.is_done != 0 { empty } else { counted };
        if transition.is_done != 0 { counted } else { empty }
    }
}

/// `finished_lengths` is zero unless the slot's episode ended.
#[inline(always)]
pub fn track_episode(
    slot: usize,
    progress: Output<EpisodeProgress>,
    finished_returns: Output<f64>,
    finished_lengths: Output<u32>,
    transitions: Input<Transition>,
) {
    let mut episode = progress.get(slot, 0);
    let finished = episode.count_step(transitions.get(slot, 0));
    progress.set(slot, 0, episode);
    finished_returns.set(slot, 0, finished.total_reward);
    finished_lengths.set(slot, 0, finished.length.min(0xffff_ffff) as u32);
}

/// The reward that learning sees.
#[inline(always)]
fn clip_reward(reward: f64, is_clipped: bool) -> f32 {
    if is_clipped && reward != 0.0 {
        if reward > 0.0 { 1.0_f32 } else { -1.0_f32 }
    } else {
        reward as f32
    }
}

/// Writes one row of the rollout buffer, and extends the slot's running return, discounted by `horizon`.
#[inline(always)]
pub fn record_transition(
    slot: usize,
    rewards: Output<f32>,
    continuation: Output<f32>,
    valid: Output<f32>,
    needs_bootstrap: Output<u8>,
    discounted_returns: Output<f32>,
    running_returns: Output<f32>,
    transitions: Input<Transition>,
    horizon: f32,
    is_clipped: bool,
) {
    let transition = transitions.get(slot, 0);
    let reward = clip_reward(transition.reward, is_clipped);
    let continues =
        transition.is_done | transition.is_life_lost | transition.is_autoreset_step == 0;
    let discounted_return =
        (horizon * running_returns.get(slot, 0) + reward).clamp(f32::MIN, f32::MAX);
    rewards.set(slot, 0, reward);
    continuation.set(slot, 0, to_indicator(continues));
    valid.set(slot, 0, to_indicator(transition.is_autoreset_step == 0));
    needs_bootstrap.set(slot, 0, transition.needs_bootstrap);
    discounted_returns.set(slot, 0, discounted_return);
    running_returns.set(slot, 0, if continues { discounted_return } else { 0.0 });
}

/// Adds a reward from beyond the rollout to its last step, if that step's episode is still running.
pub fn extend_last_step(
    slot: usize,
    rewards: Output<f32>,
    continuation: Output<f32>,
    running_returns: Output<f32>,
    transitions: Input<Transition>,
    discount: f32,
    is_clipped: bool,
) {
    let transition = transitions.get(slot, 0);
    if continuation.get(slot, 0) != 0.0 {
        rewards.set(
            slot,
            0,
            rewards.get(slot, 0) + discount * clip_reward(transition.reward, is_clipped),
        );
    }
    if transition.is_done | transition.is_life_lost != 0 {
        continuation.set(slot, 0, 0.0);
        running_returns.set(slot, 0, 0.0);
    }
}

/// Writes the row of the slot's k-th truncation, or `NO_ROW`, to row k·slot_count + slot of `indices`.
pub fn list_truncations(
    slot: usize,
    indices: Output<u32>,
    needs_bootstrap: Input<u8>,
    slot_count: u32,
) {
    let mut next = slot;
    for row in (slot..needs_bootstrap.rows()).step_by(slot_count as usize) {
        if needs_bootstrap.get(row, 0) != 0 && next < indices.rows() {
            indices.set(next, 0, row as u32);
            next += slot_count as usize;
        }
    }
    for unused in (next..indices.rows()).step_by(slot_count as usize) {
        indices.set(unused, 0, NO_ROW);
    }
}
