"""A2C with K-FAC natural gradients and coagent networks.

model = kronrl.A2C("CartPole-v1", update="coagent").learn(100_000)
action, _ = model.predict(observation, deterministic=True)
"""

from . import _libtorch  # noqa: F401  (must be imported before the native module)
from ._model import A2C
from ._native import __version__

__all__ = ["A2C", "__version__"]
