"""Train and measure the memory of long-horizon LLM agents. Subpackages load on first use."""

import importlib
import sys
from types import ModuleType

from mmpo_jax import moved

__version__ = "0.1.0"
__all__ = [
    "agents",
    "algorithms",
    "backends",
    "banks",
    "checkup",
    "config",
    "data",
    "errors",
    "evaluation",
    "kernels",
    "methods",
    "models",
    "planning",
    "reporting",
    "rollout",
    "runs",
    "scoring",
    "tasks",
    "training",
]

sys.meta_path.append(moved.OldModules())


def __getattr__(name: str) -> ModuleType:
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
