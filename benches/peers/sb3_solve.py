"""Trains a Stable-Baselines3 agent until its last 100 CartPole episodes average 475.

The settings are those that RL Baselines3 Zoo tuned for this task. It prints one JSON line.
"""

import argparse
import json
import statistics

import torch
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env


class StopWhenSolved(BaseCallback):
    mean_return = 0.0

    def _on_step(self) -> bool:
        if self.locals["dones"].any() and self.model.ep_info_buffer:
            self.mean_return = statistics.fmean(
                episode["r"] for episode in self.model.ep_info_buffer
            )
        return self.mean_return < 475


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algorithm", choices=["a2c", "ppo"], required=True)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)

    env, callback = make_vec_env("CartPole-v1", 8, seed=args.seed), StopWhenSolved()
    if args.algorithm == "a2c":
        A2C("MlpPolicy", env, seed=args.seed, device="cpu").learn(500_000, callback)
    else:
        PPO(
            "MlpPolicy",
            env,
            n_steps=32,
            batch_size=256,
            n_epochs=20,
            gamma=0.98,
            gae_lambda=0.8,
            learning_rate=lambda progress_remaining: 0.001 * progress_remaining,
            clip_range=lambda progress_remaining: 0.2 * progress_remaining,
            seed=args.seed,
            device="cpu",
        ).learn(100_000, callback)
    print(json.dumps({"mean_return": callback.mean_return}))


if __name__ == "__main__":
    main()
