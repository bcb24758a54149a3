//! The run directory: its file names, its creation and its lock.

use std::{
    fs::{self, File, TryLockError},
    io::ErrorKind,
    path::{Path, PathBuf},
};

use crate::{Config, Error, Policy, Result, archive::write_atomically};

/// The settings. A directory that contains this file is a run directory.
pub const CONFIG_FILE: &str = "config.toml";
/// The episode log.
pub const MONITOR_FILE: &str = "monitor.csv";
/// The latest checkpoint.
pub const CHECKPOINT_FILE: &str = "checkpoint.safetensors";
/// The policy with the highest evaluation return.
pub const BEST_POLICY_FILE: &str = "best.safetensors";

/// A run directory that this process has locked for writing.
#[derive(Debug)]
pub struct RunDirectory {
    path: PathBuf,
    /// The locked monitor file. The operating system releases the lock when the process exits.
    _lock: File,
}

impl RunDirectory {
    /// Initializes a run directory at `path`, which must be new or empty.
    ///
    /// On failure, removes the files that it created.
    pub fn create(path: &Path, config: &Config) -> Result<Self> {
        let config_text = config.to_toml()?;
        ensure_empty_directory(path)?;
        let existed = path.exists();
        fs::create_dir_all(path).map_err(Error::io("create", path))?;
        let monitor_path = path.join(MONITOR_FILE);
        // Exclusive creation resolves a race between processes that both found the directory empty.
        let creation_result =
            File::create_new(&monitor_path).map_err(Error::io("create", &monitor_path));
        let directory = creation_result.and_then(|_| {
            let directory = Self::lock(path)?;
            write_atomically(&path.join(CONFIG_FILE), config_text.as_bytes())
                .map(|()| directory)
                .inspect_err(|_| drop(fs::remove_file(&monitor_path)))
        });
        if directory.is_err() && !existed {
            let _ = fs::remove_dir(path);
        }
        directory
    }

    /// Locks an existing run directory. Fails if another process holds the lock.
    pub fn open(path: &Path) -> Result<Self> {
        fs::metadata(path).map_err(Error::io("open", path))?;
        if !path.join(CONFIG_FILE).is_file() {
            return Err(Error::file(
                path,
                format!("is not a run directory: it has no {CONFIG_FILE}"),
            ));
        }
        let directory = Self::lock(path)?;
        // A process that was killed during an atomic write leaves a hidden temporary file.
        let is_temporary_file = |name: &str| {
            [CONFIG_FILE, CHECKPOINT_FILE, BEST_POLICY_FILE, Policy::FILE_NAME].iter().any(|file| {
                name.strip_prefix(&format!(".{file}.")).is_some_and(|suffix| suffix.len() == 6)
            })
        };
        for entry in list_entries(path)?.iter().filter(|entry| {
            entry.file_name().is_some_and(|name| is_temporary_file(&name.to_string_lossy()))
        }) {
            fs::remove_file(entry).map_err(Error::io("remove", entry))?;
        }
        Ok(directory)
    }

    fn lock(path: &Path) -> Result<Self> {
        let monitor_path = path.join(MONITOR_FILE);
        let file = File::options()
            .append(true)
            .create(true)
            .open(&monitor_path)
            .map_err(Error::io("write", &monitor_path))?;
        match file.try_lock() {
            Ok(()) => Ok(Self { path: path.into(), _lock: file }),
            Err(TryLockError::WouldBlock) => {
                Err(Error::file(path, "is in use: another process is writing this run"))
            }
            Err(TryLockError::Error(cause)) => Err(Error::io("lock", &monitor_path)(cause)),
        }
    }

    /// The directory's path.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The path of the file `name` in the directory.
    pub fn join(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }
}

/// Fails if `path` exists and is not an empty directory.
pub fn ensure_empty_directory(path: &Path) -> Result<()> {
    if !path.exists() || list_entries(path)?.is_empty() {
        return Ok(());
    }
    let reason = if path.join(CONFIG_FILE).exists() {
        "already holds a run, which `kronrl resume` continues"
    } else {
        "is not empty"
    };
    Err(Error::file(path, format!("{reason}\n  choose another directory for a new run")))
}

/// Creates an empty directory under `parent`, named after `env.id`, `update` and `optimizer`.
pub fn create_unique_directory(parent: &Path, config: &Config) -> Result<PathBuf> {
    let task = config.env.id.rsplit([':', '/']).next().unwrap_or_default();
    let task: String = task
        .chars()
        .take(64)
        .map(|c| if c.is_alphanumeric() || c == '-' { c } else { '_' })
        .collect();
    fs::create_dir_all(parent).map_err(Error::io("create", parent))?;
    let mut suffix = 1_u64;
    loop {
        let path = parent.join(format!("{task}_{}_{}_{suffix}", config.update, config.optimizer));
        match fs::create_dir(&path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => suffix += 1,
            result => return result.map_err(Error::io("create", &path)).map(|()| path.clone()),
        }
    }
}

/// Returns `path` if it is a run directory, and otherwise those up to three levels below it.
pub fn find_runs(path: &Path) -> Result<Vec<PathBuf>> {
    fn search_directory(path: &Path, depth: usize) -> Result<Vec<PathBuf>> {
        if path.join(CONFIG_FILE).is_file() {
            return Ok(vec![path.into()]);
        }
        let subdirectories =
            list_entries(path)?.into_iter().filter(|entry| depth > 0 && entry.is_dir());
        Ok(subdirectories
            .map(|directory| search_directory(&directory, depth - 1))
            .collect::<Result<Vec<_>>>()?
            .concat())
    }
    let runs = search_directory(path, 3)?;
    if runs.is_empty() {
        Err(Error::file(path, format!("is not a run directory: it has no {CONFIG_FILE}")))
    } else {
        Ok(runs)
    }
}

/// The entries of the directory `path`, sorted by name.
pub(super) fn list_entries(path: &Path) -> Result<Vec<PathBuf>> {
    let read_entries =
        || fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>();
    let mut entries = read_entries().map_err(Error::io("open", path))?;
    entries.sort();
    Ok(entries)
}
