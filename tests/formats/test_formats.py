"""What earlier releases stored. These files are never made again: a change that breaks them needs a migration."""

import pathlib
import shutil

import numpy as np
import pytest

from mmpo_jax.agents import ReflectiveMemory
from mmpo_jax.banks import Bank, ExperienceMemory
from mmpo_jax.evaluation import report
from mmpo_jax.runs import run_config
from mmpo_jax.runs.metrics import read_metrics
from mmpo_jax.training import train


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(pathlib.Path(__file__).parent / "1", tmp_path / "1")


@pytest.mark.parametrize(("name", "key"), [("run", "loss"), ("frozen_run", "cold_q_ratio")])
def test_a_run_of_format_1_is_reported_and_goes_on(stored, name, key):
    before = read_metrics(folder := stored / name)
    assert "Learning curves" in report([folder]).read_text()
    rows = train(run_config(folder, {"model.name": "tiny", "steps": 2}), folder).metrics
    assert rows[: len(before)] == before and rows[len(before)]["step"] == 2 and np.isfinite(rows[len(before)][key])


def test_a_bank_of_format_1_is_whole(stored):
    def encoder(texts):
        return [[text.count(letter) for letter in "aeioupt "] for text in texts]

    with Bank(stored / "bank.sqlite", encoder, user="ines") as bank:
        assert len(bank.list()) == 12 and bank.search("user: I keep bees.", 1)[0].data["turns"][0]["speaker"] == "user"
        memory = ReflectiveMemory(bank, lambda messages: "1")
        assert np.abs(memory.reranker._weights(8)).sum() == pytest.approx(1.0820072)
        assert memory.respond("What do I keep?") == "1"
        lessons = ExperienceMemory(bank.of("agent")).recall("How many books?")
    assert [(lesson.text, round(lesson.q, 2)) for lesson in lessons] == [("Quote it.", 0.65), ("Count them.", 0.5)]
