"""Times searching and adding in a bank of random vectors, and ends with a line of JSON.

example: python -m benchmarks.bank --memories=100000
"""

import argparse
import itertools
import json
import pathlib
import tempfile
import time

import numpy as np

from benchmarks import measure
from mmpo_jax.banks import Bank
from mmpo_jax.process import compiling

_PAGE, _REPEATS = 4096, 50


def time_bank(memories: int, width: int = 384) -> dict[str, float]:
    rng = np.random.default_rng(0)
    vectors = rng.standard_normal((memories + 2 * _REPEATS + 3, width), np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    with tempfile.TemporaryDirectory() as folder:
        path, fresh = pathlib.Path(folder, "bank.sqlite"), iter(vectors)
        with Bank(path, lambda texts: np.ones((len(texts), width))) as bank:
            with bank.transaction():
                for vector in itertools.islice(fresh, memories):
                    bank.add("a memory", vector=vector)
            started = time.perf_counter()
            bank.search(vectors[0], 20)
            first = time.perf_counter() - started
            search = measure.median_seconds(bank.search, vectors[0], 20, repeats=_REPEATS)
            plain = measure.median_seconds(lambda: np.argpartition(vectors @ vectors[0], -20), repeats=_REPEATS)
            with compiling.watch() as compiles:
                before = np.fromfile(path, np.uint8).reshape(-1, _PAGE)
                bank.add("one more", vector=next(fresh))
                after = np.fromfile(path, np.uint8).reshape(-1, _PAGE)
                pages = (after[: len(before)] != before).any(1).sum() + len(after) - len(before)
                add = measure.median_seconds(lambda: bank.add("more", vector=next(fresh)), repeats=_REPEATS)
                both = measure.median_seconds(
                    lambda: (bank.add("more", vector=(new := next(fresh))), bank.search(new, 20)), repeats=_REPEATS
                )
    seconds = {"first_search": first, "search": search, "numpy": plain, "add": add, "add_and_search": both}
    return {
        **{f"{name}_ms": round(1000 * value, 2) for name, value in seconds.items()},
        "search_over_numpy": round(search / plain, 2),
        "pages": len(before),
        "pages_changed_by_an_add": int(pages),
        "programs_compiled_by_adding": len(compiles.programs),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--memories", type=int, default=100_000)
    print(json.dumps(time_bank(parser.parse_args().memories)))
