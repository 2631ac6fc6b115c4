"""Dynamic sampling, the filter, the curriculum, SFT with no marked sentences, and the advice on tied groups."""

import json

import pytest

from mmpo_jax.agents import Overwrite
from mmpo_jax.backends.scripted import scripted_call
from mmpo_jax.experiment.building import build
from mmpo_jax.runs.record import default_folder, identity
from mmpo_jax.tasks import Reading
from mmpo_jax.training import Trainer, advice, train
from mmpo_jax.training.drawing import Draw, rewards_vary
from mmpo_jax.training.warm_start import Teacher
from tests import tiny


class Answers:
    """A backend that always says `text`."""

    def __init__(self, experiment, text):
        self.codec = experiment.codec
        self.context = experiment.context
        self.text = text

    def respond(self, requests, sampling):
        return [scripted_call(request, self.text(request), self.codec) for request in requests]


def draw(text, step=1, **overrides):
    experiment = build(tiny.smoke("lab", algorithm__problems=6, **overrides))
    return Draw(experiment, Answers(experiment, text), step, lambda: None)


def rollout_number(request):
    """So a group's rewards vary if its answer is 0 to 3."""
    return str(request.seed[-2])


def ids(groups):
    return [group[0].problem.id for group in groups]


def test_dynamic_sampling_replaces_the_tied_groups_and_no_others():
    plain = draw(rollout_number)
    dynamic = draw(rollout_number, algorithm__dynamic_sampling=True, algorithm__dynamic_rounds=20)
    varied = [group for group in plain.groups if group[0].problem.answers[0] in "0123"]
    assert 0 < len(varied) < 6 and set(ids(varied)) < set(ids(dynamic.groups))
    assert len(dynamic.groups) == 6 and all(map(rewards_vary, dynamic.groups))
    assert not any(map(rewards_vary, dynamic.replaced))
    assert len(set(ids(dynamic.groups + dynamic.replaced))) == 6 + len(dynamic.replaced)
    assert plain.statistics() == {}


def test_dynamic_sampling_ends_at_its_bound():
    hopeless = draw(lambda request: "x", algorithm__dynamic_sampling=True, algorithm__dynamic_rounds=2)
    # 4 rollouts, of 3 calls with 2 tokens each
    assert len(hopeless.groups) == 6 and hopeless.statistics() == {"replaced_groups": 12, "tokens_replaced": 12 * 24}


def entropy_reward(episode):
    return episode.turns[0].entropy


def test_a_reward_may_read_the_signals_under_dynamic_sampling():
    config = tiny.smoke("lab", algorithm__dynamic_sampling=True, task__reward=f"{__name__}:entropy_reward")
    episodes = [episode for group in Trainer.from_config(config).rollout(1) for episode in group]
    assert all(episode.reward == episode.turns[0].entropy > 0 for episode in episodes[:4])


def test_questions_that_need_no_context_are_passed_over():
    def answers(drawn):
        return [group[0].problem.answers[0] for group in drawn.groups]

    known = answers(draw(lambda request: "x"))[0]
    filtered = draw(lambda request: known, algorithm__drop_known=True)
    assert len(filtered.groups) == 6 and known not in answers(filtered)
    assert 0 < filtered.statistics()["known_share"] < 1


def test_a_model_that_knows_everything_still_gets_problems(monkeypatch):
    monkeypatch.setattr("mmpo_jax.tasks.lab.Lab.score", lambda task, episode: {"em": 1.0})
    drawn = draw(lambda request: "x", algorithm__drop_known=True)
    assert len(drawn.groups) == 6 and drawn.statistics() == {"known_share": 1}


def test_sft_and_the_curriculum_have_their_own_lengths():
    keys = {"task__documents": 5, "task__curriculum": "3,4", "task__curriculum_steps": 2, "warm_start__length": 2}
    chunks = [len(draw(rollout_number, step, **keys).groups[0][0].problem.chunks) for step in range(1, 7)]
    assert chunks == [3, 3, 4, 4, 5, 5]
    experiment = build(tiny.smoke("lab", **keys))
    samples, _ = Teacher(experiment).lesson(1)
    assert len(samples) == 2 * (2 + 1 + 2)  # memories, the answer and the probe's replies
    assert len(experiment.heldout[0].chunks) == 5


