"""Times a vectorized simulator alone, on random actions, and prints one JSON line."""

import argparse
import importlib
import json
import time
from typing import Any

import ale_py
import numpy as np


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", required=True, help="an EnvPool id, or ale:game")
    parser.add_argument("--n-envs", type=int, required=True)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--steps", type=int, required=True)
    args = parser.parse_args()

    env: Any
    if args.env.startswith("ale:"):
        env = ale_py.AtariVectorEnv(args.env[4:], args.n_envs, num_threads=args.threads)
    else:
        envpool = importlib.import_module("envpool")
        env = envpool.make(args.env, "gymnasium", num_envs=args.n_envs, num_threads=args.threads)
    space = env.single_action_space
    action_batches = [np.array([space.sample() for _ in range(args.n_envs)]) for _ in range(100)]
    env.reset()

    vector_step_count = args.steps // args.n_envs
    start = time.perf_counter()
    for step in range(vector_step_count):
        env.step(action_batches[step % len(action_batches)])
    seconds, steps = time.perf_counter() - start, vector_step_count * args.n_envs
    print(json.dumps({"steps": steps, "steps_per_second": steps / seconds}))


if __name__ == "__main__":
    main()
