"""The benchmark sections that run on the CPU."""

import os
import sys
import tempfile
from pathlib import Path

from suite import (
    BENCHES_DIRECTORY,
    CORE_COUNT,
    BenchmarkSuite,
    Workload,
    format_number,
    make_script_job,
    make_simulator_jobs,
    print_header,
    print_row,
)
from timing import Job, run_job


class CpuSections(BenchmarkSuite):
    def run_cartpole(self) -> None:
        workloads = [
            Workload("CartPole-v1", 16, 5, 64, 6e6),
            Workload("CartPole-v1", 256, 16, 64, 12e6),
        ]
        self.compare_with_jax(workloads)
        settings = "optimizer=rmsprop env.n_envs=16 a2c.n_steps=5"
        self.compare_rates(
            "CartPole, RMSProp, 16 x 5",
            {"SB3": make_script_job("sb3_a2c", n_envs=16, n_steps=5, steps=30_000)},
            {"kronrl": self.make_train_job("CartPole-v1", 3e6, settings)},
        )
        self.compare_with_baseline(
            "RMSProp",
            {workload.title: f"optimizer=rmsprop {workload.settings}" for workload in workloads},
        )

    def run_shapes(self) -> None:
        self.compare_with_jax([
            Workload("CartPole-v1", 1, 32, 64, 1e6),
            Workload("CartPole-v1", 1638, 8, 64, 6e6),
            Workload("CartPole-v1", 16384, 8, 64, 6e6),
            Workload("CartPole-v1", 64, 16, 16, 1e7),
            Workload("CartPole-v1", 50, 10, 100, 2e6),
            Workload("CartPole-v1", 64, 16, 256, 6e5),
            Workload("CartPole-v1", 64, 16, 1024, 6e4),
            Workload("Acrobot-v1", 37, 11, 48, 3e6),
            Workload("Pendulum-v1", 16, 5, 64, 3e6),
            Workload("Pendulum-v1", 256, 16, 64, 6e6),
        ])  # fmt: skip

    def run_modes(self) -> None:
        settings_by_name = {
            f"{update}, {optimizer}": f"env.n_envs=256 a2c.n_steps=16 {update=!s} {optimizer=!s}"
            for update in ("backprop", "coagent")
            for optimizer in ("rmsprop", "kfac", "adam", "sgd")
        }
        jobs = {
            name: self.make_train_job("CartPole-v1", 6e6, settings)
            for name, settings in settings_by_name.items()
        }
        references = {"backprop, rmsprop": jobs.pop("backprop, rmsprop")}
        self.compare_rates("CartPole, 256 x 16", references, jobs)
        self.compare_with_baseline("CartPole, 256 x 16", settings_by_name)

    def run_logging(self) -> None:
        for n_envs, n_steps, steps in (16, 5, 2e6), (256, 16, 3e6), (256, 16, 3e7):
            settings = f"optimizer=rmsprop env.n_envs={n_envs} a2c.n_steps={n_steps}"
            without_logs = f"{settings} eval.episodes=0 log.every=1e15 checkpoint.every=1e15"
            self.compare_rates(
                f"CartPole, {n_envs} x {n_steps}, {steps / 1e6:.0f}M steps",
                {"only monitor.csv": self.make_train_job("CartPole-v1", steps, without_logs)},
                {"defaults": self.make_train_job("CartPole-v1", steps, settings)},
            )

    def run_sharing(self) -> None:
        job = self.make_train_job("CartPole-v1", 6e6, "env.n_envs=256 a2c.n_steps=16")
        self.compare_rates(
            "CartPole, K-FAC, 256 x 16", {"one run": job}, {"two concurrent runs, total": job * 2}
        )

    def run_mujoco(self) -> None:
        job = self.make_train_job("envpool:HalfCheetah-v4", 2e5, "env.n_envs=16 a2c.n_steps=16")
        self.compare_rates(
            "HalfCheetah, EnvPool, 16 x 16",
            make_simulator_jobs("HalfCheetah-v4", 16, 200_000),
            {"kronrl, K-FAC": job},
        )

    def run_gymnasium(self) -> None:
        for env, n_steps in ("HalfCheetah-v4", 16), ("LunarLander-v3", 5):
            sb3 = make_script_job("sb3_a2c", env=env, n_envs=16, n_steps=n_steps, steps=30_000)
            kronrl = self.make_train_job(env, 1.5e5, f"env.n_envs=16 a2c.n_steps={n_steps}")
            self.compare_rates(
                f"{env}, Gymnasium, 16 x {n_steps}", {"SB3": sb3}, {"kronrl, K-FAC": kronrl}
            )

    def run_pong(self) -> None:
        options = {"env": "PongNoFrameskip-v4", "n_envs": 32, "n_steps": 20, "steps": 6400}
        sb3 = {"SB3, RMSProp": make_script_job("sb3_a2c", **options, threads=CORE_COUNT)}
        kronrl = {"kronrl, K-FAC": self.make_train_job("ale:Pong", 40_960, "eval.episodes=0")}
        simulators = make_simulator_jobs("ale:pong", 32, 20_000)
        self.compare_rates("Pong, 32 x 20", sb3, kronrl | simulators)

    def run_interfaces(self) -> None:
        def make_python_job(operation: str, steps: int) -> Job:
            script = BENCHES_DIRECTORY / "from_python.py"
            return [[sys.executable, str(script), operation, str(steps)]]

        rust_job = [[str(Path(self.program).with_name("examples") / "from_rust"), "2000000"]]
        self.compare_rates(
            "CartPole's preset",
            {"command line": self.make_train_job("CartPole-v1", 2e6)},
            {"Rust library": rust_job, "Python": make_python_job("learn", 2_000_000)},
        )
        self.compare_rates(
            "predict, one observation",
            {"SB3": make_python_job("sb3-predict", 20_000)},
            {"kronrl": make_python_job("predict", 300_000)},
        )

    def run_solve(self) -> None:
        """kronrl runs its whole preset, and SB3 stops as soon as it reaches the target return."""
        references = {
            f"SB3 {name.upper()}": make_script_job("sb3_solve", algorithm=name, seed="{repeat}")
            for name in ("a2c", "ppo")
        }
        kronrl = [[self.program, "train", "CartPole-v1", "--seed={repeat}", "--json"]]
        measurements = self.measure_jobs(references | {"kronrl": kronrl})
        reference_seconds = min(measurements[name].seconds for name in references)
        print_header("CartPole to 475", "seconds", "ratio", "seeds solved")
        for name, measurement in measurements.items():
            returns = [sample.sum_metric("mean_return") for sample in measurement.samples]
            print_row(
                name,
                format_number(measurement.seconds, ".2f") or "failed",
                format_number(reference_seconds / measurement.seconds, ".1f"),
                f"{sum(mean_return >= 475 for mean_return in returns)} of {self.repeats}",
            )

    def run_commands(self) -> None:
        """The other commands, on 100 runs of 1M steps with 1,000 logged points each."""
        with tempfile.TemporaryDirectory() as directory:
            (train,) = self.make_train_job("CartPole-v1", 1e6, "env.n_envs=64 a2c.n_steps=8")
            run_job([[*train, "--seeds=1..100", "--out", directory]])
            runs = [f"{directory}/seed-{seed}" for seed in range(1, 101)]
            arguments_by_name = {
                "start-up": ["envs"],
                "eval, 100 episodes": ["eval", runs[0]],
                "eval, 1,000 episodes": ["eval", runs[0], "--episodes=1000"],
                "resume a finished run": ["resume", runs[0]],
                "export": ["export", runs[0], "--onnx=policy.onnx"],
                "compare and plot 10 runs": ["compare", *runs[:10], "--plot=curves.svg"],
                "compare and plot 100 runs": ["compare", *runs, "--plot=curves.svg"],
            }
            jobs = {name: [[self.program, *args]] for name, args in arguments_by_name.items()}
            measurements = self.measure_jobs(jobs)
        print_header("Command", "seconds", "peak MB")
        for name, measurement in measurements.items():
            seconds = format_number(measurement.seconds, ".2f") or "failed"
            print_row(name, seconds, format_number(measurement.peak_megabytes))

    def run_mpi(self) -> None:
        """Each rank and its worker are bound to one core. Requires `FEATURES=mpi`."""
        launcher = "mpirun --bind-to core --mca btl self,vader --mca pml ob1"
        launcher += " --allow-run-as-root" if os.geteuid() == 0 else ""

        def make_mpi_job(rank_count: int) -> Job:
            settings = "threads=1 eval.episodes=0"
            (train,) = self.make_train_job("HalfCheetah-v4", 1e5 * rank_count, settings)
            return [[*launcher.split(), "-n", str(rank_count), *train]]

        self.compare_rates(
            "HalfCheetah, 16 x 16", {"one rank": make_mpi_job(1)}, {"two ranks": make_mpi_job(2)}
        )
