"""The benchmark sections that run on a GPU."""

import math

from suite import (
    BenchmarkSuite,
    Workload,
    find_max_rate,
    format_number,
    format_rate,
    make_script_job,
    make_simulator_jobs,
    print_header,
    print_row,
)
from timing import Job

# About 4e8, and a multiple of every GPU batch size, so that each side takes exactly this many.
GPU_CARTPOLE_STEPS = 384 * 2**20


class GpuSections(BenchmarkSuite):
    def scale_gpu_steps(self, steps: float, batch_size: int) -> int:
        """Applies `--gpu-step-scale`, and rounds to a positive multiple of `batch_size`."""
        return max(1, round(steps * self.gpu_step_scale / batch_size)) * batch_size

    def make_gpu_workload(
        self, n_envs: int = 4096, width: int = 256, steps: float = GPU_CARTPOLE_STEPS
    ) -> Workload:
        return Workload("CartPole-v1", n_envs, 16, width, self.scale_gpu_steps(steps, n_envs * 16))

    def make_gpu_train_job(self, workload: Workload, settings: str) -> Job:
        settings = f"{workload.settings} {settings}"
        return self.make_train_job(workload.env, workload.steps, settings, self.gpu_device)

    def make_gpu_script_job(self, script: str, workload: Workload, **options: object) -> Job:
        options |= workload.script_options
        return make_script_job(script, **options, device=self.script_device)

    def compare_on_gpu(
        self, title: str, references: dict[str, Job], others: dict[str, Job], as_cost: bool = False
    ) -> None:
        """Prints rates, final returns and compile times.

        The ratio is to the fastest of `references`: of rates, or with `as_cost` of time per step.
        """
        measurements = self.measure_jobs(references | others)
        reference_rate = find_max_rate(measurements[name] for name in references)
        ratio_column = "cost" if as_cost else "ratio"
        print_header(title, "steps/s", ratio_column, "steps", "final return", "compile s", "wall s")
        for name, measurement in measurements.items():
            ratio = measurement.steps_per_second / reference_rate
            final_return = measurement.compute_median("mean_return")
            if math.isnan(final_return):
                # The scripts report this for CartPole, where an episode's return is its length.
                final_return = measurement.compute_median("late_episode_length")
            print_row(
                name,
                format_rate(measurement),
                format_number(1 / ratio if as_cost else ratio, ".2f"),
                format_number(measurement.compute_median("steps")),
                format_number(final_return, ".1f"),
                format_number(measurement.compute_median("compile_seconds"), ".1f"),
                format_number(measurement.seconds, ".1f"),
            )

    def run_gpu_cartpole(self) -> None:
        """Requires JAX's CUDA plugin, as `gpu_shapes` does."""
        workload = self.make_gpu_workload()
        eager_workload = self.make_gpu_workload(steps=GPU_CARTPOLE_STEPS / 12)
        self.compare_on_gpu(
            f"{workload.title}, RMSProp",
            {"JAX, default precision": self.make_gpu_script_job("jax_a2c", workload)},
            {
                "JAX, bf16": self.make_gpu_script_job("jax_a2c", workload, precision="bf16"),
                "PyTorch, eager": self.make_gpu_script_job("torch_a2c", eager_workload),
                "kronrl, default precision": self.make_gpu_train_job(workload, "optimizer=rmsprop"),
                "kronrl, tf32": self.make_gpu_train_job(
                    workload, "optimizer=rmsprop precision=tf32"
                ),
            },
        )

    def run_gpu_modes(self) -> None:
        workload = self.make_gpu_workload()
        jobs = {
            f"{update}, {optimizer}": self.make_gpu_train_job(
                workload, f"update={update} optimizer={optimizer}"
            )
            for update in ("backprop", "coagent")
            for optimizer in ("rmsprop", "kfac")
        }
        references = {"backprop, rmsprop": jobs.pop("backprop, rmsprop")}
        self.compare_on_gpu(workload.title, references, jobs, as_cost=True)

    def run_gpu_shapes(self) -> None:
        for workload in self.make_gpu_workload(width=64), self.make_gpu_workload(n_envs=65_536):
            self.compare_on_gpu(
                f"{workload.title}, RMSProp",
                {"JAX": self.make_gpu_script_job("jax_a2c", workload)},
                {"kronrl": self.make_gpu_train_job(workload, "optimizer=rmsprop")},
            )

    def run_gpu_pong(self) -> None:
        steps = self.scale_gpu_steps(192_000, 32 * 20)
        eager_workload = Workload("ale:pong", 32, 20, 512, self.scale_gpu_steps(96_000, 32 * 20))
        jobs = {"PyTorch, RMSProp": self.make_gpu_script_job("torch_a2c", eager_workload)}
        for label, optimizer in ("RMSProp", "rmsprop"), ("K-FAC", "kfac"):
            settings = f"optimizer={optimizer} eval.episodes=0"
            jobs[f"kronrl, {label}"] = self.make_train_job(
                "ale:Pong", steps, settings, self.gpu_device
            )
        self.compare_on_gpu("Pong, 32 x 20", make_simulator_jobs("ale:pong", 32, steps), jobs)
