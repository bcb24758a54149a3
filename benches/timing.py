"""Runs benchmark jobs interleaved, for several repeats, and reports their medians."""

import contextlib
import json
import math
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field

import numpy as np
import psutil

# One command, or several that run concurrently and whose metrics are summed.
# `{repeat}` in an argument is replaced by the repeat's number, from 1.
Job = list[list[str]]


class JobError(Exception):
    """A command of a job could not start, exited with a non-zero status, or timed out."""


@dataclass
class Sample:
    """One execution of a job: its wall time, peak memory, and each command's last output line."""

    seconds: float
    peak_megabytes: float
    last_lines: list[str]

    def sum_metric(self, key: str) -> float:
        """Sums `key` over the commands' JSON lines. It is NaN if any line has no value for it."""
        values = [json.loads(line).get(key) for line in self.last_lines]
        return math.nan if not values or None in values else float(sum(values))


@dataclass
class Measurement:
    """The samples of one job. A failed job has none, and all its statistics are NaN."""

    samples: list[Sample] = field(default_factory=list)
    has_failed: bool = False

    def compute_median(self, key: str) -> float:
        return statistics.median([sample.sum_metric(key) for sample in self.samples] or [math.nan])

    @property
    def steps_per_second(self) -> float:
        return self.compute_median("steps_per_second")

    @property
    def seconds(self) -> float:
        return statistics.median([sample.seconds for sample in self.samples] or [math.nan])

    @property
    def peak_megabytes(self) -> float:
        return max((sample.peak_megabytes for sample in self.samples), default=math.nan)


def _measure_resident_megabytes(processes: list[subprocess.Popen[str]]) -> float:
    """Returns the total resident memory of `processes` and their descendants."""
    byte_count = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            root = psutil.Process(process.pid)
            tree = [root, *root.children(recursive=True)]
            byte_count += sum(member.memory_info().rss for member in tree)
    return byte_count / 1e6


def run_job(job: Job, repeat: int = 0, timeout: float = math.inf) -> Sample:
    """Runs `job` once in a temporary directory. If one command fails, the others are killed."""
    with contextlib.ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory())
        stderr = stack.enter_context(tempfile.TemporaryFile("w+"))

        def make_error(command: list[str], reason: str) -> JobError:
            stderr.seek(0)
            return JobError(f"`{shlex.join(command)}` {reason}\n{stderr.read()}".rstrip())

        commands = [[arg.replace("{repeat}", str(repeat)) for arg in command] for command in job]
        start, peak_megabytes, processes, last_lines = time.perf_counter(), 0.0, [], []
        for command in commands:
            try:
                process = subprocess.Popen(
                    command, cwd=directory, stdout=subprocess.PIPE, stderr=stderr, text=True
                )
            except OSError as error:
                raise make_error(command, f"could not be started: {error}") from None
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        for command, process in zip(commands, processes, strict=True):
            stdout = None
            while stdout is None:
                elapsed = time.perf_counter() - start
                if elapsed > timeout:
                    raise make_error(command, f"timed out after {timeout:g} s")
                peak_megabytes = max(peak_megabytes, _measure_resident_megabytes(processes))
                # Polling memory takes CPU time from the job, so the interval backs off.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    stdout, _ = process.communicate(timeout=min(0.5, 0.02 + elapsed / 5))
            if process.returncode:
                raise make_error(command, f"exited with status {process.returncode}")
            last_lines += stdout.splitlines()[-1:]
        return Sample(time.perf_counter() - start, peak_megabytes, last_lines)


def measure_interleaved(
    jobs: dict[str, Job], repeats: int, timeout: float = math.inf
) -> dict[str, Measurement]:
    """Runs `jobs` round-robin, so that drift in the machine's speed affects them equally.

    A job that fails has its error printed and is not repeated. The other jobs still run.
    """
    measurements = {name: Measurement() for name in jobs}
    for repeat in range(1, repeats + 1):
        for name, job in jobs.items():
            if measurements[name].has_failed:
                continue
            try:
                measurements[name].samples.append(run_job(job, repeat, timeout))
            except JobError as error:
                print(f"\nerror: {name}: {error}", file=sys.stderr, flush=True)
                measurements[name] = Measurement(has_failed=True)
    return measurements


def measure_peak_flops() -> float:
    """Returns the FLOP/s of NumPy's fastest large float32 matrix product, on all cores."""
    size = 2048
    left, right, product = np.ones((3, size, size), np.float32)
    min_seconds = math.inf
    for _ in range(20):
        start = time.perf_counter()
        np.matmul(left, right, product)
        min_seconds = min(min_seconds, time.perf_counter() - start)
    return 2 * size**3 / min_seconds
