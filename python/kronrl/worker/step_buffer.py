"""Buffers for one step of every sub-environment, in the layout that kronrl deserializes."""

import json
import math
from typing import Any

import numpy as np

from .channel import EnvContractError
from .spaces import Array, SpaceComponent, Spaces


class ObservationBuffer:
    """float32 values `[env_count, value_count]`, then uint8 `[env_count, *shape]` per image."""

    def __init__(self, spaces: Spaces, env_count: int) -> None:
        components = spaces.observation_components
        value_count = sum(component.size for component in components if not component.is_image)
        pixel_count = sum(component.size for component in components if component.is_image)
        self.data = bytearray(env_count * (4 * value_count + pixel_count))
        values = np.frombuffer(self.data, np.float32, env_count * value_count)
        values = values.reshape(env_count, value_count)
        column, offset = 0, values.nbytes
        self.views: list[tuple[SpaceComponent, Array]] = []
        for component in components:
            view: Array
            if component.is_image:
                view = np.frombuffer(self.data, np.uint8, env_count * component.size, offset)
                offset += view.nbytes
            else:
                view = values[:, column : column + component.size]
                column += component.size
            self.views.append((component, view.reshape(env_count, *component.shape)))

    def write(self, env_indices: Any, observation: Any, batch_ndim: int = 0) -> None:
        """Stores one observation, or with `batch_ndim` = 1 one for each of `env_indices`."""
        for component, view in self.views:
            value = np.asarray(component.extract(observation) if component.path else observation)
            shape = value.shape[batch_ndim:]
            is_valid_dtype = value.dtype.kind in ("uib" if component.is_image else "fuib")
            if shape != component.shape or not is_valid_dtype:
                if not is_valid_dtype or math.prod(shape) * component.size != 1:
                    label = f" `{component.name}`" if component.name else ""
                    raise EnvContractError(
                        f"returned {value.dtype} {shape} as its observation{label},"
                        f" whose space is {component.space}"
                    )
                value = value.reshape(value.shape[:batch_ndim] + component.shape)
            view[env_indices] = value

    def copy_rows_from(self, source: "ObservationBuffer", env_indices: Any) -> None:
        for (_, view), (_, source_view) in zip(self.views, source.views, strict=True):
            view[env_indices] = source_view[env_indices]


class StepBuffer:
    """Rewards, flags, masks and observations, followed by optional final observations and info."""

    def __init__(
        self, spaces: Spaces, env_count: int, has_action_masks: bool, info_keys: list[str]
    ) -> None:
        self.has_action_masks = has_action_masks
        self.info_keys = list(dict.fromkeys(["is_success", *info_keys]))
        mask_size = spaces.category_count if has_action_masks else 0
        self.header = bytearray(env_count * (8 + 4 + mask_size))
        self.rewards = np.frombuffer(self.header, np.float64, env_count)
        flags = np.frombuffer(self.header, np.bool_, offset=8 * env_count)
        self.flags = flags[: 4 * env_count].reshape(4, env_count)
        self.terminated, self.truncated, self.life_lost, self.is_autoreset_step = self.flags
        self.masks = flags[4 * env_count :].reshape(env_count, mask_size)
        self.observations = ObservationBuffer(spaces, env_count)
        self.final_observations = ObservationBuffer(spaces, env_count)
        # Each item is (env_index, key, value), or {"violation": description}.
        self.info: list[tuple[int, str, float] | dict[str, str]] = []

    def record_info(self, env_index: int, info: dict[str, Any]) -> None:
        """Records the finite values of `info_keys` from the info of an episode's final step."""
        for key in self.info_keys:
            if info.get(key) is not None:
                value = to_scalar(info[key], f"info[{key!r}]")
                if math.isfinite(value):
                    self.info.append((env_index, key, value))

    def serialize_and_clear(self) -> list[bytes | bytearray]:
        """Returns the chunks of the message payload, and clears the flags and info."""
        chunks: list[bytes | bytearray] = [bytes(self.header), self.observations.data]
        if any(self.truncated.tobytes()):
            chunks.append(self.final_observations.data)
        if self.info:
            chunks.append(json.dumps(self.info).encode())
        self.flags.fill(False)
        self.info.clear()
        return chunks


def to_scalar(value: Any, field_name: str) -> float:
    """Converts a numeric scalar or a one-element array to a float."""
    array = np.asarray(value)
    if array.size != 1 or array.dtype.kind not in "fuib":
        raise EnvContractError(
            f"returned {value!r} as its {field_name}, which must be a numeric scalar"
        )
    return float(array.item())
