"""A peer's script reads a job from standard input, and ends with a line of JSON."""

import importlib.metadata
import json
import resource
import sys
import zlib
from typing import Any


def read_job() -> dict[str, Any]:
    return json.load(sys.stdin)


def prompt_texts(job: dict[str, Any], tokenizer: Any) -> list[str]:
    """The peers take text. It must give them the ids that we run on."""
    texts = [tokenizer.decode(ids) for ids in job["prompts"]]
    if [tokenizer.encode(text) for text in texts] != job["prompts"]:
        raise ValueError("the prompts do not survive decoding and encoding")
    return texts


def noise(completions: list[str], **_: Any) -> list[float]:
    return [zlib.crc32(text.encode()) / 2**32 for text in completions]


def report(packages: list[str], device_peak: int | None, **results: Any) -> None:
    process_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    versions = {package: importlib.metadata.version(package) for package in packages}
    print("\n" + json.dumps({**results, "peak_bytes": device_peak or process_peak, "versions": versions}))
