//! `monitor.csv`: a line for each episode, in Stable-Baselines3's format.

use std::{
    fs::File,
    io::{self, BufWriter, Write},
    path::{Path, PathBuf},
};

use super::get_unix_time;
use crate::{Error, Result, config, env::Episode};

#[derive(Debug)]
pub(super) struct Monitor {
    path: PathBuf,
    file: BufWriter<File>,
    info_keys: Vec<String>,
}

impl Monitor {
    /// Opens the file, and truncates it to `length` bytes.
    pub fn open(path: &Path, env: &config::Env, length: u64) -> Result<Self> {
        let file = File::options().append(true).open(path).map_err(Error::io("write", path))?;
        let file_length = file.metadata().map_err(Error::io("read", path))?.len();
        // A file that was removed or truncated after the checkpoint must not be padded.
        let length = length.min(file_length);
        file.set_len(length).map_err(Error::io("write", path))?;
        let mut monitor = Self {
            path: path.into(),
            file: BufWriter::with_capacity(1 << 16, file),
            info_keys: env.info_keys.clone(),
        };
        if length == 0 {
            monitor.write_header(&env.id).map_err(Error::io("write", path))?;
        }
        Ok(monitor)
    }

    fn write_header(&mut self, env_id: &str) -> io::Result<()> {
        // A comma in the id would start a new cell in a spreadsheet.
        let env_id = serde_json::to_string(env_id)?.replace(',', "\\u002c");
        writeln!(self.file, "#{{\"t_start\": {}, \"env_id\": {env_id}}}", get_unix_time())?;
        // A spreadsheet would evaluate a key that starts like a formula.
        let escape_formula = |key: &String| {
            if key.starts_with(['=', '+', '-', '@', '\t', '\r']) {
                format!("'{key}")
            } else {
                key.clone()
            }
        };
        let mut header = csv::Writer::from_writer(&mut self.file);
        header.write_record(
            ["r", "l", "t"]
                .map(String::from)
                .into_iter()
                .chain(self.info_keys.iter().map(escape_formula)),
        )?;
        header.flush()
    }

    /// Appends `episodes`, which finished after `seconds` of training.
    pub fn write(&mut self, episodes: &[Episode], seconds: f64) -> Result<()> {
        let mut write_rows = || -> io::Result<()> {
            let seconds = if episodes.is_empty() { String::new() } else { format!("{seconds:.6}") };
            for episode in episodes {
                write!(self.file, "{:?},{},{seconds}", episode.total_reward, episode.length)?;
                for key in &self.info_keys {
                    write!(
                        self.file,
                        ",{}",
                        episode.info(key).map(|value| value.to_string()).unwrap_or_default()
                    )?;
                }
                self.file.write_all(b"\n")?;
            }
            Ok(())
        };
        write_rows().map_err(Error::io("write", &self.path))
    }

    pub fn flush(&mut self) -> Result<()> {
        self.file.flush().map_err(Error::io("write", &self.path))
    }

    /// Flushes the file to disk, and returns its length.
    pub fn sync(&mut self) -> Result<u64> {
        self.flush()?;
        let file = self.file.get_ref();
        file.sync_data()
            .and_then(|()| Ok(file.metadata()?.len()))
            .map_err(Error::io("write", &self.path))
    }
}
