//! Everything that a trainer carries from one update to the next, for checkpoints.
//!
//! The header holds counters, whose size does not grow with the number of environments. All else is in
//! named tensors: the policy's, `optimizer.{layer}.{role}` and `shard.{index}.{name}`.

use std::sync::Arc;

use rand::Rng;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

use super::{Timings, Trainer, migration, policy_optimizer::OptimizerCounters, shard::Shard};
use crate::{
    Config, Error, Result,
    archive::{Archive, Array, StateTensor},
    distributed::{ProcessGroup, RankCommand},
    env::{EnvFactory, EnvState, Spaces},
    kernels::AverageReward,
    policy::{Policy, PolicyMetadata},
    random::{Purpose, Stream, create_stream},
    rollout::{CollectorState, EpisodeStats, ReplayCursor},
};

/// The tensor that holds the JSON of [`VecEnv::save`](crate::env::VecEnv::save).
pub(super) const ENV_JSON: &str = "env_json";

/// A trainer, apart from its settings and its matrices.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct TrainerCheckpoint {
    pub steps: u64,
    policy: PolicyMetadata,
    #[serde(rename = "learner")]
    optimizer: OptimizerCounters,
    average_reward: Option<f64>,
    episodes: EpisodeStats,
    timings: Timings,
    /// A list of [`ShardHeader`], or of what format 1 has in its place.
    shards: Box<RawValue>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct ShardHeader {
    pub rng: Stream,
    /// Whether the environments and their episodes in progress were saved.
    pub has_env_state: bool,
    pub replay: ReplayCursor,
}

impl TrainerCheckpoint {
    pub fn spaces(&self) -> &Spaces {
        &self.policy.spec.spaces
    }
}

pub(super) fn name_shard(index: usize) -> String {
    format!("shard.{index}")
}

impl Trainer {
    /// The state between two updates. After an environment's failure, clear `includes_env_state`.
    pub(crate) fn save(
        &mut self,
        includes_env_state: bool,
    ) -> Result<(TrainerCheckpoint, Vec<Array>)> {
        self.state.optimizer.check_fault()?;
        self.ranks.broadcast_command(RankCommand::Save)?;
        let (headers, shard_arrays): (Vec<_>, Vec<_>) =
            self.gather_shard_checkpoints(includes_env_state)?.into_iter().unzip();
        let state = &mut self.state;
        let mut arrays = state.policy.read_arrays()?;
        for tensor in state.optimizer.list_state()? {
            arrays.push(tensor.save()?);
        }
        arrays.extend(shard_arrays.into_iter().flatten());
        let checkpoint = TrainerCheckpoint {
            steps: state.steps,
            policy: state.policy.read_metadata()?,
            optimizer: state.optimizer.read_counters()?,
            average_reward: state.read_average_reward()?,
            episodes: state.episodes.clone(),
            timings: state.timings,
            shards: to_raw_value(&headers).expect("headers are plain data"),
        };
        Ok((checkpoint, arrays))
    }

    /// The state of every rank's shards.
    pub(super) fn gather_shard_checkpoints(
        &mut self,
        includes_env_state: bool,
    ) -> Result<Vec<(ShardHeader, Vec<Array>)>> {
        let indices = self.list_local_shard_indices();
        let shards =
            self.workers.iter_mut().flat_map(|worker| &mut worker.group.shards).zip(indices);
        self.ranks.all_gather(
            shards
                .map(|(shard, index)| shard.save(&name_shard(index), includes_env_state))
                .collect::<Result<_>>()?,
        )
    }

    fn list_local_shard_indices(&self) -> Vec<usize> {
        self.ranks
            .select_local_shards((0..self.config.shards.explicit_value().unwrap_or(1)).collect())
    }

    /// The trainer that was saved, on whichever device `config` names.
    pub(crate) fn restore(
        config: Config,
        make_env: Option<Arc<EnvFactory>>,
        ranks: ProcessGroup,
        checkpoint: TrainerCheckpoint,
        mut archive: Archive,
    ) -> Result<Self> {
        // Environments that start new episodes must not repeat the run's first ones.
        let env_seed = create_stream(config.seed, Purpose::Restart, checkpoint.steps).next_u64();
        let mut trainer = Self::create_untrained(config, make_env, env_seed, ranks)?;
        trainer.restore_policy(checkpoint.policy, &mut archive)?;
        let headers: Vec<ShardHeader> = if archive.format() < 2 {
            migration::migrate_format_1(&mut trainer, &checkpoint.shards, &mut archive)?
        } else {
            serde_json::from_str(checkpoint.shards.get())
                .map_err(|cause| archive.corruption_error(cause))?
        };
        if Some(headers.len()) != trainer.config.shards.explicit_value() {
            return Err(archive.corruption_error("its shards do not match its settings"));
        }
        let headers = trainer.ranks.select_local_shards(headers.into_iter().enumerate().collect());
        for (shard, (index, header)) in
            trainer.workers.iter_mut().flat_map(|worker| &mut worker.group.shards).zip(headers)
        {
            shard.restore(&name_shard(index), header, &mut archive)?;
        }

        let state = &mut trainer.state;
        state.optimizer.restore(checkpoint.optimizer, |tensor| tensor.restore(&mut archive))?;
        let (is_initialized, estimate) =
            (checkpoint.average_reward.is_some().into(), checkpoint.average_reward.unwrap_or(0.0));
        state.average_reward.view_mut().upload(&[AverageReward { is_initialized, estimate }])?;
        (state.steps, state.episodes, state.timings) =
            (checkpoint.steps, checkpoint.episodes, checkpoint.timings);
        Ok(trainer)
    }

