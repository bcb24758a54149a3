"""Times A2C in eager PyTorch on a GPU, and prints one JSON line. Warm-up updates are excluded.

CartPole is implemented in tensors, so that a rollout never synchronizes. Atari runs in ALE's own
thread pool, with the Nature network on cuDNN. The update is RMSProp with norm clipping.
"""

import argparse
import json
import math
import os
import time
from typing import Protocol

import ale_py
import torch
from torch import Tensor, nn

GAMMA = 0.99
WARM_UP_UPDATES = 3
NATURE_CONVOLUTIONS = (4, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)


class Task(Protocol):
    """A vectorized environment with autoreset, and the networks for it."""

    observations: Tensor
    trunk: nn.Module
    actor: nn.Module
    critic: nn.Module

    def step(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Replaces the observations, and returns the rewards and the done flags."""
        ...


class CartPole:
    def __init__(self, env_count: int, width: int) -> None:
        def build_mlp(output_size: int) -> nn.Module:
            hidden = nn.Linear(4, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh()
            return nn.Sequential(*hidden, nn.Linear(width, output_size))

        self.trunk: nn.Module = nn.Identity()
        self.actor, self.critic = build_mlp(2), build_mlp(1)
        self.observations = torch.empty(env_count, 4).uniform_(-0.05, 0.05)
        self.bounds = torch.tensor([2.4, math.inf, math.radians(12), math.inf])
        self.episode_steps, self.rewards = torch.zeros(env_count), torch.ones(env_count)

    def step(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        _, velocity, angle, angular_velocity = self.observations.unbind(1)
        sin, cos = angle.sin(), angle.cos()
        force_per_mass = (20.0 * actions - 10 + 0.05 * angular_velocity.square() * sin) / 1.1
        angular_acceleration = (9.8 * sin - cos * force_per_mass) / (
            2 / 3 - 0.05 / 1.1 * cos.square()
        )
        derivatives = torch.stack(
            [
                velocity,
                force_per_mass - 0.05 / 1.1 * angular_acceleration * cos,
                angular_velocity,
                angular_acceleration,
            ],
            1,
        )
        next_states = self.observations.add(derivatives, alpha=0.02)
        done = (next_states.abs() > self.bounds).any(1) | (self.episode_steps.add_(1) >= 500)
        self.episode_steps.masked_fill_(done, 0)
        initial_states = torch.empty_like(next_states).uniform_(-0.05, 0.05)
        self.observations = initial_states.where(done[:, None], next_states)
        return self.rewards, done


class ScalePixels(nn.Module):
    def forward(self, pixels: Tensor) -> Tensor:
        return pixels / 255


class Atari:
    def __init__(self, game: str, env_count: int, width: int) -> None:
        thread_count = min(env_count, len(os.sched_getaffinity(0)))
        self.pool = ale_py.AtariVectorEnv(game, env_count, num_threads=thread_count)
        self.observations = torch.as_tensor(self.pool.reset()[0])
        layers: list[nn.Module] = [ScalePixels()]
        for in_channels, out_channels, kernel, stride in NATURE_CONVOLUTIONS:
            layers += nn.Conv2d(in_channels, out_channels, kernel, stride), nn.ReLU()
        layers += nn.Flatten(), nn.Linear(3136, width), nn.ReLU()
        self.trunk: nn.Module = nn.Sequential(*layers)
        self.actor: nn.Module = nn.Linear(width, len(self.pool.ale.get_action_set()))
        self.critic: nn.Module = nn.Linear(width, 1)

    def step(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        pixels, raw_rewards, terminated, truncated, _ = self.pool.step(actions.cpu().numpy())
        self.observations, rewards, done = (
            torch.from_numpy(array).to(actions.device, non_blocking=True)
            for array in (pixels, raw_rewards, terminated | truncated)
        )
        return rewards, done


def run_update(task: Task, optimizer: torch.optim.Optimizer, n_steps: int) -> Tensor:
    """Collects a rollout and applies one update. Returns the number of finished episodes."""
    observations, actions, transitions, returns = [], [], [], []
    with torch.no_grad():
        for _ in range(n_steps):
            observations.append(task.observations)
            logits = task.actor(task.trunk(task.observations))
            actions.append((logits - torch.empty_like(logits).exponential_().log_()).argmax(1))
            transitions.append(task.step(actions[-1]))
        next_return = task.critic(task.trunk(task.observations))[:, 0]
        for rewards, done in reversed(transitions):
            next_return = rewards.add(next_return.masked_fill(done, 0), alpha=GAMMA)
            returns.append(next_return)

    features = task.trunk(torch.cat(observations))
    advantages = torch.cat(returns[::-1]) - task.critic(features)[:, 0]
    log_probabilities = (
        task.actor(features).log_softmax(1).gather(1, torch.cat(actions)[:, None])[:, 0]
    )
    optimizer.zero_grad()
    torch.autograd.backward(
        0.5 * advantages.square().mean() - (advantages.detach() * log_probabilities).mean()
    )
    nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.5)
    optimizer.step()
    return torch.cat([done for _, done in transitions]).sum()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="CartPole-v1", help="CartPole-v1, or ale:game")
    parser.add_argument("--n-envs", type=int, required=True)
    parser.add_argument("--n-steps", type=int, required=True)
    parser.add_argument("--width", type=int, required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.backends.cudnn.benchmark = True

    task: Task
    # A default device adds overhead to every call, so it is set only during construction.
    with torch.device(args.device):
        if args.env.startswith("ale:"):
            task = Atari(args.env[4:], args.n_envs, args.width)
        else:
            task = CartPole(args.n_envs, args.width)
    parameters = nn.ModuleList([task.trunk, task.actor, task.critic]).parameters()
    optimizer = torch.optim.RMSprop(parameters, 7e-4, 0.99, 1e-5)
    batch_size = args.n_envs * args.n_steps

    for _ in range(WARM_UP_UPDATES):
        run_update(task, optimizer, args.n_steps).item()
    start = time.perf_counter()
    episode_counts = [
        run_update(task, optimizer, args.n_steps) for _ in range(args.steps // batch_size)
    ]
    late_counts = torch.stack(episode_counts[-max(1, len(episode_counts) // 10) :]).tolist()
    metrics = {
        "steps": len(episode_counts) * batch_size,
        "steps_per_second": len(episode_counts) * batch_size / (time.perf_counter() - start),
    }
    if isinstance(task, CartPole):
        metrics["late_episode_length"] = len(late_counts) * batch_size / max(1, sum(late_counts))
    print(json.dumps(metrics))


if __name__ == "__main__":
    main()
