"""Converts observations to a policy's flat input, and its output to Gymnasium actions."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ._native import InferencePolicy


class Predictor:
    def __init__(self, policy: InferencePolicy) -> None:
        self.policy = policy
        spaces = json.loads(policy.spaces())
        self.has_action_masks: bool = spaces["masked"]
        self.observation_components = [
            (component["name"], tuple(component["shape"]), "image" in component["kind"])
            for component in spaces["observation"]
        ]
        self.action_components = []
        start = 0
        for component in spaces["action"]:
            columns = slice(start, start := start + math.prod(component["shape"]))
            dtype = np.int64 if "discrete" in component["kind"] else np.float32
            self.action_components.append(
                (component["name"], tuple(component["shape"]), columns, dtype)
            )

    def select_actions(self, observation: Any, masks: Any, deterministic: bool) -> Any:
        arrays_by_name = (
            dict(_iter_nodes("", observation))
            if self.observation_components[0][0]
            else {"": observation}
        )
        values, images = [], []
        batch_shape: tuple[int, ...] = ()
        for name, shape, is_image in self.observation_components:
            if name not in arrays_by_name:
                raise ValueError(f"the observation has no component `{name}`")
            array = np.asarray(arrays_by_name[name], None if is_image else np.float32)
            batch_shape = array.shape[:1] if array.ndim > len(shape) else ()
            if array.shape != batch_shape + shape or (is_image and array.dtype.kind not in "uib"):
                expected_type = "integers" if is_image else "numbers"
                raise ValueError(
                    f"the observation {name} is {array.dtype} {array.shape}, but the policy expects"
                    f" {expected_type} of shape {shape}, or a batch of them"
                )
            if is_image:
                images.append(array.astype(np.uint8).tobytes())
            else:
                values.append(array)
        if masks is not None and not self.has_action_masks:
            raise ValueError("the policy was trained without action masks")

        batch_size = batch_shape[0] if batch_shape else 1
        if len(values) > 1:
            values = [np.hstack([array.reshape(batch_size, -1) for array in values])]
        value_bytes = values[0].tobytes() if values else b""
        mask_bytes = b"" if masks is None else np.asarray(masks, bool).tobytes()
        rows = np.frombuffer(
            self.policy.act(batch_size, value_bytes, images, mask_bytes, deterministic), np.float32
        )
        if not self.action_components[0][0]:
            _, shape, _, dtype = self.action_components[0]
            # Indexing with () converts a 0-d array to a scalar, as `Discrete.sample` returns.
            action = rows.astype(dtype).reshape(batch_shape + shape)
            return action[()] if dtype is np.int64 else action
        rows = rows.reshape(batch_size, -1)
        return _unflatten(
            [
                (name.split("."), rows[:, columns].astype(dtype).reshape(batch_shape + shape))
                for name, shape, columns, dtype in self.action_components
            ]
        )


def _iter_nodes(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yields every node of a nested observation with its dotted name."""
    yield name, value
    if isinstance(value, Mapping | tuple):
        for key, child in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _iter_nodes(f"{name}.{key}" if name else str(key), child)


def _unflatten(components: list[tuple[list[str], Any]]) -> Any:
    """Builds nested dicts from `(path, value)` pairs, or tuples where the keys are 0, 1, ..."""
    if not components[0][0]:
        return components[0][1]
    keys = list(dict.fromkeys(path[0] for path, _ in components))
    children = [
        _unflatten([(path[1:], value) for path, value in components if path[0] == key])
        for key in keys
    ]
    is_tuple = keys == [str(index) for index in range(len(keys))]
    return tuple(children) if is_tuple else dict(zip(keys, children, strict=True))
