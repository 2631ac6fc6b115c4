"""metrics.jsonl, and TensorBoard events that mirror it."""

import json
import pathlib
from collections.abc import Mapping
from typing import Any

import tensorboardX

from mmpo_jax.runs.files import read_lines, to_line, write_lines, write_text
from mmpo_jax.runs.position import Position


class Metrics:
    def __init__(self, folder: pathlib.Path, position: Position, labels: Mapping[str, Any]) -> None:
        """Opens the log at `position`. Later rows go, because the run is about to make them again."""
        self._path, self._labels = folder / "metrics.jsonl", labels
        self.rows = [row for row in read_lines(self._path) if Position.of(row) <= position]
        write_lines(self._path, self.rows)
        for stale in (folder / "tensorboard").glob("events.out.tfevents.*"):
            stale.unlink()
        self._board = tensorboardX.SummaryWriter(str(folder / "tensorboard"))
        for row in self.rows:
            self._plot(row)

    def add(self, position: Position, values: Mapping[str, Any]) -> None:
        line = to_line({**position._asdict(), "stage": position.stage, **self._labels, **values})
        write_text(self._path, line, append=True)
        self.rows.append(json.loads(line))
        self._plot(self.rows[-1])

    def close(self) -> None:
        self._board.close()

    @property
    def evaluations(self) -> dict[Position, dict[str, Any]]:
        return {Position.of(row): row for row in self.rows if "eval/accuracy" in row}

    def _plot(self, row: Mapping[str, Any]) -> None:
        for key, value in row.items():
            if type(value) in (int, float) and key not in Position._fields:
                step = row["warm_step" if key.startswith("warm_start/") else "step"]
                self._board.add_scalar(f"start/{key}" if row["stage"] == "start" else key, value, step)
        self._board.flush()
