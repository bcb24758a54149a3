//! The checkpoint file, and the validation of settings on resume.

use std::{collections::BTreeMap, path::Path};

use serde::{Deserialize, Serialize};

use super::directory::CONFIG_FILE;
use crate::{
    Config, Result, Trainer,
    archive::{self, Archive},
    config::{Auto, KeyClass, Precision},
    error::require,
    train::TrainerCheckpoint,
};

const ARCHIVE_KIND: &str = "checkpoint";

/// The state of a run that is not part of its trainer.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct RunProgress {
    /// Training time, summed over all resumptions.
    #[serde(rename = "seconds")]
    pub train_seconds: f64,
    /// The length of the monitor file.
    pub monitor_bytes: u64,
    /// The run's step count at the last evaluation.
    #[serde(rename = "evaluated_at")]
    pub last_evaluation_step: u64,
    /// The environment steps that the last evaluation consumed.
    #[serde(rename = "evaluation_steps")]
    pub evaluation_step_count: u64,
    /// The mean return of the last evaluation.
    #[serde(rename = "evaluation")]
    pub evaluation_return: Option<f64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Checkpoint {
    /// The settings as TOML, because JSON cannot represent infinity.
    config: String,
    #[serde(rename = "ledger")]
    pub progress: RunProgress,
    pub trainer: TrainerCheckpoint,
}

impl Checkpoint {
    pub fn write(
        path: &Path,
        trainer: &mut Trainer,
        progress: RunProgress,
        include_env_state: bool,
    ) -> Result<()> {
        let (state, arrays) = trainer.save(include_env_state)?;
        archive::write(
            path,
            ARCHIVE_KIND,
            &Self { config: trainer.config().to_toml()?, progress, trainer: state },
            &arrays,
        )
    }

    /// Reads a checkpoint and checks that `config` is compatible with it. If `config.shards` is
    /// "auto", sets it to the stored value.
    pub fn read(path: &Path, config: &mut Config) -> Result<(Self, Archive)> {
        let (checkpoint, archive): (Self, _) = Archive::read(path, ARCHIVE_KIND)?;
        let mut saved_config = Config::from_toml(&checkpoint.config, "its settings")
            .map_err(|cause| archive.corruption_error(cause))?;
        if config.shards.explicit_value().is_none() {
            config.shards = saved_config.shards;
        }
        if archive.format() < 2 {
            let has_images = checkpoint.trainer.spaces().images().next().is_some();
            // A resume that was interrupted before its first save has already migrated `config`.
            [&mut *config, &mut saved_config]
                .into_iter()
                .for_each(|config| keep_format_1_behavior(config, has_images));
        }
        let saved_entries: BTreeMap<_, _> = saved_config.entries()?.into_iter().collect();
        for (key, value) in config.entries()? {
            require!(
                KeyClass::Resumable.contains(&key) || saved_entries[&key] == value,
                "`{key}` is {value} in {}, but the run was trained with {}\n  restore the value, or start a new run from this one with `kronrl train --init`",
                path.with_file_name(CONFIG_FILE).display(),
                saved_entries[&key]
            );
        }
        Ok((checkpoint, archive))
    }
}

/// Format 1 trained in `f32`, inverted factors at once, and ignored `critic.replays` with images, a
/// shared trunk or A3C.
fn keep_format_1_behavior(config: &mut Config, has_images: bool) {
    if config.precision == Precision::Auto {
        config.precision = Precision::F32;
    }
    if config.kfac.inversion_delay == Auto::Auto {
        config.kfac.inversion_delay = Auto::Given(0);
    }
    if has_images || config.shares_trunk() || config.a2c.asynchronous {
        config.critic.replays = 0;
    }
}
