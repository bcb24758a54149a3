"""Small environments with known optimal policies, and some that violate the contract."""

import ctypes
import os
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces


class Counter(gymnasium.Env):
    """Observes its step count in a reused array, and is truncated after `limit` steps."""

    observation_space = spaces.Box(0, np.inf, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, limit=4):
        self.limit, self.count = limit, np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        self.count[:] = 0
        return self.count, {}

    def step(self, action):
        self.count += 1
        info = {"is_success": action == 1, "=height": np.float32(2.5)}
        return self.count, 1, False, self.count[0] >= self.limit, info


class Awkward(gymnasium.Env):
    observation_space = spaces.Dict(
        {
            "bytes": spaces.Box(0, 255, (2,), np.uint8),
            "double": spaces.Box(-1, 1, (2,), np.float64),
            "float": spaces.Box(-9, 9, ()),
            "index": spaces.Discrete(3, start=-3),
            "picture": spaces.Box(0, 255, (3, 3, 1), np.uint8),
            "transposed": spaces.Box(0, 9, (3, 2)),
        }
    )
    action_space = spaces.Discrete(2)

    def make_observation(self, step_index):
        return {
            "bytes": np.array([200, 255], np.uint8),
            "double": np.array([0.125, -1e-12]),
            "float": 2.5,
            "index": -3,
            "picture": (np.arange(9, dtype=np.uint8) + step_index).reshape(3, 3, 1),
            "transposed": np.arange(6, dtype=np.float32).reshape(2, 3).T,
        }

    def reset(self, *, seed=None, options=None):
        return self.make_observation(0), {}

    def step(self, action):
        return self.make_observation(1), np.array([0.0]), False, False, {}


