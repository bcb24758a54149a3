"""Helpers that run the built program, and a temporary working directory for every test."""

import json
import os
import subprocess
import time
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release/kronrl"
ENVS = f"gym:{Path(__file__).with_name('envs.py')}"
MODES = [
    (update, optimizer) for update in ("backprop", "coagent") for optimizer in ("kfac", "rmsprop")
]


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)


def build_command(*args, **settings):
    """Keyword arguments are settings, with two underscores for a dot."""
    flags = [f"--set={key.replace('__', '.')}={value}" for key, value in settings.items()]
    return [str(arg) for arg in (PROGRAM, *args, *flags)]


def run_program(*args, **settings):
    return subprocess.run(
        build_command(*args, **settings), capture_output=True, text=True, timeout=300
    )


def run_expecting_success(*args, **settings):
    result = run_program(*args, **settings)
    assert result.returncode == 0, result.stderr
    return result.stdout


def run_json(*args, **settings):
    return json.loads(run_expecting_success(*args, "--json", **settings).splitlines()[-1])


def run_expecting_error(*args, **settings):
    """Runs a command that must fail without a panic, and returns its standard error."""
    result = run_program(*args, **settings)
    assert result.returncode in (1, 2), result.stderr
    assert "error" in result.stderr and "panicked" not in result.stderr
    return result.stderr


def spawn_program(*args, **settings):
    return subprocess.Popen(
        build_command(*args, **settings), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def load_events(directory):
    return EventAccumulator(str(directory), size_guidance={"scalars": 0}).Reload()


def read_scalars(directory, tag):
    return [(point.step, point.value) for point in load_events(directory).Scalars(tag)]


def read_episodes(directory):
    """Returns each episode's return and length, as the strings in monitor.csv."""
    lines = Path(directory, "monitor.csv").read_text().splitlines()[2:]
    return [line.split(",")[:2] for line in lines]


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}
