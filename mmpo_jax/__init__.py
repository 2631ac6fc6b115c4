"""Train and measure the memory of long-horizon LLM agents. Subpackages load on first use."""

import importlib
from types import ModuleType

__version__ = "0.1.0"
__all__ = [
    "agents",
    "banks",
    "checkup",
    "config",
    "data",
    "errors",
    "evaluation",
    "kernels",
    "models",
    "planning",
    "rollout",
    "runs",
    "scoring",
    "tasks",
    "training",
]


def __getattr__(name: str) -> ModuleType:
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
