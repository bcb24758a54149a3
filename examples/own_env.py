"""Trains on an environment of your own, saves the policy, and uses it.

The command line can train it too: kronrl train gym:examples/own_env.py:Thermostat
"""

import tempfile
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

import kronrl


class Thermostat(gymnasium.Env[Any, Any]):
    """Keep a poorly insulated room at 21 degrees for 50 minutes, with a heater of up to 3 kW."""

    def __init__(self) -> None:
        self.observation_space = gymnasium.spaces.Box(-50, 80, (2,))
        self.action_space = gymnasium.spaces.Box(0, 3, (1,))

    def get_observation(self) -> Any:
        return np.array([self.inside, self.outside], np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.inside, self.outside = self.np_random.uniform([15, -5], [25, 15])
        self.minutes = 0
        return self.get_observation(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.inside += action[0] - 0.1 * (self.inside - self.outside)
        self.minutes += 1
        error = abs(self.inside - 21)
        return (
            self.get_observation(),
            -error,
            False,
            self.minutes == 50,
            {"is_success": error < 0.5},
        )


def main() -> None:
    model = kronrl.A2C(Thermostat, seed=0, gamma=0.9).learn(100_000)
    print(f"success rate {model.metrics['rollout/success_rate']:.2f}")

    with tempfile.TemporaryDirectory() as directory:
        model.save(Path(directory, "thermostat.safetensors"))
        model = kronrl.A2C.load(Path(directory, "thermostat.safetensors"))
    power, _ = model.predict([21, 6], deterministic=True)
    print(f"at 21 degrees with 6 outside: {power[0]:.2f} kW, where 1.5 holds the temperature")


if __name__ == "__main__":
    main()
