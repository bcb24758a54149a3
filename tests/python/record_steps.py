"""Prints steps of a real Gymnasium task as JSON, for the Rust tests to replay."""

import json
import sys

import gymnasium
import numpy as np

env = gymnasium.make(sys.argv[1])
env.action_space.seed(0)
env.reset(seed=0)
initial_observations = np.array([env.reset()[0] for _ in range(2000)])

steps = []
for step in range(6000):
    state = np.array(env.unwrapped.state, dtype=float)
    action = env.action_space.sample()
    if step % 3000 > 1000:
        # Accelerating along the velocity reaches goals and limits that random actions do not.
        direction = 1 if state[-1] > 0 else -1
        if isinstance(env.action_space, gymnasium.spaces.Box):
            action = env.action_space.high * direction
        else:
            action = env.action_space.n - 1 if direction > 0 else 0
    observation, reward, terminated, truncated, _ = env.step(action)
    action = np.asarray(action).item()
    steps.append([state.tolist(), action, observation.tolist(), float(reward), bool(terminated)])
    if terminated or truncated:
        env.reset()

bounds = [initial_observations.min(0).tolist(), initial_observations.max(0).tolist()]
print(json.dumps({"time_limit": env.spec.max_episode_steps, "starts": bounds, "steps": steps}))
