import numpy as np
import pytest

from mmpo_jax.config import load_config
from mmpo_jax.errors import UserError
from mmpo_jax.tasks import Action
from mmpo_jax.tasks.alfworld import AlfWorld
from tests import tiny


def task_of(folder):
    return AlfWorld(load_config("romerl:alfworld", {"task.train_data": folder}), tiny.codec())


def test_a_folder_with_no_game_or_a_broken_one_is_named(tmp_path):
    with pytest.raises(UserError, match="There is no game"):
        task_of(tmp_path)
    (tmp_path / "game.tw-pddl").write_text("{}")
    with pytest.raises(UserError, match="not an ALFWorld game"):
        task_of(tmp_path)


@pytest.mark.slow
def test_a_real_game_can_be_won(real_data):
    pytest.importorskip("alfworld")
    task = task_of(real_data / "alfworld")
    missions = (task.problem("train", index, np.random.default_rng(0)) for index in range(task.size("train")))
    mission = next(mission for mission in missions if "look_at_obj_in_light-AlarmClock" in mission.id)
    house = mission.environment()

    def do(command):
        return house.step(Action("do", {"command": command}))

    assert "Your task" not in house.reset() and "alarmclock" in mission.question
    nonsense = do("fly away")
    assert nonsense.invalid and not house.reward()
    places = [command for command in nonsense.text.partition("You can: ")[2].split(", ") if command.startswith("go to")]
    for wanted in ("take alarmclock", "use desklamp"):
        offered = (command for place in places for command in do(place).text.partition("You can: ")[2].split(", "))
        last = do(next(command for command in offered if command.startswith(wanted)))
    assert last.done and house.reward() == 1
