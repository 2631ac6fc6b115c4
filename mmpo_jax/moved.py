"""Keeps released names and modules importable from where they were. Each is loaded only when it is asked for."""

import importlib
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

# The released module, and its successor. Names that were in no `__all__` may have moved on or gone.
MODULES = {
    "agents.experience": "methods.romerl.agent",
    "agents.reflection": "methods.rmm.reflection",
    "agents.reflective": "methods.rmm.memory",
    "evaluation.comparison": "reporting.comparison",
    "evaluation.plots": "reporting.plots",
    "evaluation.reporting": "reporting.page",
    "evaluation.setup": "experiment.setup",
    "evaluation.tables": "reporting.tables",
    "rollout.belief": "algorithms.probe",
    "rollout.blocks": "backends.engine.blocks",
    "rollout.cache": "backends.engine.cache",
    "rollout.decode": "backends.engine.decode",
    "rollout.direct": "backends.direct",
    "rollout.endpoint": "backends.endpoint",
    "rollout.engine": "backends.engine.engine",
    "rollout.prefill": "backends.engine.prefill",
    "rollout.rescoring": "backends.engine.scoring",
    "rollout.reuse": "backends.engine.reuse",
    "rollout.sampling": "rollout.requests",
    "rollout.scripted": "backends.scripted",
    "runs.cluster": "process.cluster",
    "runs.policy": "experiment.models",
    "runs.runtime": "process.runtime",
    "runs.settings": "experiment.settings",
    "runs.sources": "experiment.sources",
    "runs.terminal": "process.terminal",
    "training.credit": "algorithms.credit",
    "training.experiment": "experiment.building",
}


def lazy_names(package: str, homes: Mapping[str, str]) -> Callable[[str], Any]:
    """A `__getattr__` for `package`. `homes` gives the module, within mmpo_jax, in which each name lives."""

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"mmpo_jax.{homes[name]}"), name)

    return find


class OldModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Makes the import of a module in `MODULES` give its successor."""

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        package, _, name = fullname.partition(".")
        if package == "mmpo_jax" and name in MODULES:
            return importlib.machinery.ModuleSpec(fullname, self)
        return None

    def exec_module(self, module: ModuleType) -> None:
        successor = MODULES[module.__name__.removeprefix("mmpo_jax.")]
        sys.modules[module.__name__] = importlib.import_module(f"mmpo_jax.{successor}")
