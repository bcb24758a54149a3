"""Adapters for natively vectorized environments, EnvPool and ALE, with one thread per worker."""

import difflib
import importlib
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

from .channel import EnvContractError, UnknownEnvError
from .spaces import Array, Spaces
from .step_buffer import StepBuffer
from .sync_envs import FALLBACK_MAX_EPISODE_STEPS

ALL_ENVS = slice(None)
DEFAULT_FRAME_SKIP = 4


def make_unknown_id_error(name: str, known_ids: Iterable[str], library: str) -> UnknownEnvError:
    matches = difflib.get_close_matches(name, known_ids, 1)
    suggestion = "".join(f"\n  did you mean `{match}`?" for match in matches)
    return UnknownEnvError(f"is not known to {library}{suggestion}")


class VectorEnvAdapter:
    """Base class of the adapters. An Atari game is one episode, and a lost life is a flag."""

    def __init__(
        self, pool: Any, env_count: int, info_keys: list[str], has_action_masks: bool = False
    ) -> None:
        self.pool = pool
        self.spaces = Spaces(pool.single_observation_space, pool.single_action_space)
        self.buffer = StepBuffer(
            self.spaces, env_count, has_action_masks and self.spaces.category_count > 0, info_keys
        )
        self.lives: Array | None = None

    def store_reset(self, observations: Any, info: dict[str, Any]) -> None:
        self.buffer.observations.write(ALL_ENVS, observations, batch_ndim=1)
        self.lives = info["lives"].copy() if "lives" in info else None

    def reset(self) -> None:
        self.store_reset(*self.pool.reset())

    def step_pool(self, actions: Array) -> tuple[Array, dict[str, Any]]:
        """Steps every sub-environment. Returns the indices of those that are done, and the info."""
        buffer = self.buffer
        observations, rewards, terminated, truncated, info = self.pool.step(
            self.spaces.to_batched_action(actions)
        )
        buffer.observations.write(ALL_ENVS, observations, batch_ndim=1)
        buffer.rewards[:] = rewards
        buffer.terminated[:] = terminated
        buffer.truncated[:] = truncated
        done = terminated | truncated
        if self.lives is not None:
            buffer.life_lost[:] = (info["lives"] < self.lives) & ~done
            self.lives[:] = info["lives"]
        done_indices = done.nonzero()[0]
        for env_index in done_indices.tolist():
            buffer.record_info(env_index, self.get_final_info(info, env_index))
        return done_indices, info

    def get_final_info(self, info: dict[str, Any], env_index: int) -> dict[str, Any]:
        return {key: info[key][env_index] for key in self.buffer.info_keys if key in info}

    def close(self) -> None:
        pass


class EnvPoolAdapter(VectorEnvAdapter):
    """A synchronous EnvPool, converted to same-step autoreset."""

    def __init__(self, pool: Any, info_keys: list[str]) -> None:
        if pool.is_async:
            raise EnvContractError("is an asynchronous EnvPool: leave `batch_size` unset")
        super().__init__(pool, len(pool), info_keys)
        self.reset()

    @classmethod
    def from_request(cls, request: dict[str, Any]) -> "EnvPoolAdapter":
        envpool = importlib.import_module("envpool")
        task, kwargs = request["task"], request["kwargs"]
        if task not in envpool.list_all_envs():
            raise make_unknown_id_error(task, envpool.list_all_envs(), "EnvPool")
        seeds = [seed >> 33 for seed in request["seeds"]]
        with warnings.catch_warnings():
            # EnvPool gives float64 bounds to float32 spaces, and Gymnasium warns about each.
            warnings.filterwarnings("ignore", message=".*precision lowered")
            default_limit = envpool.make_spec(task, **kwargs).config.max_episode_steps
            is_unlimited = default_limit >= 2**31 - 1
            max_episode_steps = request["max_episode_steps"] or (
                FALLBACK_MAX_EPISODE_STEPS if is_unlimited else default_limit
            )
            kwargs = kwargs | {"max_episode_steps": max_episode_steps, "env_seed": seeds}
            if request["mode"] == "render":
                kwargs["render_mode"] = "rgb_array"
            pool = envpool.make(task, "gymnasium", num_envs=len(seeds), num_threads=1, **kwargs)
            return cls(pool, request["info_keys"])

    def step(self, actions: Array) -> None:
        done_indices, _ = self.step_pool(actions)
        if len(done_indices):
            # Without an explicit reset, EnvPool would use the next step for its autoreset.
            self.buffer.final_observations.copy_rows_from(self.buffer.observations, done_indices)
            observations, info = self.pool.reset(done_indices)
            self.buffer.observations.write(info["env_id"], observations, batch_ndim=1)
            if self.lives is not None:
                self.lives[info["env_id"]] = info["lives"]

    def render(self) -> Any:
        return self.pool.render()[0]


class AtariAdapter(VectorEnvAdapter):
    """ALE with its own preprocessing: 84x84 grayscale, frame skip 4 and frame stack 4."""

    def __init__(self, request: dict[str, Any]) -> None:
        ale = importlib.import_module("ale_py.vector_env")
        roms = importlib.import_module("ale_py.roms").get_all_rom_ids()
        rom_by_game = {rom.title().replace("_", ""): rom for rom in roms}
        normalized_name = request["task"].replace("_", "").lower()
        rom = next(
            (rom for game, rom in rom_by_game.items() if game.lower() == normalized_name), None
        )
        if rom is None:
            raise make_unknown_id_error(request["task"], rom_by_game, "ALE")
        kwargs = request["kwargs"]
        if request["max_episode_steps"]:
            max_frames = request["max_episode_steps"] * kwargs.get("frameskip", DEFAULT_FRAME_SKIP)
            kwargs = kwargs | {"max_num_frames_per_episode": min(max_frames, 2**31 - 1)}
        # Fixed, so that `kwargs` cannot clip the reported score or split a game into episodes.
        pool = ale.AtariVectorEnv(
            rom,
            len(request["seeds"]),
            num_threads=1,
            autoreset_mode="SameStep",
            reward_clipping=False,
            episodic_life=False,
            life_loss_info=False,
            **kwargs,
        )
        super().__init__(pool, len(request["seeds"]), request["info_keys"])
        self.store_reset(*pool.reset(seed=np.array([seed >> 33 for seed in request["seeds"]])))

    def step(self, actions: Array) -> None:
        done_indices, info = self.step_pool(actions)
        if len(done_indices):
            self.buffer.final_observations.write(
                done_indices, info["final_obs"][done_indices], batch_ndim=1
            )

    def render(self) -> Any:
        """Returns the newest frame of the policy's observation, as RGB."""
        frame = self.buffer.observations.views[0][1][0, -1]
        return frame if frame.ndim == 3 else np.dstack([frame] * 3)
