"""How hard the training conversations are. The level rises with success, and is the task's state.

Level 0 has 3 sessions, with no chains or reversions. Level 1 has `task.sessions`, with everything, and is that of all
held-out conversations. Each level above has half as many sessions again, up to 48. Training starts at 0, and moves up
when `task.options.promote_at` (0.8) of at least 64 episodes are correct. With `task.options.even_plots`, training
draws all plots equally often.
"""

import dataclasses
from collections.abc import Mapping

from mmpo_jax.tasks.supersede.stories import Difficulty

START = {"level": 0, "correct": 0, "played": 0}
_WINDOW = 64  # episodes between decisions
_LONGEST = 48  # sessions, unless the held-out conversations have more


def difficulty(level: int, full: Difficulty) -> Difficulty:
    """Level 0 is short and has no chains. Level 1 is `full`, and each further level has 1.5 times the sessions."""
    if not level:
        plots = ("kept", "update", "implicit", "retraction")
        return dataclasses.replace(full, sessions=min(full.sessions, 3), plots=plots)
    sessions = round(full.sessions * 1.5 ** (level - 1))
    return dataclasses.replace(full, sessions=min(sessions, max(_LONGEST, full.sessions)))


def advance(state: Mapping[str, int], correct: int, played: int, full: Difficulty, needed: float) -> dict[str, int]:
    """The state after `played` more episodes. After each window, the level rises if the share `needed` was correct."""
    level = state["level"]
    correct += state["correct"]
    played += state["played"]
    if played < _WINDOW:
        return {"level": level, "correct": correct, "played": played}
    if correct >= needed * played and difficulty(level + 1, full) != difficulty(level, full):
        level += 1
    return START | {"level": level}
