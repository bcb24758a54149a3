"""Adapters for environment objects and factories that run in the caller's interpreter."""

import json
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from .worker.spaces import Array
from .worker.sync_envs import SyncEnvList, apply_time_limit
from .worker.vector_envs import ALL_ENVS, EnvPoolAdapter, VectorEnvAdapter


class GymVectorEnvAdapter(VectorEnvAdapter):
    """A Gymnasium vector environment, in any autoreset mode."""

    def __init__(self, env: Any, seeds: list[int], info_keys: list[str]) -> None:
        self.autoreset_mode = AutoresetMode(
            env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        )
        # Every vector environment accepts one integer seed, and most add the index to it.
        observations, info = env.reset(seed=seeds[0] >> 34)
        self.has_mask_method = hasattr(env, "call") and all(
            env.call("has_wrapper_attr", "action_masks")
        )
        super().__init__(env, len(seeds), info_keys, self.has_mask_method or "action_mask" in info)
        self.store_reset(observations, info)
        self.awaiting_autoreset = np.zeros(len(seeds), bool)

    def store_reset(self, observations: Any, info: dict[str, Any]) -> None:
        self.buffer.observations.write(ALL_ENVS, observations, batch_ndim=1)
        self.store_masks(info, np.ones_like(self.buffer.terminated))

    def store_masks(self, info: dict[str, Any], env_mask: Array) -> None:
        if self.buffer.has_action_masks:
            masks = self.pool.call("action_masks") if self.has_mask_method else info["action_mask"]
            for env_index in env_mask.nonzero()[0].tolist():
                self.buffer.masks[env_index] = self.spaces.flatten_mask(
                    _select_row(masks, env_index)
                )

    def get_final_info(self, info: dict[str, Any], env_index: int) -> dict[str, Any]:
        info = info["final_info"] if self.autoreset_mode == AutoresetMode.SAME_STEP else info
        keys = [key for key in self.buffer.info_keys if key in info]
        return {
            key: info[key][env_index]
            for key in keys
            if f"_{key}" not in info or info[f"_{key}"][env_index]
        }

    def step(self, actions: Array) -> None:
        buffer, final_observations = self.buffer, self.buffer.final_observations
        previous_observations = [view.copy() for _, view in buffer.observations.views]
        done_indices, info = self.step_pool(actions)
        done = buffer.terminated | buffer.truncated
        self.store_masks(info, ~done | (self.autoreset_mode == AutoresetMode.SAME_STEP))
        if self.autoreset_mode == AutoresetMode.SAME_STEP:
            for env_index in done_indices:
                final_observations.write(env_index, info["final_obs"][env_index])
            return
        final_observations.copy_rows_from(buffer.observations, done_indices)
        if self.autoreset_mode == AutoresetMode.NEXT_STEP:
            # The next step only resets these. Until then, repeat the last non-final observation.
            buffer.is_autoreset_step[:], self.awaiting_autoreset = self.awaiting_autoreset, done
            for (_, view), previous in zip(
                buffer.observations.views, previous_observations, strict=True
            ):
                view[done_indices] = previous[done_indices]
        elif len(done_indices):
            observations, info = self.pool.reset(options={"reset_mask": done})
            buffer.observations.write(ALL_ENVS, observations, batch_ndim=1)
            self.store_masks(info, done)


def _select_row(batched: Any, env_index: int) -> Any:
    if isinstance(batched, dict):
        return {
            key: _select_row(child, env_index) for key, child in batched.items() if key[0] != "_"
        }
    return batched[env_index]


class InProcessEnvAdapter:
    """The interface that the native module calls, with a worker process's payload format."""

    def __init__(
        self, envs: SyncEnvList | EnvPoolAdapter | GymVectorEnvAdapter, name: str, owns_envs: bool
    ) -> None:
        self.envs, self.name, self.owns_envs = envs, name, owns_envs
        self.spaces = json.dumps(envs.spaces.to_dict(envs.buffer.has_action_masks))

    def reset(self, _: bytes) -> bytes:
        """Returns the initial observations. The environments were reset on construction."""
        return b"".join(self.envs.buffer.serialize_and_clear())

    def step(self, actions: bytes) -> bytes:
        env_count = len(self.envs.buffer.rewards)
        self.envs.step(np.frombuffer(actions, np.float32).reshape(env_count, -1))
        return b"".join(self.envs.buffer.serialize_and_clear())

    def close(self) -> None:
        if self.owns_envs:
            self.envs.close()


class InProcessEnvFactory:
    """Creates the adapter for the caller's environment, given one seed per sub-environment."""

    def __init__(self, env: Any, settings: dict[str, Any]) -> None:
        if not (isinstance(env, gymnasium.Env | VectorEnv) or callable(env)):
            raise TypeError(
                "env must be an id, a Gymnasium environment or vector environment, an EnvPool, or a"
                f" function that creates an environment, not {type(env).__name__}"
            )
        env_settings = settings | {
            key.removeprefix("env."): value for key, value in settings.items()
        }
        env_settings |= settings.get("env", {})
        self.env, self.max_episode_steps = env, env_settings.get("max_episode_steps")
        keys = env_settings.get("info_keys", [])
        self.info_keys = [keys] if isinstance(keys, str) else keys
        unsupported_keys = {"kwargs", "wrappers", "workers", "timeout"}
        unsupported_keys |= {"max_episode_steps"} if isinstance(env, VectorEnv) else set()
        if rejected_keys := unsupported_keys & env_settings.keys():
            raise ValueError(
                f"`{min(rejected_keys)}` has no effect when `env` is an object or a factory"
            )

        self.env_count = _get_env_count(env)
        self.registered_id = _get_registered_id(env)

    def __call__(self, seeds: list[int]) -> InProcessEnvAdapter:
        env, keys = self.env, self.info_keys
        envs: SyncEnvList | EnvPoolAdapter | GymVectorEnvAdapter
        if hasattr(env, "all_env_ids"):
            envs = EnvPoolAdapter(env, keys)
        elif isinstance(env, VectorEnv):
            envs = GymVectorEnvAdapter(env, seeds, keys)
        else:
            instances = [env] if self.env_count else [env() for _ in seeds]
            wrapped = [apply_time_limit(instance, self.max_episode_steps) for instance in instances]
            envs, env = SyncEnvList(wrapped, seeds, keys), instances[0]
        return InProcessEnvAdapter(
            envs, _get_registered_id(env) or type(env).__name__, owns_envs=not self.env_count
        )


def _get_env_count(env: Any) -> int | None:
    """Returns the sub-environment count of an environment object, or None for a factory."""
    if hasattr(env, "all_env_ids"):
        return len(env)
    return getattr(env, "num_envs", 1) if isinstance(env, gymnasium.Env | VectorEnv) else None


def _get_registered_id(env: Any) -> str:
    """Returns the registered id that recreates `env` exactly, or an empty string.

    The id is stored in the policy file, and `kronrl eval` and `resume` use it unverified.
    """
    spec: Any = getattr(env, "spec", None)
    registered = gymnasium.registry.get(getattr(spec, "id", ""))
    if registered is None or spec.additional_wrappers or isinstance(env, VectorWrapper):
        return ""
    ignored_keys = ("render_mode", "num_envs", "vectorization_mode", "vector_kwargs")
    kwargs = {key: value for key, value in spec.kwargs.items() if key not in ignored_keys}
    # Compare the reprs, because == on array arguments is elementwise.
    has_default_kwargs = repr(kwargs) == repr(registered.kwargs)
    return (
        str(spec.id)
        if has_default_kwargs and spec.max_episode_steps == registered.max_episode_steps
        else ""
    )
