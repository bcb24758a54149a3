"""What the benchmark sections share: workloads, jobs, and tables of their measurements."""

import argparse
import math
import os
import statistics
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from timing import Job, Measurement, measure_interleaved, measure_peak_flops

BENCHES_DIRECTORY = Path(__file__).resolve().parent
CORE_COUNT = len(os.sched_getaffinity(0))
# The observation size and the action head's size of each built-in task.
INPUT_OUTPUT_SIZES = {"CartPole-v1": (4, 2), "Acrobot-v1": (6, 3), "Pendulum-v1": (3, 1)}
# Two builds differ by less than the noise of one run, so their comparison takes more repeats.
BASELINE_REPEAT_FACTOR = 5
BASELINE_STEPS = 1e6


@dataclass(frozen=True)
class Workload:
    """A built-in task with separate actor and critic networks of two hidden layers."""

    env: str
    n_envs: int
    n_steps: int
    width: int
    steps: float

    @property
    def settings(self) -> str:
        batch = f"env.n_envs={self.n_envs} a2c.n_steps={self.n_steps}"
        return f"{batch} policy.net_arch={self.width},{self.width}"

    @property
    def script_options(self) -> dict[str, object]:
        return {
            "env": self.env,
            "n_envs": self.n_envs,
            "n_steps": self.n_steps,
            "width": self.width,
            "steps": int(self.steps),
        }

    @property
    def title(self) -> str:
        return f"{self.env}, {self.n_envs} x {self.n_steps}, {self.width}-{self.width}"

    @property
    def flops_per_step(self) -> int:
        """Each weight of the actor and critic costs 2 FLOPs forward and 4 backward."""
        input_size, output_size = INPUT_OUTPUT_SIZES[self.env]
        return 6 * self.width * (2 * input_size + 2 * self.width + output_size + 1)


def format_number(value: float, spec: str = ",.0f") -> str:
    """NaN, the value of a failed job or of a missing metric, is an empty cell."""
    return "" if math.isnan(value) else format(value, spec)


def format_rate(measurement: Measurement) -> str:
    return "failed" if measurement.has_failed else format_number(measurement.steps_per_second)


def format_paired_ratio(measurement: Measurement, baseline: Measurement) -> str:
    """The geometric mean of the ratios of consecutive runs' rates, with its standard error."""
    if measurement.has_failed or baseline.has_failed:
        return ""
    log_ratios = [
        math.log(own.sum_metric("steps_per_second") / other.sum_metric("steps_per_second"))
        for own, other in zip(measurement.samples, baseline.samples, strict=True)
    ]
    ratio = math.exp(statistics.mean(log_ratios))
    return f"{ratio:.3f} ± {ratio * statistics.stdev(log_ratios) / math.sqrt(len(log_ratios)):.3f}"


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_header(title: str, *columns: str) -> None:
    print()
    print_row(title, *columns)
    print("|---|" + "--:|" * len(columns), flush=True)


def find_max_rate(measurements: Iterable[Measurement]) -> float:
    """Returns the highest rate, or NaN if any job failed, since it may have been the fastest."""
    rates = [measurement.steps_per_second for measurement in measurements]
    return math.nan if any(map(math.isnan, rates)) else max(rates)


def make_script_job(script: str, **options: object) -> Job:
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    return [[sys.executable, str(BENCHES_DIRECTORY / "peers" / f"{script}.py"), *flags]]


def make_simulator_jobs(env: str, n_envs: int, steps: int) -> dict[str, Job]:
    """The simulator alone: as one multithreaded pool, and as a single-threaded pool per core."""
    pool_count = min(CORE_COUNT, n_envs)
    single_threaded = make_script_job(
        "simulator", env=env, n_envs=n_envs // pool_count, threads=1, steps=steps // pool_count
    )
    multithreaded = make_script_job(
        "simulator", env=env, n_envs=n_envs, threads=pool_count, steps=steps
    )
    return {
        "simulator alone, one pool": multithreaded,
        "simulator alone, one pool per core": single_threaded * pool_count,
    }


