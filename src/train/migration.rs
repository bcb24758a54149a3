//! Converts the trainer state of a format-1 checkpoint to the current format.
//!
//! Format 1 keeps per-environment state in the header, names optimizer state by position, and packs
//! each replayed rollout into one row of `memory.{shard}`.

use serde::Deserialize;
use serde_json::value::RawValue;

use super::{
    Trainer,
    checkpoint::{ShardHeader, encode_env_json, name_shard},
};
use crate::{
    Result,
    archive::{Archive, Array},
    env::{Copies, Episode, Observations},
    kernels::EpisodeProgress,
    ops::{Element, Generator},
    random::Stream,
    rollout::ReplayCursor,
};

/// The kinds of a replayed step. The third is an episode's end.
const CONTINUES: f32 = 0.0;
const AUTORESET_STEP: f32 = 2.0;

#[derive(Deserialize)]
struct ShardState {
    #[serde(rename = "noise")]
    rng: Stream,
    #[serde(rename = "action_streams")]
    action_generators: Vec<Generator>,
    #[serde(rename = "under_way")]
    envs: Option<EnvSnapshot>,
    #[serde(default, rename = "remembered")]
    replay_rollout_count: usize,
}

#[derive(Deserialize)]
struct EnvSnapshot {
    env: serde_json::Value,
    observations: Observations,
    masks: Vec<bool>,
    episodes: Vec<Episode>,
    #[serde(rename = "discounted")]
    running_returns: Vec<f32>,
}

/// Adds one shard's tensors to an archive. Their shapes are checked when they are restored.
struct TensorWriter<'a> {
    archive: &'a mut Archive,
    prefix: String,
}

impl TensorWriter<'_> {
    fn add<T: Element>(&mut self, name: &str, rows: usize, values: &[T]) -> Result<()> {
        if !values.len().is_multiple_of(rows) {
            return Err(self
                .archive
                .corruption_error(format!("`{name}` does not match its settings")));
        }
        self.archive.insert(Array::new(
            format!("{}.{name}", self.prefix),
            (rows, values.len() / rows),
            values,
        ));
        Ok(())
    }
}

/// Rewrites the tensors of `archive` for `trainer`, and returns every shard's header.
pub(super) fn migrate_format_1(
    trainer: &mut Trainer,
    shards: &RawValue,
    archive: &mut Archive,
) -> Result<Vec<ShardHeader>> {
    for (position, tensor) in trainer.state.optimizer.list_state()?.iter().enumerate() {
        archive.rename(&format!("optimizer.{position}"), &tensor.name);
    }
    let shards: Vec<ShardState> =
        serde_json::from_str(shards.get()).map_err(|cause| archive.corruption_error(cause))?;
    let (config, value_count) =
        (&trainer.config, trainer.policy().spaces().flat_observation_size());
    let partitions = Copies { seed: 0, first: 0, count: config.env.n_envs }.split(shards.len());
    let headers = shards.into_iter().zip(partitions).enumerate().map(
        |(index, (shard, Copies { count: slot_count, .. }))| {
            let mut writer = TensorWriter { archive, prefix: name_shard(index) };
            writer.add("action_generators", slot_count, &shard.action_generators)?;
            if let Some(envs) = &shard.envs {
                migrate_envs(&mut writer, envs, slot_count)?;
            }
            let rollout_count = shard.replay_rollout_count;
            if rollout_count > 0 {
                let (row_count, entry_rows) =
                    (config.a2c.n_steps * slot_count, (config.a2c.n_steps + 1) * slot_count);
                let entry_size = entry_rows * value_count + 3 * row_count;
                let entries =
                    writer.archive.take(&format!("memory.{index}"), (rollout_count, entry_size))?;
                let entries: Vec<_> = entries
                    .chunks_exact(entry_size)
                    .map(|entry| entry.split_at(entry_rows * value_count))
                    .collect();
                migrate_replays(&mut writer, &entries, entry_rows)?;
            }
            Ok(ShardHeader {
                rng: shard.rng,
                has_env_state: shard.envs.is_some(),
                replay: ReplayCursor { rollout_count, oldest: 0 },
            })
        },
    );
    headers.collect()
}

fn migrate_envs(writer: &mut TensorWriter, envs: &EnvSnapshot, slot_count: usize) -> Result<()> {
    writer.archive.insert(encode_env_json(&writer.prefix, &envs.env));
    writer.add("observations.values", slot_count, &envs.observations.values)?;
    for (index, pixels) in envs.observations.images.iter().enumerate() {
        writer.add(&format!("observations.image.{index}"), slot_count, pixels)?;
    }
    writer.add::<u8>("observations.masks", slot_count, bytemuck::cast_slice(&envs.masks))?;
    let episodes = envs.episodes.iter().map(|episode| EpisodeProgress {
        total_reward: episode.total_reward,
        length: episode.length,
    });
    writer.add("episodes", slot_count, &episodes.collect::<Vec<_>>())?;
    writer.add("running_returns", slot_count, &envs.running_returns)
}

/// Each entry is a rollout's observations, and a reward, a kind and a final value for each step.
fn migrate_replays(
    writer: &mut TensorWriter,
    entries: &[(&[f32], &[f32])],
    entry_rows: usize,
) -> Result<()> {
    let rows = entries.len() * entry_rows;
    writer.add(
        "replay.values",
        rows,
        &entries.iter().map(|entry| entry.0).collect::<Vec<_>>().concat(),
    )?;
    let mut add_column = |name: &str, convert: fn([f32; 3]) -> f32| {
        let column = entries.iter().flat_map(|(_, steps)| {
            steps
                .as_chunks()
                .0
                .iter()
                .map(|step| convert(*step))
                .chain(std::iter::repeat(0.0))
                .take(entry_rows)
        });
        writer.add(&format!("replay.{name}"), rows, &column.collect::<Vec<_>>())
    };
    add_column("rewards", |[reward, ..]| reward)?;
    add_column("continuation", |[_, kind, _]| f32::from(kind == CONTINUES))?;
    add_column("truncation_values", |[.., value]| value)?;
    add_column("valid", |[_, kind, _]| f32::from(kind != AUTORESET_STEP))
}
