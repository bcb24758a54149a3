//! The lifecycle of one worker process, and the message channel to it.
//!
//! `python/kronrl/worker/channel.py` describes the messages.

use std::{
    env,
    io::{self, BufReader, ErrorKind, Read, Write},
    net::Shutdown,
    os::{
        fd::OwnedFd,
        unix::{net::UnixStream, process::CommandExt},
    },
    path::PathBuf,
    process::{Child, Command},
    sync::OnceLock,
    time::Duration,
};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use super::request::{BOOT_SOURCE, WorkerRequest};
use crate::ops::libtorch_directory;

/// Separate from `env.timeout`, because imports from an uncached network file system can take
/// minutes.
const IMPORT_TIMEOUT: Duration = Duration::from_secs(300);
/// The time for a worker to close its environments, or to write its traceback.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(2);

static PREFERRED_INTERPRETER: OnceLock<PathBuf> = OnceLock::new();

/// Registers the interpreter that has loaded this library, so that workers use the same one.
pub fn set_preferred_interpreter(python: PathBuf) {
    let _ = PREFERRED_INTERPRETER.set(python);
}

/// The interpreter for workers. In order of priority: `KRONRL_PYTHON`, the interpreter that has
/// loaded this library, that of `VIRTUAL_ENV`, that of the virtual environment that contains
/// LibTorch, and `python3`.
pub fn find_interpreter() -> PathBuf {
    let read_variable =
        |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    // LibTorch is in <environment>/lib/python3.x/site-packages/torch/lib.
    let find_libtorch_interpreter = || {
        Some(libtorch_directory().ancestors().nth(5)?.join("bin/python"))
            .filter(|python| python.exists())
    };
    read_variable("KRONRL_PYTHON")
        .or_else(|| PREFERRED_INTERPRETER.get().cloned())
        .or_else(|| Some(read_variable("VIRTUAL_ENV")?.join("bin/python")))
        .or_else(find_libtorch_interpreter)
        .unwrap_or_else(|| "python3".into())
}

/// A worker's failure. The message completes the sentence "environment X ...".
#[derive(Debug, thiserror::Error)]
pub(in crate::env) enum WorkerError {
    /// Python or a required package is missing, or the library does not know the id.
    #[error("{0}")]
    Unavailable(String),
    #[error("{0}")]
    Failed(String),
}

/// A worker process, which is terminated when this value is dropped.
pub(super) struct WorkerProcess {
    child: Child,
    channel: BufReader<UnixStream>,
    crash_log_socket: UnixStream,
    timeout: Duration,
    buffer: Vec<u8>,
    is_reaped: bool,
}

impl WorkerProcess {
    /// Spawns a worker, and sends it `request`.
    pub fn start(request: &WorkerRequest) -> Result<Self, WorkerError> {
        let python = find_interpreter();
        let spawn = || -> io::Result<Self> {
            let ((channel, input), (crash_log_socket, output)) =
                (UnixStream::pair()?, UnixStream::pair()?);
            let mut command = Command::new(&python);
            command
                .args(["-c", BOOT_SOURCE])
                .stdin(OwnedFd::from(input))
                .stdout(OwnedFd::from(output));
            // Parallelism comes from the number of workers. They need no audio or pygame banner.
            for (name, value) in [
                ("OMP_NUM_THREADS", "1"),
                ("SDL_AUDIODRIVER", "dummy"),
                ("PYGAME_HIDE_SUPPORT_PROMPT", "1"),
            ] {
                command.env(name, env::var_os(name).unwrap_or(value.into()));
            }
            // A separate process group does not receive Ctrl-C, and can be killed with its
            // children.
            let child = command.process_group(0).spawn()?;
            Ok(Self {
                child,
                channel: BufReader::new(channel),
                crash_log_socket,
                timeout: IMPORT_TIMEOUT,
                buffer: Vec::new(),
                is_reaped: false,
            })
        };
        let mut process = spawn().map_err(|cause| {
            WorkerError::Unavailable(format!("needs Python, and {} cannot be started: {cause}\n  set KRONRL_PYTHON to a Python that has gymnasium", python.display()))
        })?;
        process.set_timeout(IMPORT_TIMEOUT)?;
        process
            .channel
            .get_mut()
            .write_all(&request.to_json_line())
            .map_err(|error| process.describe_failure(&error))?;
        Ok(process)
    }

