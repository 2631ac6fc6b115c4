"""Reads a TFDS data set as plain records."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

from mmpo_jax.errors import UserError


def read_tfds(spec: str) -> Iterator[Any]:
    """`NAME` or `NAME@SPLIT`. A data set that TFDS knows and that is not yet on disk is downloaded and prepared."""
    name, _, split = spec.partition("@")
    try:
        source = tfds.data_source(name, split=split or "train")
        for index in range(len(source)):
            yield _plain(source[index])
    except Exception as error:  # a data set's builder can raise anything
        remedy = "Its nested features need: pip install tensorflow" if "tensorflow'" in str(error) else "Check its name"
        lines = str(error).strip().splitlines() or [""]
        cause = f"{type(error).__name__}: {lines[0]:.300}"
        raise UserError(f"Cannot read tfds:{spec} ({cause}). {remedy}, split and TFDS_DATA_DIR.") from error


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    return value.decode() if isinstance(value, bytes) else value