def encode_image(k):
    image = np.zeros((8, 8, 3), np.uint8)
    image[k // 2 * 4 :, k % 2 * 4 :][:4, :4, k % 3] = 255
    return image


def to_bits(k):
    return np.array([k // 2, k % 2])


def score_proximity(value, target):
    return max(0.0, 1 - float(np.mean(np.square(value - target))))


# Each entry is a space and a function that encodes an integer k from 0 to 3 in it.
OBSERVATIONS = {
    "box": (spaces.Box(0, 3, (1,)), lambda k: np.float32([k])),
    "scalar": (spaces.Box(0, 3, (), np.int64), np.int64),
    "matrix": (spaces.Box(0, 1, (2, 2), np.float64), lambda k: np.eye(4)[k].reshape(2, 2)),
    "badly_scaled": (
        spaces.Box(-np.inf, np.inf, (3,), np.float64),
        lambda k: np.array([1e-7 * (k // 2), 1e6 + 100 * (k % 2), 5]),
    ),
    "discrete": (spaces.Discrete(4, start=7), lambda k: k + 7),
    "multi_discrete": (spaces.MultiDiscrete([2, 3], start=[0, -1]), lambda k: to_bits(k) - [0, 1]),
    "multi_binary": (spaces.MultiBinary(2), lambda k: to_bits(k).astype(np.int8)),
    "channels_last": (spaces.Box(0, 255, (8, 8, 3), np.uint8), encode_image),
    "channels_first": (
        spaces.Box(0, 255, (3, 8, 8), np.uint8),
        lambda k: encode_image(k).transpose(2, 0, 1),
    ),
    "grey": (spaces.Box(0, 1, (8, 8), np.bool_), lambda k: encode_image(k).any(2)),
    "nested": (
        spaces.Dict(
            {
                "pair": spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1, (1,))]),
                "view": spaces.Box(0, 255, (8, 8, 3), np.uint8),
            }
        ),
        lambda k: {"pair": (0, np.float32([k % 2])), "view": encode_image(k // 2)},
    ),
}

# Each entry is a space and a reward function, which is 1 for the action that encodes k.
ACTIONS = {
    "discrete": (spaces.Discrete(4, start=-1), lambda action, k: action == k - 1),
    "multi_discrete": (
        spaces.MultiDiscrete([[2, 3]], start=[[5, 0]]),
        lambda action, k: np.mean(action[0] - [5, 0] == to_bits(k)),
    ),
    "multi_binary": (spaces.MultiBinary(2), lambda action, k: np.mean(action == to_bits(k))),
    "box": (
        spaces.Box(99.9, 140.1, (2, 1), np.float64),
        lambda action, k: score_proximity((action[:, 0] - 110) / 20, to_bits(k)),
    ),
    "integers": (spaces.Box(1, 4, (1,), np.int32), lambda action, k: action[0] == k + 1),
    "mixed": (
        spaces.Dict(
            {
                "gear": spaces.Discrete(2),
                "rest": spaces.Tuple([spaces.Box(-np.inf, np.inf, ()), spaces.MultiBinary(1)]),
            }
        ),
        lambda action, k: np.mean(
            [
                action["gear"] == k // 2,
                score_proximity(action["rest"][0], k % 2),
                action["rest"][1][0] == k % 2,
            ]
        ),
    ),
}


class Quiz(gymnasium.Env):
    """A contextual bandit, truncated after five steps. An action outside its space raises."""

    def __init__(self, sees="box", answers="discrete"):
        self.observation_space, self.encode_observation = OBSERVATIONS[sees]
        self.action_space, self.compute_reward = ACTIONS[answers]

    def sample_observation(self):
        self.k = int(self.np_random.integers(4))
        return self.encode_observation(self.k)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.sample_observation(), self.make_info()

    def make_info(self):
        return {}

    def step(self, action):
        assert self.action_space.contains(action), action
        reward = self.compute_reward(action, self.k)
        self.step_count += 1
        return self.sample_observation(), reward, False, self.step_count == 5, self.make_info()


class InfoMask(Quiz):
    """Masks one incorrect action."""

    def compute_mask(self):
        return np.arange(4) != (self.k + 1) % 4

    def make_info(self):
        return {"action_mask": self.compute_mask().astype(np.int8)}

    def step(self, action):
        assert self.compute_mask()[action + 1]
        return super().step(action)


class MethodMask(InfoMask):
    def make_info(self):
        return {}

    def action_masks(self):
        return self.compute_mask().tolist()


class Faulty(Counter):
    """Spawns a child process, records both process ids, and injects `fault` at step 100."""

    def __init__(self, fault):
        super().__init__()
        self.fault, self.steps = fault, 0
        self.child = subprocess.Popen(["sleep", "1000"])
        for pid in os.getpid(), self.child.pid:
            Path(f"{pid}.pid").touch()

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        self.steps += 1
        if self.steps == 100:
            match self.fault:
                case "raises":
                    raise ValueError("injected step failure")
                case "exits":
                    os._exit(3)
                case "quits":
                    sys.exit(4)
                case "crashes":
                    ctypes.string_at(0)
                case "hangs":
                    Path("hanging").touch()
                    time.sleep(1000)
                case "freezes":
                    Path("hanging").touch()
                    ctypes.PyDLL(None).sleep(1000)
                case "prints":
                    print("stdout text")
                    os.write(1, b"raw stdout text\n")
                    assert not sys.stdin.read()
                case "not_a_number":
                    observation, truncated = np.float32([np.nan]), False
                case "infinite_reward":
                    reward = float("inf")
                case "shape":
                    observation, truncated = np.zeros(3), False
                case "out_of_bounds":
                    observation, truncated = np.float32([-1]), False
        return observation, reward, terminated, truncated, info


class Wordy(Counter):
    observation_space = spaces.Dict({"mission": spaces.Text(8)})


class Unseeded(Quiz):
    def reset(self, *, seed=None, options=None):
        return super().reset()


class Bonus(gymnasium.RewardWrapper):
    def __init__(self, env, amount):
        super().__init__(env)
        self.amount = amount

    def reward(self, reward):
        return reward + self.amount


class Profiled(gymnasium.Wrapper):
    """Reports the duration that MuJoCo's profiler recorded. `clock` installs a custom timer."""

    def __init__(self, env, clock):
        super().__init__(env)
        if clock:
            sys.modules["mujoco"].set_mjcb_time(time.perf_counter)

    def step(self, action):
        *transition, _ = super().step(action)
        return *transition, {"profiled": self.unwrapped.data.timer[0].duration}


gymnasium.register("Counter-v0", Counter)
