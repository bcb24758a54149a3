"""The package's build backend: maturin, with LIBTORCH set to the build's torch wheel."""

import importlib.metadata
import os
from typing import Any

import maturin
from maturin import (  # noqa: F401
    build_sdist,
    get_requires_for_build_editable,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
    prepare_metadata_for_build_wheel,
)


def _set_default_libtorch() -> None:
    if "LIBTORCH" not in os.environ:
        os.environ["LIBTORCH"] = str(importlib.metadata.distribution("torch").locate_file("torch"))


def build_wheel(*args: Any, **kwargs: Any) -> str:
    _set_default_libtorch()
    return str(maturin.build_wheel(*args, **kwargs))


def build_editable(*args: Any, **kwargs: Any) -> str:
    _set_default_libtorch()
    return str(maturin.build_editable(*args, **kwargs))
