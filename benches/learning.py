"""Reproduces the learning results in the manual, and prints them as Markdown tables.

No seed is excluded. Finished runs in the output directory are reused.
"""

import argparse
import json
import statistics
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# Each task, its step budget, and its target score. Coagents get five times the steps.
CONTROL_TASKS = [
    ("CartPole-v1", 80_000, 475),
    ("Acrobot-v1", 60_000, -90),
    ("MountainCar-v0", 150_000, -110),
    ("Pendulum-v1", 100_000, -180),
    ("MountainCarContinuous-v0", 200_000, 90),
]
# Each task, and the score of Tianshou's PPO at 1M steps.
MUJOCO_PPO_SCORES = {"HalfCheetah-v4": 5784, "Hopper-v4": 2609, "Walker2d-v4": 3589, "Ant-v4": 3258}
# Lower seeds were used to tune the presets.
BACKPROP_SEEDS = dict(zip(MUJOCO_PPO_SCORES, ["1..5", "6..10", "11..20", "6..10"], strict=True))
COAGENT_SEEDS = dict.fromkeys(MUJOCO_PPO_SCORES, "6..10")
# Tasks held out from tuning, and Gymnasium's reward threshold for each.
HELD_OUT_TASKS: dict[str, float | None] = {
    "InvertedPendulum-v4": 950,
    "Reacher-v4": -3.75,
    "Pusher-v4": None,
    "FrozenLake-v1": 0.7,
    "Taxi-v3": 8,
}
# With one shard and one worker for each seed, results do not depend on the number of cores.
ONE_CORE = "shards=1 env.workers=1 eval.episodes=0"
EMULATED_BF16 = "device=cpu-libtorch precision=bf16 kfac.inversion_delay=0"
FROZEN = "update=coagent coagent.freeze_hidden=true"


@dataclass
class Experiment:
    """Runs that differ only in their seeds, and their target score."""

    label: str
    env: str
    settings: str = ""
    target: float | None = None
    seeds: str = "1..10"


def format_thousands(steps: float | None) -> str:
    return "never" if steps is None else f"{steps / 1000:.0f}k"


def format_steps_to_target(group: Any, target: float) -> str:
    return format_thousands(
        next((steps for steps, score in group["curve"] if score >= target), None)
    )