    pub fn set_timeout(&mut self, timeout: Duration) -> Result<(), WorkerError> {
        self.timeout = timeout;
        let socket = self.channel.get_ref();
        socket
            .set_read_timeout(Some(timeout))
            .and_then(|()| socket.set_write_timeout(Some(timeout)))
            .map_err(|error| self.describe_failure(&error))
    }

    pub fn send(&mut self, tag: u8, payload: &[u8]) -> Result<(), WorkerError> {
        self.buffer.clear();
        self.buffer.push(tag);
        self.buffer.extend((payload.len() as u32).to_le_bytes());
        self.buffer.extend_from_slice(payload);
        self.channel
            .get_mut()
            .write_all(&self.buffer)
            .map_err(|error| self.describe_failure(&error))
    }

    /// Returns the payload of the next message, which must have `expected_tag`.
    pub fn receive(&mut self, expected_tag: u8) -> Result<&[u8], WorkerError> {
        let mut header = [0; 5];
        let result = self.channel.read_exact(&mut header).and_then(|()| {
            let [_, length @ ..] = header;
            self.buffer.resize(u32::from_le_bytes(length) as usize, 0);
            self.channel.read_exact(&mut self.buffer)
        });
        match (result, header[0]) {
            (Err(error), _) => Err(self.describe_failure(&error)),
            (_, tag) if tag == expected_tag => Ok(&self.buffer),
            (_, b'E') => Err(WorkerError::Failed(String::from_utf8_lossy(&self.buffer).into())),
            (_, b'U') => {
                Err(WorkerError::Unavailable(String::from_utf8_lossy(&self.buffer).into()))
            }
            (_, tag) => Err(WorkerError::Failed(format!(
                "sent a message with tag {:?} instead of {:?}",
                char::from(tag),
                char::from(expected_tag)
            ))),
        }
    }

    /// Terminates a worker whose channel failed with `error`, and describes the failure.
    fn describe_failure(&mut self, error: &io::Error) -> WorkerError {
        let is_timeout = matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut);
        if is_timeout && !self.is_reaped {
            let _ = kill_process(Pid::from_child(&self.child), Signal::USR1);
        }
        let (crash_log, status) =
            self.terminate(if is_timeout { SHUTDOWN_TIMEOUT / 8 } else { SHUTDOWN_TIMEOUT });
        let is_worker_frame = |line: &&str| line.trim_start().starts_with("File \"<");
        let trace: String = crash_log
            .lines()
            .filter(|line| {
                !is_worker_frame(line) && !line.is_empty() && !line.starts_with("Extension")
            })
            .map(|line| format!("\n{line}"))
            .collect();
        WorkerError::Failed(if is_timeout {
            format!(
                "timed out: no response within {} s (`env.timeout`){trace}",
                self.timeout.as_secs_f64()
            )
        } else {
            format!("exited unexpectedly ({status}){trace}")
        })
    }

    /// Waits up to `timeout` for the worker to exit, kills its process group, and returns its crash
    /// log and exit status.
    fn terminate(&mut self, timeout: Duration) -> (String, String) {
        let mut crash_log = Vec::new();
        if !std::mem::replace(&mut self.is_reaped, true) {
            // The socket closes when the worker exits.
            let _ = self.crash_log_socket.set_read_timeout(Some(timeout));
            let _ = (&self.crash_log_socket).take(1 << 16).read_to_end(&mut crash_log);
            // The child has not been reaped, so its process id cannot have been reused.
            let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
        }
        let status =
            self.child.wait().map_or_else(|error| error.to_string(), |status| status.to_string());
        (String::from_utf8_lossy(&crash_log).into(), status)
    }

    /// Closes the channel, which makes the worker close its environments and exit.
    pub fn close_channel(&self) {
        let _ = self.channel.get_ref().shutdown(Shutdown::Both);
    }
}

impl Drop for WorkerProcess {
    fn drop(&mut self) {
        self.close_channel();
        self.terminate(SHUTDOWN_TIMEOUT);
    }
}