def test_a_key_that_holds_a_list_moves_no_older_run():
    record = build(tiny.smoke("lab")).record()
    older = json.loads(json.dumps(record))
    del older["config"]["task"]["curriculum"]
    assert default_folder(older) == default_folder(record)
    older["config"]["task"]["curriculum"] = ()  # as it is filled in when it is read
    assert identity(older) == identity(record)


def test_a_resumed_run_draws_the_same(tmp_path):
    def run(folder, steps):
        keys = {"algorithm__dynamic_sampling": True, "algorithm__drop_known": True, "task__curriculum": "3"}
        config = tiny.smoke("lab", steps=steps, algorithm__name="answer_value", task__curriculum_steps=1, **keys)
        rows = train(config, tmp_path / folder).metrics
        return [(row["loss"], row["replaced_groups"], row["known_share"]) for row in rows if "loss" in row]

    run("parts", 1)
    assert run("parts", 2) == run("whole", 2)


def test_sft_takes_the_sentences_that_hold_the_answer():
    def demonstration(answer):
        chunks = "Rome\nRomeo is a name. Bo left Rome.\n", "Dr. Ann Lee lives in Rome. Does Rome sleep? No."
        reading = Reading(id="", question="Where does Ann Lee live?", answers=(answer,), chunks=chunks)
        return Overwrite(tiny.smoke()).demonstrate(reading)

    memories = ["Nothing yet.", "Dr. Ann Lee lives in Rome. Does Rome sleep?"]
    assert demonstration("Rome").replies == [*memories, "\\boxed{Rome}"]
    assert demonstration("bo").replies[0] == "Bo left Rome."
    assert demonstration("Oslo") is None and demonstration("no") is None


def test_a_run_that_skipped_sft_goes_on_without_it(tmp_path, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(Teacher, "can_teach", lambda teacher: False)
        train(tiny.smoke("lab", steps=1), tmp_path)
    rows = train(tiny.smoke("lab", steps=2), tmp_path).metrics
    assert rows[-1]["step"] == 2 and not any("warm_start/loss" in row for row in rows)


def test_the_advice_fits_the_config():
    def said(config, warm_steps=3, score=0, **overrides):
        experiment = build(tiny.smoke(config, **overrides))
        return advice.tied_step(experiment, warm_steps, 1, {"grad_norm": 1, "train/f1": score, "train/em": score})

    assert "belief_entropy alone, which needs no label" in said("hotpot")
    assert "task.reward=f1" in said("hotpot", task__reward="em")
    assert "task.reward=f1" not in said("hotpot") + said("lab")
    assert "taught nothing" in said("lab", algorithm__name="grpo")
    assert "algorithm.name=igpo" in said("lab", algorithm__name="mmpo")
    label_free = said("lab", algorithm__name="igpo", algorithm__signal="belief_entropy")
    assert "algorithm.signal=answer_likelihood" in label_free and "algorithm.name" not in label_free
    labelled = said("lab", algorithm__name="igpo", algorithm__dynamic_sampling=True)
    assert "answer_likelihood alone." in labelled
    assert "algorithm.name" not in labelled and "dynamic_sampling" not in labelled
    assert "warm_start.transcripts" in said("lab", warm_steps=0) and "warm_start.steps" not in said("lab", warm_steps=0)
    assert "raise task.documents" in said("lab", score=1) and "warm_start" not in said("lab", score=1)
    assert "lower task.objectives" in said("lookup") and "algorithm.name" not in said("lookup")


@pytest.mark.parametrize(("name", "words"), [("mmpo", "1 of 3 RL steps"), ("igpo", ""), ("grpo", "")])
def test_a_run_counts_its_label_free_steps(name, words):
    steps = [{"varied_share": share, "grad_norm": norm} for share, norm in ((0, 1), (0, 0), (0.5, 1))]
    said = advice.label_free_steps(build(tiny.smoke("lab", algorithm__name=name)), [{"eval/n": 1}, *steps])
    assert said[:15] == words
