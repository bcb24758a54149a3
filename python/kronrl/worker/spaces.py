"""Flattens Gymnasium spaces into components, and converts flat actions to Gymnasium's types."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from .channel import EnvContractError

Array = NDArray[Any]
ComponentPath = tuple[str | int, ...]

FLOAT32_MAX = float(np.finfo(np.float32).max)
# An integer Box action is categorical, with at most this many values per element.
MAX_INTEGER_BOX_VALUES = 1024
# A two-dimensional uint8 or bool array is an image if both dimensions are at least this.
MIN_GRAYSCALE_IMAGE_SIZE = 8


@dataclass
class SpaceComponent:
    """A leaf space, with its path through the enclosing Dict and Tuple spaces."""

    path: ComponentPath
    space: Any
    kind: Any

    def __post_init__(self) -> None:
        self.name = ".".join(map(str, self.path))
        self.shape = tuple(int(length) for length in self.space.shape)
        self.size = math.prod(self.shape)
        self.is_image = "image" in self.kind

    def to_dict(self) -> dict[str, Any]:
        return {"name": self.name, "shape": self.shape, "kind": self.kind}

    def extract(self, value: Any) -> Any:
        """Returns this component of a nested observation or mask."""
        try:
            for key in self.path:
                value = value[key]
        except (LookupError, TypeError):
            raise EnvContractError(
                f"omitted the component `{self.name}`, which its space declares"
            ) from None
        return value


def _iter_leaf_spaces(
    space: Any, space_name: str, path: ComponentPath = ()
) -> Iterator[tuple[ComponentPath, Any]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        items = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for key, child in items:
            yield from _iter_leaf_spaces(child, space_name, (*path, key))
    elif isinstance(
        space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
    ):
        yield path, space
    else:
        location = f" at `{'.'.join(map(str, path))}`" if path else ""
        raise EnvContractError(
            f"has an unsupported {space_name} space{location}: {type(space).__name__}\n"
            "  use Gymnasium's Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of"
            " those"
        )


def _get_discrete_kind(space: Any) -> dict[str, Any]:
    sizes: Any
    if isinstance(space, spaces.Box):
        starts = space.low.astype(float)
        sizes = space.high.astype(float) - starts + 1
        if np.any(sizes > MAX_INTEGER_BOX_VALUES):
            raise EnvContractError(
                f"has an integer Box action with more than {MAX_INTEGER_BOX_VALUES} values"
            )
    elif isinstance(space, spaces.MultiBinary):
        sizes, starts = np.full(space.shape, 2), np.zeros(space.shape)
    else:
        sizes, starts = space.n if isinstance(space, spaces.Discrete) else space.nvec, space.start
    pairs = zip(np.ravel(sizes), np.ravel(starts), strict=True)
    return {"discrete": [{"n": int(n), "start": int(start)} for n, start in pairs]}


def _get_observation_kind(space: Any) -> Any:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return _get_discrete_kind(space)
    shape = space.shape
    is_grayscale = len(shape) == 2 and min(shape) >= MIN_GRAYSCALE_IMAGE_SIZE
    is_bytes = isinstance(space, spaces.Box) and space.dtype in (np.uint8, np.bool_)
    if not is_bytes or not (is_grayscale or len(shape) == 3):
        return "real"
    # The channel axis is the first or the last, whichever differs from the other two. If all three
    # differ, it is the shorter of them.
    channels_first = is_grayscale or (
        shape[0] != shape[1] and (shape[1] == shape[2] or shape[0] < shape[2])
    )
    return {
        "image": {
            "channels_first": bool(channels_first),
            "max": max(1, int(space.high.max(initial=0))),
        }
    }


def _round_bounds_inward(bounds: Array, direction: float) -> list[float]:
    """Rounds `bounds` to float32 in `direction`, so that a clipped action is inside the space."""
    exact = np.clip(bounds.astype(float).ravel(), -FLOAT32_MAX, FLOAT32_MAX)
    rounded = exact.astype(np.float32)
    is_outside = rounded < exact if direction > 0 else rounded > exact
    rounded[is_outside] = np.nextafter(rounded[is_outside], np.float32(direction))
    return [float(bound) for bound in rounded]


def _get_action_kind(space: Any) -> Any:
    if not isinstance(space, spaces.Box) or not np.issubdtype(space.dtype, np.floating):
        return _get_discrete_kind(space)
    pairs = zip(
        _round_bounds_inward(space.low, math.inf),
        _round_bounds_inward(space.high, -math.inf),
        strict=True,
    )
    return {"real": [sorted(pair) for pair in pairs]}


class Spaces:
    """The observation and action spaces of one environment, as lists of components."""

    def __init__(self, observation_space: Any, action_space: Any) -> None:
        self.observation_components = [
            SpaceComponent(path, leaf, _get_observation_kind(leaf))
            for path, leaf in _iter_leaf_spaces(observation_space, "observation")
        ]
        self.action_components = [
            SpaceComponent(path, leaf, _get_action_kind(leaf))
            for path, leaf in _iter_leaf_spaces(action_space, "action")
        ]
        self.discrete_components = [
            component for component in self.action_components if "discrete" in component.kind
        ]
        self.category_count = sum(
            categorical["n"]
            for component in self.discrete_components
            for categorical in component.kind["discrete"]
        )
        self._action_space = action_space

    def to_dict(self, has_action_masks: bool) -> dict[str, Any]:
        return {
            "observation": [component.to_dict() for component in self.observation_components],
            "action": [component.to_dict() for component in self.action_components],
            "masked": has_action_masks,
        }

    def to_batched_action(self, rows: Array) -> Any:
        """Converts `rows`, `[env_count, action_size]`, to a vector environment's action."""
        return _unflatten_action(self._action_space, iter(self._split_by_component(rows)).__next__)

    def to_env_actions(self, rows: Array) -> Any:
        """Converts each row to an action with the structure of `action_space.sample()`."""
        columns: list[Any] = [
            column.tolist()
            if isinstance(component.space, spaces.Discrete)
            else [column[env_index, ...] for env_index in range(len(rows))]
            for component, column in zip(
                self.action_components, self._split_by_component(rows), strict=True
            )
        ]
        if not self.action_components[0].path:
            return columns[0]
        return [
            _unflatten_action(self._action_space, iter(row).__next__)
            for row in zip(*columns, strict=True)
        ]

    def _split_by_component(self, rows: Array) -> Iterator[Array]:
        start = 0
        for component in self.action_components:
            values = rows[:, start : start + component.size].astype(component.space.dtype)
            yield values.reshape(len(rows), *component.shape)
            start += component.size

    def flatten_mask(self, mask: Any) -> Array:
        """Returns one flag per category, from a flat mask or one nested like the action."""
        if isinstance(mask, dict):
            mask = [component.extract(mask) for component in self.discrete_components]
        flat = _flatten_nested(mask)
        if flat.size != self.category_count:
            raise EnvContractError(
                f"returned an action mask of size {flat.size}, expected {self.category_count}"
            )
        return flat.astype(bool)


def _flatten_nested(nested: Any) -> Array:
    if isinstance(nested, list | tuple) and not all(map(np.isscalar, nested)):
        return np.concatenate([_flatten_nested(child) for child in nested])
    return np.zeros(0) if nested is None else np.ravel(nested)


def _unflatten_action(space: Any, next_leaf: Callable[[], Any]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _unflatten_action(child, next_leaf) for key, child in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple([_unflatten_action(child, next_leaf) for child in space.spaces])
    return next_leaf()
