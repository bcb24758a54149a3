"""Loads torch's libraries for the native module, without the cost of `import torch`."""

import ctypes
import importlib.metadata
from pathlib import Path

REQUIRED_VERSION_PREFIX = "2.11."

_torch = importlib.metadata.distribution("torch")
if not _torch.version.startswith(REQUIRED_VERSION_PREFIX):
    raise ImportError(
        f"kronrl requires torch {REQUIRED_VERSION_PREFIX}x, but torch {_torch.version} is installed"
    )
ctypes.CDLL(str(Path(str(_torch.locate_file("torch/lib"))) / "libtorch_cpu.so"))
