//! TensorBoard event files: scalars, the settings as text, and hyperparameters.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
};

use protobuf::{Message, well_known_types::Value as Parameter};
use tensorboard_proto::{
    event::{Event, SessionLog_SessionStatus},
    plugin_hparams::HParamsPluginData,
    summary::Summary_Value,
    types::DataType,
};
use tensorboard_rs::{record_writer::RecordWriter, summary::scalar};

use super::{directory::list_entries, get_unix_time};
use crate::{Config, Error, Result};

const FILE_PREFIX: &str = "events.out.tfevents.";

/// The event files in `directory`, oldest first.
fn list_event_files(directory: &Path) -> Result<Vec<PathBuf>> {
    let mut files = list_entries(directory)?;
    files.retain(|path| {
        path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(FILE_PREFIX))
    });
    Ok(files)
}

/// Writes the event file of one process.
#[derive(Debug)]
pub(super) struct EventWriter {
    path: PathBuf,
    file: File,
}

impl EventWriter {
    /// Creates a new event file, and invalidates the events of earlier files from `first_step` on.
    pub fn create(directory: &Path, first_step: u64) -> Result<Self> {
        // TensorBoard reads files in name order, so the name starts with a counter, not the time.
        let path = directory.join(format!(
            "{FILE_PREFIX}{:06}.{}.kronrl",
            list_event_files(directory)?.len(),
            get_unix_time() as u64
        ));
        let mut writer =
            Self { file: File::create_new(&path).map_err(Error::io("create", &path))?, path };
        writer.write(0, |event| event.set_file_version("brain.Event:2".into()))?;
        writer.write(first_step, |event| {
            event.mut_session_log().set_status(SessionLog_SessionStatus::START)
        })?;
        Ok(writer)
    }

    pub fn write_scalars(&mut self, step: u64, scalars: &[(String, f64)]) -> Result<()> {
        let values = scalars
            .iter()
            .flat_map(|(tag, value)| scalar(tag, *value as f32).take_value().into_vec());
        self.write(step, |event| event.mut_summary().set_value(values.collect()))
    }

    /// Writes the settings for the Text and HParams tabs.
    pub fn write_settings(&mut self, step: u64, config: &Config) -> Result<()> {
        // Indentation makes a code block, so the text is not interpreted as Markdown.
        let block: String = config.to_toml()?.lines().map(|line| format!("    {line}\n")).collect();
        let mut text = create_plugin_value("config", "text", Vec::new());
        text.mut_tensor().set_dtype(DataType::DT_STRING);
        text.mut_tensor().mut_string_val().push(block.into_bytes());

        let mut data = HParamsPluginData::new();
        let active_keys = config.active_keys(None);
        for (key, value) in
            config.entries()?.into_iter().filter(|(key, _)| active_keys.contains(key))
        {
            let mut parameter = Parameter::new();
            match value {
                toml::Value::Boolean(flag) => parameter.set_bool_value(flag),
                toml::Value::Integer(number) => parameter.set_number_value(number as f64),
                toml::Value::Float(number) if number.is_finite() => {
                    parameter.set_number_value(number)
                }
                toml::Value::String(text) => parameter.set_string_value(text),
                other => parameter.set_string_value(other.to_string()),
            }
            data.mut_session_start_info().mut_hparams().insert(key, parameter);
        }
        let data = data.write_to_bytes().map_err(|cause| Error::file(&self.path, cause))?;
        let hparams = create_plugin_value("_hparams_/session_start_info", "hparams", data);
        self.write(step, |event| event.mut_summary().set_value(vec![text, hparams].into()))
    }

    pub fn sync(&mut self) -> Result<()> {
        self.file.sync_data().map_err(Error::io("write", &self.path))
    }

    /// Writes one event in a single call, so that readers see it at once and a kill cannot split
    /// it.
    fn write(&mut self, step: u64, populate: impl FnOnce(&mut Event)) -> Result<()> {
        let mut event = Event::new();
        event.set_wall_time(get_unix_time());
        event.set_step(step as i64);
        populate(&mut event);
        let mut write = || -> io::Result<()> {
            let mut record = Vec::new();
            RecordWriter::new(&mut record).write(&event.write_to_bytes()?)?;
            self.file.write_all(&record)
        };
        write().map_err(Error::io("write", &self.path))
    }
}

fn create_plugin_value(tag: &str, plugin: &str, content: Vec<u8>) -> Summary_Value {
    let mut value = Summary_Value::new();
    value.set_tag(tag.into());
    value.mut_metadata().mut_plugin_data().set_plugin_name(plugin.into());
    value.mut_metadata().mut_plugin_data().set_content(content);
    value
}

/// The steps at which a run logged all of `tags`, with their values, as TensorBoard shows them.
///
/// A file is read up to its first incomplete record, so a live or killed run can be read.
pub fn read_scalars<const N: usize>(
    directory: &Path,
    tags: [&str; N],
) -> Result<Vec<(u64, [f64; N])>> {
    let mut points: Vec<(u64, [f64; N])> = Vec::new();
    for path in list_event_files(directory)? {
        let bytes = fs::read(&path).map_err(Error::io("read", &path))?;
        let mut remaining = &bytes[..];
        while let Some(event) = read_next_event(&mut remaining) {
            let step = event.get_step() as u64;
            if event.get_session_log().get_status() == SessionLog_SessionStatus::START {
                points.retain(|(point_step, _)| *point_step < step);
            }
            let values = event.get_summary().get_value();
            let tag_values = tags.map(|tag| {
                values
                    .iter()
                    .find(|value| value.get_tag() == tag)
                    .map(|value| f64::from(value.get_simple_value()))
            });
            if tag_values.iter().all(|value| value.is_some_and(f64::is_finite)) {
                points.push((step, tag_values.map(Option::unwrap_or_default)));
            }
        }
    }
    Ok(points)
}

/// A record is a length, its checksum, the event and the event's checksum.
fn read_next_event(bytes: &mut &[u8]) -> Option<Event> {
    let length = u64::from_le_bytes(*bytes.split_off(..12)?.first_chunk()?);
    let event = bytes.split_off(..usize::try_from(length).ok()?)?;
    bytes.split_off(..4)?;
    Event::parse_from_bytes(event).ok()
}