class BenchmarkSuite:
    """Measures jobs and prints tables. A subclass has a `run_<section>` method per section."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.program = str(args.program.resolve())
        self.baseline_program = str(args.baseline.resolve()) if args.baseline else None
        self.repeats: int = args.repeats
        self.timeout: float = args.timeout
        self.gpu_device: str = args.gpu_device
        self.gpu_step_scale: float = args.gpu_step_scale
        self.script_device = "cuda" if self.gpu_device.startswith("cuda") else "cpu"
        self.has_failures = False

    def make_train_job(
        self, env: str, steps: float, settings: str = "", device: str = "cpu"
    ) -> Job:
        flags = [f"--device={device}", *(f"--set={setting}" for setting in settings.split())]
        return [[self.program, "train", env, f"--steps={int(steps)}", "--json", *flags]]

    def measure_jobs(self, jobs: dict[str, Job], repeat_factor: int = 1) -> dict[str, Measurement]:
        measurements = measure_interleaved(jobs, self.repeats * repeat_factor, self.timeout)
        self.has_failures |= any(measurement.has_failed for measurement in measurements.values())
        return measurements

    def compare_with_baseline(self, title: str, settings_by_name: dict[str, str]) -> None:
        """With `--baseline`, times both builds on CartPole, in many short pairs of runs."""
        if not self.baseline_program:
            return
        print_header(title, "steps/s", "baseline", "ratio to baseline")
        for name, settings in settings_by_name.items():
            (command,) = self.make_train_job("CartPole-v1", BASELINE_STEPS, settings)
            jobs = {"own": [command], "baseline": [[self.baseline_program, *command[1:]]]}
            own, baseline = self.measure_jobs(jobs, BASELINE_REPEAT_FACTOR).values()
            print_row(
                name, format_rate(own), format_rate(baseline), format_paired_ratio(own, baseline)
            )

    def compare_rates(self, title: str, references: dict[str, Job], others: dict[str, Job]) -> None:
        """Prints each job's rate, and its ratio to the fastest of `references`."""
        measurements = self.measure_jobs(references | others)
        reference_rate = find_max_rate(measurements[name] for name in references)
        print_header(title, "steps/s", "ratio", "peak MB")
        for name in references | others:
            measurement = measurements[name]
            print_row(
                name,
                format_rate(measurement),
                format_number(measurement.steps_per_second / reference_rate, ".2f"),
                format_number(measurement.peak_megabytes),
            )

    def compare_with_jax(self, workloads: list[Workload]) -> None:
        peak_flops = measure_peak_flops()
        columns = ["Batch", "Width", "JAX", "kronrl", "ratio", "of peak FLOP/s", "JAX MB", "MB"]
        print_header("RMSProp", *columns)
        for workload in workloads:
            jax_options = workload.script_options | {"steps": int(workload.steps / 3)}
            settings = f"optimizer=rmsprop {workload.settings}"
            jobs = {
                "JAX": make_script_job("jax_a2c", **jax_options),
                "kronrl": self.make_train_job(workload.env, workload.steps, settings),
            }
            measurements = self.measure_jobs(jobs)
            jax, kronrl = measurements["JAX"], measurements["kronrl"]
            print_row(
                workload.env,
                f"{workload.n_envs} x {workload.n_steps}",
                str(workload.width),
                format_rate(jax),
                format_rate(kronrl),
                format_number(kronrl.steps_per_second / jax.steps_per_second, ".2f"),
                format_number(
                    kronrl.steps_per_second * workload.flops_per_step / peak_flops, ".0%"
                ),
                format_number(jax.peak_megabytes),
                format_number(kronrl.peak_megabytes),
            )
        print(f"\nThe peak was {peak_flops / 1e9:.0f} GFLOP/s.")
