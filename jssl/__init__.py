"""DINOv3 self-supervised training in JAX.

The public interface is `load`, `base_config`, the command line and the config keys. Every other module is internal.
"""

import importlib
import os
from typing import Any

__version__ = "0.1.0"
__all__ = ["base_config", "load"]


def load(source: str | os.PathLike[str], **options: Any) -> Any:
    """A jitted encoder from a work folder, an export, a weights file or a Hugging Face hub name."""
    return importlib.import_module("jssl.weights").load(os.fspath(source), **options)


def base_config(name: str | os.PathLike[str]) -> Any:
    """The ConfigDict of a shipped config, such as `vitl`, or of a Python or YAML file, for another to build on."""
    return importlib.import_module("jssl.tasks").read(os.fspath(name))
