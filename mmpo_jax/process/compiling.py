"""Watches JAX compile."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax

_PREFIX = "/jax/core/compile/"  # of the events of tracing, lowering and compiling
_BACKEND = f"{_PREFIX}backend_compile_duration"


@dataclasses.dataclass
class Compiles:
    seconds: float = 0.0  # of tracing, lowering, and compiling or reading from the disk cache
    programs: list[str] = dataclasses.field(default_factory=list)


@contextlib.contextmanager
def watch(show: Callable[[str], None] = lambda name: None) -> Iterator[Compiles]:
    """Adds up what is compiled meanwhile. `show` gets a program's name as its compilation starts, and "" as it ends."""
    compiles = Compiles()
    depth = 0  # tracing one function traces those that it calls

    def started(event: str, value: float, **details: Any) -> None:
        nonlocal depth
        if event.startswith(_PREFIX):
            depth += 1
        if event == _BACKEND:
            compiles.programs.append(details["fun_name"].removeprefix("jit(").removesuffix(")"))
            show(compiles.programs[-1])

    def ended(event: str, duration_secs: float, **details: Any) -> None:
        nonlocal depth
        if event.startswith(_PREFIX):
            depth = max(0, depth - 1)
            if depth == 0:
                compiles.seconds += duration_secs
        if event == _BACKEND:
            show("")

    jax.monitoring.register_scalar_listener(started)
    jax.monitoring.register_event_duration_secs_listener(ended)
    try:
        yield compiles
    finally:
        jax.monitoring.unregister_scalar_listener(started)
        jax.monitoring.unregister_event_duration_listener(ended)
