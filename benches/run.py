"""Benchmarks kronrl interleaved with other implementations, and prints Markdown tables.

kronrl runs from the command line, with its default logs, evaluations and checkpoints. Rates exclude
start-up and compilation for every implementation, and wall times include them. If a job fails, its
row is marked, the other jobs still run, and the exit status is 1.
"""

import argparse
import math
import sys
import traceback
from collections.abc import Callable
from pathlib import Path

from cpu_sections import CpuSections
from gpu_sections import GpuSections


class AllSections(CpuSections, GpuSections):
    """One suite for every section, so that any failure sets the exit status."""


SECTIONS: dict[str, Callable[[AllSections], None]] = {
    method.__name__.removeprefix("run_"): method
    for method in (
        CpuSections.run_cartpole,
        CpuSections.run_modes,
        CpuSections.run_logging,
        CpuSections.run_sharing,
        CpuSections.run_shapes,
        CpuSections.run_mujoco,
        CpuSections.run_gymnasium,
        CpuSections.run_pong,
        CpuSections.run_interfaces,
        CpuSections.run_solve,
        CpuSections.run_commands,
        CpuSections.run_mpi,
        GpuSections.run_gpu_cartpole,
        GpuSections.run_gpu_modes,
        GpuSections.run_gpu_shapes,
        GpuSections.run_gpu_pong,
    )
}
DEFAULT_SECTIONS = [name for name in SECTIONS if name != "mpi" and not name.startswith("gpu_")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}")
    parser.add_argument("--program", type=Path, required=True, help="the kronrl build to measure")
    parser.add_argument(
        "--baseline",
        type=Path,
        metavar="PROGRAM",
        help="another kronrl build, interleaved with --program in `cartpole` and `modes`",
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--timeout", type=float, default=math.inf, help="seconds for each job")
    parser.add_argument("--gpu-device", default="cuda", help="the device of the gpu_ sections")
    parser.add_argument(
        "--gpu-step-scale", type=float, default=1, help="multiplies the gpu_ sections' step counts"
    )
    args = parser.parse_args()
    if unknown_sections := set(args.sections) - SECTIONS.keys():
        parser.error(f"unknown section: {', '.join(sorted(unknown_sections))}")
    if args.repeats < 1:
        parser.error(f"--repeats must be at least 1, not {args.repeats}")

    suite = AllSections(args)
    for name in args.sections or DEFAULT_SECTIONS:
        try:
            SECTIONS[name](suite)
        except Exception:
            traceback.print_exc()
            suite.has_failures = True
    sys.exit(1 if suite.has_failures else 0)


if __name__ == "__main__":
    main()
