import numpy as np
import pytest

from mmpo_jax.errors import UserError
from mmpo_jax.tasks.documents import Documents
from mmpo_jax.training import train
from tests import tiny


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "mine" / "book").mkdir(parents=True)
    for name, text in {
        "book/10.txt": "Ten.",
        "book/2.txt": "Café.\r\n",
        "book/.DS_Store": "\0",
        "long.md": "word " * 99,
    }.items():
        (tmp_path / "mine" / name).write_bytes(text.encode("cp1252"))
    return tmp_path / "mine"


def config_of(folder, table, **overrides):
    (folder / "questions.csv").write_text(table)
    paths = dict.fromkeys(("task__train_data", "task__eval_data"), folder / "questions.csv")
    return tiny.smoke(task__name="documents", **paths | overrides)


def test_files_are_read_in_order_and_unpadded_and_count_in_the_fingerprint(folder):
    config = config_of(folder, "question,answer,files\nWhat?,a,book\nWhy?,b,long.md\n")
    task = Documents(config, tiny.codec())
    short, long = (task.problem("train", index, np.random.default_rng(0)) for index in (0, 1))
    assert (
        short.chunks == ("Document 1:\nbook/2.txt\nCafé.\n\nDocument 2:\nbook/10.txt\nTen.",) and len(long.chunks) > 2
    )
    assert "2 question(s) stand in both" in task.notes[0]
    (folder / "book" / "2.txt").write_text("Tea.")
    assert Documents(config, tiny.codec()).describe("train") != task.describe("train")


@pytest.mark.parametrize(
    ("files", "named"),
    [
        ("absent.txt", "Cannot read"),
        ("../secret", "lies outside"),
        ("link", "lies outside"),
        ("", "no text"),
        ("*.csv", "no text"),
        ("text " * 99, "not a path"),
        ("long.md", "max_chunks=2"),
    ],
)
def test_a_fault_names_its_record_before_anything_trains(folder, files, named):
    (folder.parent / "secret").write_text("private")
    (folder / "link").symlink_to(folder.parent / "secret")
    config = config_of(folder, f"question,answer,file\nWhat?,a,book\nWhy?,b,{files}\n", task__options__max_chunks=2)
    with pytest.raises(UserError, match=f"record 2: .*{named}"):
        Documents(config, tiny.codec())


def worth(episode):
    return float(episode.problem.extra["worth"]) + len(episode.answer) / 1000


def test_with_a_reward_of_ones_own_answers_are_optional(folder, tmp_path):
    table = "question,files,worth\nWhat?,book,2\nWhy?,long.md,4\n"
    with pytest.raises(UserError, match="no answer"):
        Documents(config_of(folder, table), tiny.codec())
    config = config_of(folder, table, task__reward=f"{__name__}:worth", steps=1, algorithm__name="grpo")
    *_, trained, evaluated = train(config, tmp_path / "run").metrics
    assert trained["reward"] == pytest.approx(3, abs=0.1) == evaluated["eval/reward"]