    fn restore_policy(&mut self, metadata: PolicyMetadata, archive: &mut Archive) -> Result<()> {
        let untrained = &mut self.state.policy;
        let mut policy = Policy::from_archive(metadata, archive, untrained.network.backend())?;
        if policy.spaces() != untrained.spaces() {
            return Err(Error::env(
                &policy.config.env.id,
                "no longer has the spaces that the run was trained on",
            ));
        }
        // The hidden units' noise may have been annealed since the start.
        untrained.network.set_noise_scale(policy.network.graph(), 1.0);
        if policy.network.graph() != untrained.network.graph() || policy.spec != untrained.spec {
            return Err(archive.corruption_error("its network does not match its settings"));
        }
        policy.network.set_precision(untrained.network.precision());
        *untrained = Policy { config: self.config.without_run_options(), ..policy };
        Ok(())
    }
}

impl Shard {
    fn save(
        &mut self,
        prefix: &str,
        includes_env_state: bool,
    ) -> Result<(ShardHeader, Vec<Array>)> {
        let replay = self.replay.as_ref().map(|replay| replay.ring.cursor()).unwrap_or_default();
        let rng = self.collector.rng.clone();
        let CollectorState { action_generators, env, episodes } =
            self.collector.get_state(&mut self.batch.rollout, includes_env_state);
        let (mut tensors, mut arrays, has_env_state) =
            (vec![action_generators], Vec::new(), !matches!(env, EnvState::Unavailable));
        match env {
            EnvState::Unavailable => {}
            EnvState::Tensors(env) => {
                tensors.extend(env.into_iter().map(|tensor| tensor.with_prefix("env")))
            }
            EnvState::Json(env) => arrays.push(encode_env_json(prefix, &env)),
        }
        tensors.extend(episodes.into_iter().filter(|_| has_env_state));
        tensors.extend(
            self.replay
                .iter_mut()
                .flat_map(|replay| replay.ring.list_state())
                .map(|tensor| tensor.with_prefix("replay")),
        );
        for tensor in tensors {
            arrays.push(tensor.with_prefix(prefix).save()?);
        }
        Ok((ShardHeader { rng, has_env_state, replay }, arrays))
    }

    fn restore(&mut self, prefix: &str, header: ShardHeader, archive: &mut Archive) -> Result<()> {
        self.collector.rng = header.rng;
        let env_json = archive
            .take_optional_bytes(&format!("{prefix}.{ENV_JSON}"))
            .filter(|_| header.has_env_state);
        if let Some(bytes) = &env_json {
            self.collector.env.restore_json(
                serde_json::from_slice(bytes).map_err(|cause| archive.corruption_error(cause))?,
            )?;
        }
        let needs_env_tensors = header.has_env_state && env_json.is_none();
        let CollectorState { action_generators, env, episodes } =
            self.collector.get_state(&mut self.batch.rollout, needs_env_tensors);
        let mut tensors: Vec<StateTensor> = vec![action_generators];
        match env {
            EnvState::Tensors(env) => {
                tensors.extend(env.into_iter().map(|tensor| tensor.with_prefix("env")))
            }
            _ if needs_env_tensors => {
                return Err(archive
                    .corruption_error("its environments' state does not match the environment"));
            }
            _ => {}
        }
        tensors.extend(episodes.into_iter().filter(|_| header.has_env_state));
        if let Some(replay) = self.replay.as_mut().filter(|_| header.replay.rollout_count > 0) {
            if !replay.ring.set_cursor(header.replay) {
                return Err(
                    archive.corruption_error("its replay buffer does not match its settings")
                );
            }
            tensors.extend(
                replay.ring.list_state().into_iter().map(|tensor| tensor.with_prefix("replay")),
            );
        }
        tensors.into_iter().try_for_each(|tensor| tensor.with_prefix(prefix).restore(archive))
    }
}

pub(super) fn encode_env_json(prefix: &str, state: &serde_json::Value) -> Array {
    let bytes = state.to_string().into_bytes();
    Array::new(format!("{prefix}.{ENV_JSON}"), (1, bytes.len()), &bytes)
}
