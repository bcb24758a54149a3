"""The worker's connection to kronrl, and its error reporting.

A message is a tag byte, a 32-bit length and a payload. Messages use the socket inherited as
standard input. The socket inherited as standard output is the crash log: it carries only the
traceback of a crash or a hang. An exception is sent with the tag `U` if the environment is
unavailable (an unknown id or a missing package), and otherwise with the tag `E`.
"""

import contextlib
import faulthandler
import fcntl
import os
import shlex
import signal
import socket
import struct
import sys
import traceback
from types import TracebackType

HEADER = struct.Struct("<cI")

PIP_PACKAGE_BY_MODULE = {
    "gymnasium": "gymnasium",
    "mujoco": "gymnasium[mujoco]",
    "imageio": "gymnasium[mujoco]",
    "Box2D": "gymnasium[box2d]",
    "pygame": "gymnasium[classic-control]",
    "ale_py": "ale-py",
    "envpool": "envpool",
}


class EnvContractError(ValueError):
    """An error reported without a traceback. Its message completes "environment X ..."."""


class UnknownEnvError(EnvContractError):
    """The library has no environment with the requested id."""


class Channel:
    """Redirects standard input and output, so that an environment cannot corrupt the protocol."""

    def __init__(self) -> None:
        self.socket = socket.socket(fileno=os.dup(0))
        self.reader = self.socket.makefile("rb")
        crash_log_fd = os.dup(1)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        sys.stdout = sys.stderr
        faulthandler.enable(crash_log_fd)
        faulthandler.register(signal.SIGUSR1, crash_log_fd, all_threads=False)
        # When kronrl exits, this socket closes, and the kernel then sends the whole process group
        # a fatal SIGIO. That terminates even a worker that is blocked in native code.
        fcntl.fcntl(crash_log_fd, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(crash_log_fd, fcntl.F_SETFL, os.O_ASYNC)

    def receive(self) -> tuple[bytes, bytes]:
        """Returns the next tag and payload. The tag is empty once kronrl has closed the socket."""
        header = self.reader.read(HEADER.size)
        if len(header) < HEADER.size:
            return b"", b""
        tag, length = HEADER.unpack(header)
        return tag, self.reader.read(length)

    def send(self, tag: bytes, *chunks: bytes | bytearray) -> None:
        self.socket.sendall(b"".join([HEADER.pack(tag, sum(map(len, chunks))), *chunks]))

    def report_exception(
        self, _type: type[BaseException], error: BaseException, _traceback: TracebackType | None
    ) -> None:
        """Sends an uncaught exception to kronrl. Installed as `sys.excepthook`."""
        is_unavailable = isinstance(error, UnknownEnvError) or find_missing_module(error)
        tag = b"U" if is_unavailable else b"E"
        with contextlib.suppress(ConnectionError):
            self.send(tag, describe_failure(error).encode(errors="replace"))


def find_missing_module(error: BaseException) -> str | None:
    """Returns the key of `PIP_PACKAGE_BY_MODULE` whose failed import caused `error`, if any."""
    for cause in (error, error.__cause__, error.__context__):
        if isinstance(cause, ModuleNotFoundError) and cause.name in PIP_PACKAGE_BY_MODULE:
            return cause.name
    return None


def describe_failure(error: BaseException) -> str:
    """Formats `error` to complete the sentence "environment X ..."."""
    if isinstance(error, EnvContractError):
        return str(error)
    if module := find_missing_module(error):
        command = shlex.join(
            [sys.executable, "-m", "pip", "install", PIP_PACKAGE_BY_MODULE[module]]
        )
        return f"needs the Python package `{module}`\n  install it with: {command}"
    summary = "".join(traceback.format_exception_only(error)).strip()
    frames = traceback.extract_tb(error.__traceback__)
    user_frames = [frame for frame in frames if not frame.filename.startswith("<")]
    trace = "".join(traceback.format_list(user_frames or frames)).rstrip()
    return f"raised {summary}\nTraceback (most recent call last):\n{trace}"
