"""The declared keys, the note on those that nothing reads, and the layers' independence of what is built in."""

import ast
import pathlib
import re

import pytest

from mmpo_jax.agents import Overwrite
from mmpo_jax.backends import Workload
from mmpo_jax.config import keys, load_config
from mmpo_jax.config.loading import read_options
from mmpo_jax.errors import UserError
from mmpo_jax.evaluation import ask, evaluate
from mmpo_jax.experiment import registry
from mmpo_jax.experiment.unread import unread_keys
from mmpo_jax.planning import plan
from mmpo_jax.rollout import Call, Memory, user
from mmpo_jax.training import sweeping
from tests.released import interface
from tests.tiny import smoke

ROOT = pathlib.Path(__file__).parents[1]


class Subclass(Overwrite):
    pass


@pytest.mark.parametrize(
    ("config", "overrides", "unread"),
    [
        ("hotpot", {"algorithm__alpha": 2}, {}),
        ("hotpot", {"algorithm__name": "grpo", "algorithm__alpha": 2}, {"algorithm.alpha": "algorithm.name=grpo"}),
        ("hotpot", {"algorithm__options__x": 1}, {"algorithm.options.x": "algorithm.name=mmpo"}),
        ("hotpot", {"task__options__x": 1}, {"task.options.x": "task.name=hotpot"}),
        ("hotpot", {"agent__pruning": "none"}, {"agent.pruning": "agent.name=overwrite"}),
        ("hotpot", {"agent__pruning": "none", "agent__name": f"{__name__}:Subclass"}, {}),
        ("lookup", {"agent__layout": "paper"}, {"agent.layout": "agent.name=prune"}),
        ("romerl", {"learner__learning_rate": 1}, {"learner.learning_rate": "agent.name=experience"}),
    ],
)
def test_a_changed_key_that_nothing_reads_is_found(config, overrides, unread):
    assert unread_keys(smoke(config, **overrides)) == unread


def test_presets_set_what_is_read_and_their_few_inherited_keys_get_no_note():
    names = [f"{name}:{preset}" for name, presets in interface.presets().items() for preset in presets]
    names.remove("hotpot:memagent")  # it needs the user's prompt files
    assert [name for name in names if unread_keys(load_config(name))] == []
    renamed = [name for name in names if unread_keys(load_config(name, {"name": "mine"}))]
    assert renamed == ["lookup:consolidate", "ruler:default", "ruler:smoke"]


def test_a_sweep_over_such_a_key_says_so_before_it_trains(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sweeping, "train", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        sweeping.sweep(smoke("lab", algorithm__name="grpo"), [0], [{}, {"algorithm.alpha": 2}], tmp_path)
    assert "algorithm.alpha=2.0 HAS NO EFFECT" in capsys.readouterr().out


def test_each_component_lists_only_keys_that_exist_and_each_such_key_has_a_reader():
    frozen = map(registry.built_in_agent, registry.FROZEN_METHODS)
    components = [*registry.TASKS.values(), *registry.AGENTS.values(), *registry.ALGORITHMS.values(), *frozen]
    read = {key for component in components for key in vars(component)["reads"]}
    assert read == set(keys.with_trait(keys.OWN))


def test_no_general_layer_names_a_task_an_agent_or_a_method():
    """Neither as a string, nor by importing it. The registry is the one place that does."""
    built_in = {*registry.TASKS, *registry.AGENTS, *registry.FROZEN_METHODS, *registry.ALGORITHMS, "rmm", "romerl"}
    built_in.remove("documents")  # also a key, and a unit of length
    rules = "|".join(registry.ALGORITHMS)
    theirs = rf"mmpo_jax\.(agents|methods\.(rmm|romerl)|algorithms\.({rules})|tasks\.(?!building))"
    layers = "checkup planning training reporting evaluation experiment runs process backends rollout models kernels"
    paths = [path for layer in layers.split() for path in ROOT.glob(f"mmpo_jax/{layer}/**/*.py")]
    found = []
    for path in [*paths, *ROOT.glob("mmpo_jax/methods/*.py"), ROOT / "mmpo_jax/config/schema.py"]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Constant) and node.value in built_in:
                found.append(path.name)
            if isinstance(node, ast.ImportFrom) and re.match(theirs, node.module):
                found.append(path.name)
    assert set(found) == {"registry.py"}


def plain_reader(config):
    def play(reading):
        for chunk in reading.chunks:
            yield Memory((yield Call([user(chunk)], 2)))
        return "done"

    return play


class Hooked:
    def __init__(self, config):
        self.play = plain_reader(config)

    def __call__(self, reading):
        return self.play(reading)

    def answer(self, reading, memory):
        yield Call([user("?")], 1)
        return "whole" if memory == "".join(reading.chunks) else "none"

    @staticmethod
    def workload(config):
        return Workload(2, 4, turns=7, shared=100, own=20, reply=3)


def test_a_users_agent_works_with_evaluate_ask_and_plan(tmp_path, capsys):
    plain = smoke(agent__name=f"{__name__}:plain_reader", eval__problems=2)
    assert {row["method"] for row in evaluate(plain, tmp_path / "plain")} == {"agent"}
    assert "full_context and no_memory are left out" in capsys.readouterr().out

    hooked = smoke(agent__name=f"{__name__}:Hooked", eval__problems=2)
    evaluate(hooked, tmp_path / "hooked")
    for method, answer in (("full_context", "whole"), ("no_memory", "none")):
        [path] = tmp_path.glob(f"hooked/*/{method}_2.jsonl")
        assert path.read_text().count(f'"answer": "{answer}"') == 2
    (tmp_path / "book.txt").write_text("Ann wins.")
    assert ask(hooked, tmp_path / "book.txt", "Who?") == "done"
    assert "7 turns of up to 123 tokens" in plan(hooked, "h100:1").title


@pytest.mark.parametrize(("typed", "meant"), [("true", True), ("FALSE", False), ("True", True), ("0", False)])
def test_a_built_in_switch_is_typed_like_any_other(typed, meant):
    config = load_config("lab", {"task.options.switch": typed})
    assert read_options("task.options", config.task.options, {"switch": (not meant,)}) == {"switch": meant}


@pytest.mark.parametrize("typed", ["maybe", "0.5"])
def test_a_built_in_switch_says_what_it_takes(typed):
    config = load_config("lab", {"task.options.switch": typed})
    with pytest.raises(UserError, match="Give true or false"):
        read_options("task.options", config.task.options, {"switch": (False,)})
