"""Gymnasium environments, stepped sequentially."""

import functools
import importlib.util
import inspect
import re
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium

from .channel import EnvContractError, UnknownEnvError
from .spaces import Array, Spaces
from .step_buffer import StepBuffer, to_scalar

# The time limit of an environment that defines none: 30 minutes of Atari.
FALLBACK_MAX_EPISODE_STEPS = 27_000


@functools.cache
def import_user_module(module: str) -> Any:
    """Imports a module by name, or a `.py` file, whose directory is added to `sys.path`."""
    if not module.endswith(".py"):
        sys.path.append(str(Path.cwd()))
        return importlib.import_module(module)
    path = Path(module).expanduser().absolute()
    if not path.is_file():
        raise EnvContractError(f"refers to the file {path}, which does not exist")
    sys.path.append(str(path.parent))
    # A unique module name keeps a file such as `random.py` from shadowing a library.
    name = f"kronrl_user_{import_user_module.cache_info().currsize}_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def resolve_wrapper(name: str) -> Any:
    """Resolves `Name` in gymnasium.wrappers, `module.Name`, `module:Name` or `file.py:Name`."""
    module, _, attribute = name.rpartition(":" if ":" in name else ".")
    wrapper_class = getattr(import_user_module(module or "gymnasium.wrappers"), attribute, None)
    if wrapper_class is None:
        raise EnvContractError(f"refers to the wrapper `{name}`, which does not exist")
    return wrapper_class


def make_env(request: dict[str, Any]) -> Any:
    module, _, name = request["task"].rpartition(":")
    kwargs, max_episode_steps = request["kwargs"], request["max_episode_steps"]
    render_kwargs = {"render_mode": "rgb_array"} if request["mode"] == "render" else {}
    factory = getattr(import_user_module(module), name, None) if module else None
    if callable(factory):
        accepts_render_mode = "render_mode" in inspect.signature(factory).parameters
        env = factory(**kwargs | (render_kwargs if accepts_render_mode else {}))
    else:
        env = make_registered_env(
            name, {"max_episode_steps": max_episode_steps} | kwargs | render_kwargs
        )
    for wrapper in request["wrappers"]:
        entry = wrapper if isinstance(wrapper, dict) else {"name": wrapper}
        env = resolve_wrapper(entry["name"])(env, **entry.get("kwargs", {}))
    return apply_time_limit(env, max_episode_steps)


def apply_time_limit(env: Any, max_episode_steps: int | None) -> Any:
    """Wraps `env` in `max_episode_steps`, or in the fallback limit if it has no time limit."""
    if not isinstance(env, gymnasium.Env):
        raise EnvContractError(f"is a {type(env).__name__}, not a gymnasium.Env")
    if max_episode_steps or not env.has_wrapper_attr("_max_episode_steps"):
        return gymnasium.wrappers.TimeLimit(env, max_episode_steps or FALLBACK_MAX_EPISODE_STEPS)
    return env


def make_registered_env(name: str, kwargs: dict[str, Any]) -> Any:
    if re.match(r"ALE/|\w+NoFrameskip-v", name):
        importlib.import_module("ale_py")
    try:
        with warnings.catch_warnings():
            # Otherwise every worker warns that a newer version of the task exists.
            warnings.filterwarnings("ignore", message=".*is out of date")
            return gymnasium.make(name, **{"disable_env_checker": True} | kwargs)
    except gymnasium.error.DependencyNotInstalled:
        raise
    except gymnasium.error.Error as error:
        raise UnknownEnvError(f"is not known to Gymnasium: {error}") from None


class SyncEnvList:
    """A list of Gymnasium environments with same-step autoreset."""

    @classmethod
    def from_request(cls, request: dict[str, Any]) -> "SyncEnvList":
        envs = [make_env(request) for _ in request["seeds"]]
        return cls(envs, request["seeds"], request["info_keys"], request["mode"] == "check")

    def __init__(
        self,
        envs: list[Any],
        seeds: list[int],
        info_keys: list[str],
        validates_observations: bool = False,
    ) -> None:
        self.envs, self.validates_observations = envs, validates_observations
        first_env = self.envs[0]
        self.spaces = Spaces(
            getattr(first_env, "observation_space", None), getattr(first_env, "action_space", None)
        )
        self.mask_methods: list[Callable[[], Any] | None] = [
            env.get_wrapper_attr("action_masks") if env.has_wrapper_attr("action_masks") else None
            for env in self.envs
        ]
        observation, info = reset_env(first_env, seeds[0])
        provides_masks = self.mask_methods[0] is not None or "action_mask" in info
        has_action_masks = provides_masks and self.spaces.category_count > 0
        self.buffer = StepBuffer(self.spaces, len(self.envs), has_action_masks, info_keys)
        self.store_observation(0, observation, info)
        for env_index in range(1, len(self.envs)):
            self.store_observation(env_index, *reset_env(self.envs[env_index], seeds[env_index]))

    def reset(self) -> None:
        for env_index, env in enumerate(self.envs):
            self.store_observation(env_index, *reset_env(env))

    def step(self, actions: Array) -> None:
        buffer = self.buffer
        pairs = zip(self.envs, self.spaces.to_env_actions(actions), strict=True)
        for env_index, (env, action) in enumerate(pairs):
            observation, reward, terminated, truncated, info = env.step(action)
            is_builtin_scalar = isinstance(reward, (float, int))
            buffer.rewards[env_index] = reward if is_builtin_scalar else to_scalar(reward, "reward")
            if terminated or truncated:
                buffer.flags[:2, env_index] = bool(terminated), bool(truncated)
                buffer.record_info(env_index, info)
                if not terminated:
                    # Store it before the reset, which may overwrite the same array.
                    buffer.final_observations.write(env_index, observation)
                observation, info = reset_env(env)
            self.store_observation(env_index, observation, info)

    def store_observation(self, env_index: int, observation: Any, info: dict[str, Any]) -> None:
        self.buffer.observations.write(env_index, observation)
        if self.buffer.has_action_masks:
            method = self.mask_methods[env_index]
            if method is None and "action_mask" not in info:
                raise EnvContractError(
                    "returned `action_mask` in its initial info, but not in a later one"
                )
            self.buffer.masks[env_index] = self.spaces.flatten_mask(
                method() if method else info["action_mask"]
            )
        if self.validates_observations:
            for component in self.spaces.observation_components:
                if not component.space.contains(component.extract(observation)):
                    violation = f"returned an observation outside its space, {component.space}"
                    self.buffer.info.append({"violation": violation})

    def render(self) -> Any:
        return self.envs[0].render()

    def close(self) -> None:
        for env in self.envs:
            env.close()


def reset_env(env: Any, seed: int | None = None) -> tuple[Any, dict[str, Any]]:
    result = env.reset(seed=seed)
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise EnvContractError(
            "must return (observation, info) from reset(), as Gymnasium defines it"
        )
    return result[0], result[1]
