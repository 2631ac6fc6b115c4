"""Holds SIGTERM and Ctrl-C back until the run is at a point where it can be saved."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

from mmpo_jax import hosts
from mmpo_jax.errors import Interrupted


@contextlib.contextmanager
def deferred() -> Iterator[Callable[[], None]]:
    """Gives a function that raises `Interrupted` once a signal has come to any host.

    A second Ctrl-C does not wait.
    """
    received: list[int] = []

    def note(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    def check() -> None:
        anywhere = [number for numbers in hosts.gather(received) for number in numbers]
        if anywhere:
            raise Interrupted(anywhere[0])

    handled = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, note) for number in handled}
    try:
        yield check
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
