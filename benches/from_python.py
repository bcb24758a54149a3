"""Times `learn` or `predict` from Python, and prints one JSON line."""

import argparse
import json
import time
from typing import Any

import numpy as np
import stable_baselines3
import torch

import kronrl


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operation", choices=["learn", "predict", "sb3-predict"])
    parser.add_argument("steps", type=int)
    args = parser.parse_args()
    torch.set_num_threads(1)

    model: Any = kronrl.A2C("CartPole-v1")
    if args.operation == "sb3-predict":
        model = stable_baselines3.A2C("MlpPolicy", "CartPole-v1", device="cpu")
    observation = np.zeros(4, np.float32)

    start = time.perf_counter()
    if args.operation == "learn":
        model.learn(args.steps)
    else:
        for _ in range(args.steps):
            model.predict(observation, deterministic=True)
    print(json.dumps({"steps_per_second": args.steps / (time.perf_counter() - start)}))


if __name__ == "__main__":
    main()
