"""Times `ask` on a generated document, and ends with a line of JSON. Run it at two lengths to see how it scales.

example: python -m benchmarks.ask --model=tiny --tokens=175000 [--config.KEY=VALUE ...]
"""

import argparse
import json
import pathlib
import tempfile
import time

import numpy as np

from benchmarks import measure
from mmpo_jax import cli
from mmpo_jax.data.generated import generate
from mmpo_jax.evaluation import ask
from mmpo_jax.experiment.models import open_model
from mmpo_jax.process import compiling
from mmpo_jax.runs import model_config


def time_ask(model: str, tokens: int, overrides: dict[str, str]) -> dict[str, float | str]:
    config, examples = model_config(model, {"compile_cache": "", **overrides}), generate("validation", 100)
    codec, rng, written = open_model(config).codec, np.random.default_rng(0), 0
    paragraphs = [document.text + "\n" for example in examples for document in example.documents]
    with tempfile.TemporaryDirectory() as folder:
        with (path := pathlib.Path(folder, "document.txt")).open("w") as file:
            while written < tokens:
                file.write(paragraph := paragraphs[rng.integers(len(paragraphs))])
                written += codec.count(paragraph)
        started = time.perf_counter()
        with compiling.watch() as compiles:
            ask(config, path, examples[0].question)
        seconds = time.perf_counter() - started
    costs = {"seconds": seconds, "compile_seconds": compiles.seconds, "peak_bytes": measure.peak_bytes()}
    return {"model": model, "tokens": written, **costs}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="tiny")
    parser.add_argument("--tokens", type=int, default=175_000)
    flags, overrides = cli.parse(parser, None)
    print(json.dumps(time_ask(flags.model, flags.tokens, overrides)))
