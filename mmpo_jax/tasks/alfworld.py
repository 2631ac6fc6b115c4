"""ALFWorld's household games, run by the `alfworld` package."""

import functools
import hashlib
import json
import pathlib
import re
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from mmpo_jax.config import Config
from mmpo_jax.config.loading import read_options
from mmpo_jax.errors import UserError, import_extra
from mmpo_jax.rollout import Episode
from mmpo_jax.rollout.codec import Codec
from mmpo_jax.tasks.environment import Action, Environment, Mission, Observation, Tool
from mmpo_jax.tasks.interface import Task
from mmpo_jax.text import TextFile

DO = Tool(
    "do",
    "Gives one command, such as: go to desk 1, open drawer 2, take mug 1 from desk 1, use desklamp 1, inventory, or "
    "clean, heat or cool mug 1 with sinkbasin 1.",
    {"command": str},
)
_GOAL = re.compile(r"Your task is to: (.*?)\"")
_TURNS = 30
_ENGINE = threading.Lock()  # TextWorld's parser and planner keep global state


class Game(NamedTuple):
    path: pathlib.Path
    id: str
    goal: str
    digest: str


class Household(Environment):
    def __init__(self, game: Game, listed: bool) -> None:
        self._game = game
        self._listed = listed  # whether observations list the admissible commands
        self._won = False

    def reset(self) -> str:
        import textworld
        from alfworld.agents.environment.alfred_tw_env import AlfredDemangler

        wanted = textworld.EnvInfos(won=True, admissible_commands=True)
        with _ENGINE:
            self._world = textworld.start(str(self._game.path), wanted, wrappers=[AlfredDemangler])
            state = self._world.reset()
        # Keep the room's description, which stands between TextWorld's banner and the goal.
        return state.feedback.partition("Your task is to:")[0].rpartition("=-")[2].strip()

    def step(self, action: Action) -> Observation:
        command = " ".join(action.arguments["command"].lower().split()).rstrip(".")
        with _ENGINE:
            state, _, _ = self._world.step(command)
        self._won = bool(state["won"])
        text = state.feedback.strip()
        invalid = text == "Nothing happens."
        if self._listed and not self._won:
            text += f"\nYou can: {', '.join(state['admissible_commands'])}"
        return Observation(text, done=self._won, invalid=invalid)

    def reward(self) -> float:
        return float(self._won)


class AlfWorld(Task):
    reads = ("task.options",)
    has_lengths = False

    def __init__(self, config: Config, codec: Codec) -> None:
        task = config.task
        self._listed = read_options("task.options", task.options, {"list_commands": (True,)})["list_commands"]
        self._folders = {"train": task.train_data or task.eval_data, "eval": task.eval_data or task.train_data}
        if not self._folders["train"]:
            raise UserError("ALFWorld needs its games. Run alfworld-download, and name a folder in task.train_data.")
        self._games = {folder: _read_games(folder) for folder in set(self._folders.values())}
        import_extra("alfworld.agents.environment.alfred_tw_env", "alfworld")

    def size(self, split: str) -> int:
        return len(self._games[self._folders[split]])

    def problem(self, split: str, index: int, rng: np.random.Generator) -> Mission:
        game = self._games[self._folders[split]][index]
        household = functools.partial(Household, game, self._listed)
        return Mission(id=game.id, question=game.goal, tools=(DO,), environment=household, turns=_TURNS)

    def score(self, episode: Episode) -> Mapping[str, float]:
        return {"success": episode.stats.get("reward", 0.0)}

    def describe(self, split: str) -> Mapping[str, Any]:
        folder = self._folders[split]
        digests = "".join(game.digest for game in self._games[folder])
        fingerprint = hashlib.sha256(digests.encode()).hexdigest()[:16]
        return {"source": folder, "examples": self.size(split), "fingerprint": fingerprint}


def _read_games(folder: str) -> list[Game]:
    root = pathlib.Path(folder).expanduser()
    games = []
    for path in sorted(root.rglob("game.tw-pddl")):
        text = TextFile(path).read()
        try:
            [goal, *_] = _GOAL.findall(json.loads(text)["grammar"])
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{path} is not an ALFWorld game with a goal ({error!r}). Download it again.") from error
        digest = hashlib.sha256(text.encode()).hexdigest()
        games.append(Game(path, path.parent.relative_to(root).as_posix(), goal, digest))
    if not games:
        raise UserError(f"There is no game.tw-pddl under {folder}. Name a folder that alfworld-download filled.")
    return games