class ExperimentSuite:
    def __init__(self, program: Path, output_directory: Path, label_filter: str) -> None:
        self.program, self.output_directory, self.label_filter = (
            program,
            output_directory,
            label_filter,
        )

    def run_command(self, *args: object) -> Any:
        command = [str(arg) for arg in (self.program, *args, "--json")]
        process = subprocess.run(command, capture_output=True, text=True)
        if process.returncode:
            raise SystemExit(process.stderr)
        return json.loads(process.stdout.splitlines()[-1])

    def train_seeds(self, experiment: Experiment) -> Any:
        """Trains the experiment's seeds, and returns their group from `kronrl compare`."""
        directory = self.output_directory / experiment.label
        if directory.exists():
            self.run_command("resume", directory)
        else:
            flags = [f"--set={setting}" for setting in experiment.settings.split()]
            self.run_command(
                "train", experiment.env, f"--seeds={experiment.seeds}", "--out", directory, *flags
            )
        return self.run_command("compare", directory)["groups"][0]

    def print_table(self, experiments: list[Experiment], plot_name: str = "") -> dict[str, Any]:
        print("\n| Runs | Steps | Mean | IQM [95% interval] | Worst | On target |")
        print("|---|--:|--:|--:|--:|--:|")
        groups = {}
        for experiment in (
            experiment for experiment in experiments if self.label_filter in experiment.label
        ):
            group = groups[experiment.label] = self.train_seeds(experiment)
            scores, iqm = group["scores"], group["iqm"]
            digits = 2 if abs(iqm["value"]) < 10 else 1 if abs(iqm["value"]) < 1000 else 0
            mean, iqm_cell, worst, *interval = (
                f"{score:.{digits}f}".replace("-", "\N{MINUS SIGN}")
                for score in (
                    statistics.mean(scores),
                    iqm["value"],
                    min(scores),
                    *(iqm["interval"] or ()),
                )
            )
            iqm_cell += f" [{', '.join(interval)}]" if interval else ""
            target_cell = ""
            if experiment.target is not None:
                target_cell = (
                    f"{sum(score >= experiment.target for score in scores)} of {len(scores)}"
                )
                target_cell += f" ≥ {experiment.target}".replace("-", "\N{MINUS SIGN}")
            cells = (
                experiment.label,
                format_thousands(group["steps"]),
                mean,
                iqm_cell,
                worst,
                target_cell,
            )
            print(f"| {' | '.join(cells)} |", flush=True)
        if plot_name and groups:
            directories = (self.output_directory / label for label in groups)
            self.run_command(
                "compare", *directories, "--plot", self.output_directory / f"{plot_name}.svg"
            )
        return groups

    def run_modes(self) -> None:
        self.print_table([
            Experiment(f"{update}, {optimizer}", "CartPole-v1",
                       f"update={update} optimizer={optimizer} total_timesteps=3e5", 450)
            for update in ("backprop", "coagent")
            for optimizer in ("kfac", "rmsprop")
        ])  # fmt: skip

    def run_control(self) -> None:
        self.print_table([
            Experiment(f"{env}, {update}", env,
                       f"update={update} total_timesteps={steps * multiplier}", target)
            for env, steps, target in CONTROL_TASKS
            for update, multiplier in (("backprop", 1), ("coagent", 5))
        ])  # fmt: skip

    def run_precision(self) -> None:
        """A GPU's arithmetic, on the CPU: bfloat16, and delayed inversions."""
        self.print_table([
            Experiment(f"{env}, bf16", env, f"total_timesteps={steps} {EMULATED_BF16}", target)
            for env, steps, target in CONTROL_TASKS
        ])  # fmt: skip
        self.print_table([
            Experiment(f"{env}, delay {delay}", env,
                       f"total_timesteps={steps} device=cpu kfac.inversion_delay={delay}",
                       target, "1..40")
            for env, steps, target in CONTROL_TASKS
            for delay in (0, 1, 4)
        ])  # fmt: skip

    def run_lander(self) -> None:
        self.print_table([
            Experiment(f"LunarLander-v3, {update}", "LunarLander-v3",
                       f"update={update} total_timesteps={steps} {ONE_CORE}", 240)
            for update, steps in (("backprop", 1e6), ("coagent", 2e6))
        ])  # fmt: skip

    def run_pendulum(self) -> None:
        narrow = {
            "backprop": "",
            "coagent": "update=coagent",
            "coagent, frozen": FROZEN,
            "coagent, rmsprop": "update=coagent optimizer=rmsprop",
        }
        wide = {
            "coagent 64-64": "update=coagent coagent.net_arch=64,64",
            "coagent 64-64, frozen": f"{FROZEN} coagent.net_arch=64,64",
        }
        for plot_name, runs in ("pendulum", narrow), ("", wide):
            experiments = [
                Experiment(name, "Pendulum-v1", settings) for name, settings in runs.items()
            ]
            self.print_table(experiments, plot_name)

    def run_slides(self) -> None:
        workers = "shards=4 env.n_envs=16 a2c.n_steps=32"
        self.print_table([
            Experiment(f"{name}, {optimizer}", "Pendulum-v1",
                       f"a2c.asynchronous={asynchronous} optimizer={optimizer} {workers}")
            for name, asynchronous in (("A2C", "false"), ("A3C", "true"))
            for optimizer in ("kfac", "rmsprop")
        ], "slides")  # fmt: skip

    def print_mujoco_table(
        self, runs: dict[str, str], plot_name: str, seeds: dict[str, str]
    ) -> dict[str, Any]:
        return self.print_table([
            Experiment(f"{env}, {name}", f"envpool:{env}",
                       f"{settings} {ONE_CORE}", seeds=seeds[env])
            for env in MUJOCO_PPO_SCORES
            for name, settings in runs.items()
        ], plot_name)  # fmt: skip

    def run_mujoco(self) -> None:
        rmsprop = "optimizer=rmsprop env.n_envs=16 a2c.n_steps=16"
        groups = self.print_mujoco_table({"kfac": "", "rmsprop": rmsprop}, "mujoco", BACKPROP_SEEDS)
        print("\n| Steps that K-FAC needs | To RMSProp's final score | To PPO's |\n|---|--:|--:|")
        for env, ppo_score in MUJOCO_PPO_SCORES.items():
            if (kfac_group := groups.get(f"{env}, kfac")) and (
                rmsprop_group := groups.get(f"{env}, rmsprop")
            ):
                matched = format_steps_to_target(kfac_group, rmsprop_group["iqm"]["value"])
                print(f"| {env} | {matched} | {format_steps_to_target(kfac_group, ppo_score)} |")

    def run_coagents(self) -> None:
        first_order = "update=coagent optimizer=rmsprop env.n_envs=16 a2c.n_steps=16"
        first_order += " rmsprop.learning_rate=1e-3 coagent.hidden_rate_scale=5"
        runs = {"kfac": "update=coagent", "frozen": FROZEN, "rmsprop": first_order}
        self.print_mujoco_table(runs, "coagents", COAGENT_SEEDS)

    def run_pong(self) -> None:
        self.print_table(
            [Experiment("Pong", "ale:Pong", f"total_timesteps=2e6 {ONE_CORE}", 18, seeds="1")]
        )

    def run_unseen(self) -> None:
        common = f"total_timesteps=4e5 {ONE_CORE}"
        groups = self.print_table([
            Experiment(f"{env}, {update}", f"envpool:{env}",
                       f"update={update} {common}", target, "1..5")
            for env, target in HELD_OUT_TASKS.items()
            for update in ("backprop", "coagent")
        ])  # fmt: skip
        initial_scores = (f"{label}: {group['curve'][0][1]:.2f}" for label, group in groups.items())
        print("\nThe initial scores were", "; ".join(initial_scores))


SECTIONS: dict[str, Callable[[ExperimentSuite], None]] = {
    method.__name__.removeprefix("run_"): method
    for method in (
        ExperimentSuite.run_modes,
        ExperimentSuite.run_control,
        ExperimentSuite.run_precision,
        ExperimentSuite.run_lander,
        ExperimentSuite.run_pendulum,
        ExperimentSuite.run_slides,
        ExperimentSuite.run_mujoco,
        ExperimentSuite.run_coagents,
        ExperimentSuite.run_pong,
        ExperimentSuite.run_unseen,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", choices=SECTIONS)
    parser.add_argument(
        "--only", default="", help="run only the rows whose label contains this text"
    )
    parser.add_argument("--program", type=Path, default=Path("target/release/kronrl"))
    parser.add_argument("--out", type=Path, default=Path("runs/results"))
    args = parser.parse_args()
    SECTIONS[args.section](ExperimentSuite(args.program, args.out / args.section, args.only))


if __name__ == "__main__":
    main()
