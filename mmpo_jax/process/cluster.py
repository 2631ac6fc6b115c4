"""How a command's process joins the others that a launcher started, and how it leaves them."""

import contextlib
import os
import re
import sys
import threading
import traceback
from collections.abc import Iterator

from mmpo_jax import hosts
from mmpo_jax.errors import UserError

_SILENCE_SECONDS = 60  # with no heartbeat for this long, the runtime counts a process as dead and ends the others
_LEAVING_SECONDS = 10
_LOST = re.compile(r"Gloo|[Cc]oordination service|^JaxRuntimeError.*(DEADLINE_EXCEEDED|UNAVAILABLE|remote process)")


@contextlib.contextmanager
def joined(*, allowed: bool) -> Iterator[None]:
    """Joins the processes that MMPO_COORDINATOR names, if it is set. All but process 0 then print only errors."""
    address = os.environ.get("MMPO_COORDINATOR")
    if not address:
        yield
        return
    if not allowed:
        raise UserError("This command runs in one process. Run it without a launcher, and unset MMPO_COORDINATOR.")
    _join(address)
    try:
        with contextlib.ExitStack() as stack:
            if hosts.index():
                nowhere = stack.enter_context(open(os.devnull, "w", encoding="utf-8"))
                stack.enter_context(contextlib.redirect_stdout(nowhere))
                stack.enter_context(contextlib.redirect_stderr(nowhere))
            yield
    except Exception as error:
        # A normal exit waits for all processes, and the others may be blocked in a collective. So use `os._exit`.
        lost = next((cause for cause in (error.__cause__, error) if _LOST.search(repr(cause))), None)
        if lost:
            print(
                f"error: Process {hosts.index()} lost contact with another, which died or cannot be reached. Launch "
                f"the same command again to go on from the last checkpoint. The runtime said: {lost!s:.300}",
                file=sys.stderr,
            )
        elif isinstance(error, UserError):
            timer = threading.Timer(_LEAVING_SECONDS, os._exit, [2])
            timer.daemon = True
            timer.start()
            raise
        else:
            traceback.print_exc()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)


def _join(address: str) -> None:
    import jax

    jax.config.update("jax_enable_preemption_service", False)  # it would swallow a SIGTERM that comes before training
    if address == "tpu":  # only then may JAX ask the cloud's metadata server
        jax.distributed.initialize(heartbeat_timeout_seconds=_SILENCE_SECONDS)
        return
    count = os.environ.get("MMPO_PROCESSES", "")
    index = os.environ.get("MMPO_PROCESS", "")
    if not (re.fullmatch(r".+:\d+", address) and count.isdecimal() and index.isdecimal() and int(index) < int(count)):
        raise UserError(
            f"MMPO_COORDINATOR, MMPO_PROCESSES and MMPO_PROCESS are {address!r}, {count!r} and {index!r}. "
            "Give the first process's HOST:PORT, the number of processes, and this one's number from 0."
        )
    jax.distributed.initialize(
        address,
        int(count),
        int(index),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address if address.startswith("127.") else None,
        heartbeat_timeout_seconds=_SILENCE_SECONDS,
    )
    if jax.default_backend() == "cpu":
        # A CPU program from the disk cache may start a loop's collectives and later ones in any order, and deadlock.
        jax.config.update("jax_enable_compilation_cache", False)
        hosts.gather(None)  # the first collective has only 30 seconds to connect, so run it before loading data
