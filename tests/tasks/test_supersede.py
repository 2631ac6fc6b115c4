import collections
import json
import re

import numpy as np
import pytest

from mmpo_jax.backends.scripted import Script
from mmpo_jax.config import load_config
from mmpo_jax.errors import UserError
from mmpo_jax.experiment.problems import heldout_problems
from mmpo_jax.experiment.setup import prepare
from mmpo_jax.rollout import Episode, Turn
from mmpo_jax.rollout.requests import GREEDY
from mmpo_jax.runs.files import read_lines
from mmpo_jax.scoring import currency
from mmpo_jax.tasks.supersede import curriculum
from mmpo_jax.tasks.supersede.stories import NONE, PLOTS, VALUES, Difficulty, tell
from mmpo_jax.tasks.supersede.task import History
from mmpo_jax.tasks.supersede.wording import FRAMES, SPLITS, TOPICS, part
from mmpo_jax.training import train
from tests import tiny


def setup(**overrides):
    return prepare(tiny.smoke("supersede", **overrides))


def values_in(text, topic):
    return [value for value in TOPICS[topic].values.split("|") if re.search(rf"\b{value}\b", text)]


def topic_of(question):
    return next(name for name, topic in TOPICS.items() if question in topic.questions.split("|"))


def test_the_splits_share_no_value_frame_or_question():
    for listed in [*FRAMES.values(), *(field for topic in TOPICS.values() for field in topic)]:
        parts = [item for split in SPLITS for item in part(listed, split)]
        assert all(part(listed, split) for split in SPLITS) and len(parts) == len(set(parts))
    assert len({value.lower() for value in VALUES}) == len(VALUES)
    assert all(currency(value, value, candidates=VALUES) == "correct" for value in VALUES)


@pytest.mark.parametrize("split", SPLITS)
def test_a_story_states_its_answer_after_its_stale_values_and_only_in_its_splits_words(split):
    plots = collections.Counter()
    for seed in range(150):
        story = tell(
            Difficulty(2 + seed % 47, facts=1 + seed % 8, asides=("chat",)), split, np.random.default_rng(seed)
        )
        topic = topic_of(story.question)
        texts = [session.turns[0].text for session in story.sessions]
        by_session = [values_in(text, topic) for text in texts]
        said = [values for values in by_session if values]
        assert {*story.stale, story.current} - {NONE} == {value for values in said for value in values}
        assert set(story.stale) <= set(part(TOPICS[topic].values, split)) and story.current not in story.stale
        assert story.current in said[-1] or story.plot == "retraction"
        assert len(texts) == 2 + seed % 47 and len(said) == 1 + len(PLOTS[story.plot][0])
        plots[story.plot] += 1
    assert plots.keys() == PLOTS.keys()


@pytest.mark.parametrize("sessions", [4, 48])
def test_shortcuts_score_badly(sessions):
    task = setup(task__sessions=sessions).task
    histories = heldout_problems(task, 200)

    def share(answer):
        return np.mean([task.score(Episode(one, answer=answer(one)))["correct"] for one in histories])

    def mentioned(history, chunks):
        return [value for chunk in chunks for value in values_in(chunk, topic_of(history.question))] or ["none"]

    assert share(lambda history: history.answers[0]) == 1
    assert share(lambda history: mentioned(history, history.chunks[-1:])[-1]) < 0.25
    assert share(lambda history: ", ".join(mentioned(history, history.chunks))) < 0.15
    assert share(lambda history: mentioned(history, history.chunks)[0]) < 0.25
    assert share(lambda history: "none") < 0.2


@pytest.mark.parametrize(
    ("answer", "verdict", "net"),
    [
        ("In Oslo.", "correct", 1),
        ("Lima", "stale", -0.25),
        ("Lima or Oslo", "ambiguous", -0.25),
        ("Cairo", "dropped", 0),
    ],
)
def test_the_verdicts_and_the_penalty(answer, verdict, net):
    history = History(id="", question="", chunks=(), answers=("Oslo",), stale=("Lima",))
    scores = setup(task__options__stale_penalty=0.25).task.score(Episode(history, answer=answer))
    assert scores == dict.fromkeys(("correct", "stale", "ambiguous", "dropped"), 0) | {verdict: 1, "net": net}


@pytest.mark.parametrize("care", [0, 1])
def test_the_teacher_notes_a_change_only_with_care(care):
    task = setup(task__sessions=4, task__options__care=care).task
    for index in range(30):
        history = task.problem("train", index, np.random.default_rng(index))
        *_, notes, answer = history.demonstration.replies
        assert answer in notes.split("; ")
        assert task.score(Episode(history, answer=answer))["correct"] == (care or not history.stale)


def test_even_plots_change_the_training_conversations_alone():
    plain = setup(task__sessions=4).task
    even = setup(task__sessions=4, task__options__even_plots=True).task

    def share_unchanged(task):
        histories = [task.problem("train", index, np.random.default_rng(index)) for index in range(800)]
        return np.mean([not history.stale for history in histories])

    # The first level has four plots, and `kept` has one of their seven units of weight.
    assert share_unchanged(plain) == pytest.approx(1 / 7, abs=0.04)
    assert share_unchanged(even) == pytest.approx(1 / 4, abs=0.04)
    assert heldout_problems(even, 20) == heldout_problems(plain, 20)


def test_notes_that_overrun_are_charged():
    history = History(id="", question="", chunks=(), answers=("Oslo",), stale=())
    episode = Episode(history, turns=[Turn("")] * 4, answer="Oslo", stats={"cuts": 2})
    assert setup().task.score(episode)["net"] == 0.95


@pytest.mark.parametrize("preset", ["default", "paper_3b"])
def test_the_question_is_hidden_from_notes_and_probe_and_cuts_are_counted(preset):
    config = load_config(f"supersede:{preset}", {"model.name": "tiny", "task.sessions": 2, "agent.memory_chars": 5})
    ready = prepare(config)
    [history] = heldout_problems(ready.task, 1)
    [[episode]] = ready.play(Script(["abcde", "uvwxyz", "x"], ready.codec, 9999), [history], GREEDY)
    prompts = [ready.codec.decode(call.prompt) for call in episode.calls]
    probed = ready.codec.decode(ready.codec.encode(ready.probe.call(history, "m").messages))
    assert [history.question in prompt for prompt in (*prompts, probed)] == [False, False, True, False]
    assert "uvwxy" in prompts[2] and "uvwxyz" not in prompts[2] and episode.stats["cuts"] == 1
    assert config.task.reward == "net"


def test_difficulty_rises_with_success_alone_up_to_48_sessions():
    task, lengths = setup(task__sessions=4).task, []
    assert task.problem("train", 0, np.random.default_rng(0)).demonstration
    task.observe([Episode(None, scores={"correct": i % 2}) for i in range(64)])
    assert task.state == curriculum.START
    for _ in range(14):
        task.observe([Episode(None, scores={"correct": 1})] * 64)
        history = task.problem("train", 0, np.random.default_rng(0))
        lengths.append(len(history.chunks))
        assert history.demonstration is None
    assert lengths[:4] == [4, 6, 9, 14] and lengths == sorted(lengths) and lengths[-2:] == [48, 48]
    assert len(heldout_problems(task, 1)[0].chunks) == 4


def test_every_real_session_is_read_whole_in_pieces_that_fit(real_data):
    path = real_data / "longmemeval" / "s_5.json"
    ready = setup(task__eval_data=path, task__chunk_tokens=2000)
    for index, record in enumerate(json.loads(path.read_text())):
        history = ready.task.problem("eval", index, None)
        text = "".join(chunk[len("2023-01-01\n") : -1] for chunk in history.chunks)
        assert all(turn["content"].strip() in text for session in record["haystack_sessions"] for turn in session)
        assert len(history.chunks) > len(record["haystack_sessions"]) > 40 and "has_answer" not in text
        assert max(map(ready.codec.count, history.chunks)) <= 2012


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("task__sessions", 1, "needs 2"),
        ("task__options__facts", 9, "from 1 to 8"),
        ("task__options__held_out", "x", "test"),
    ],
)
def test_mistakes(key, value, message):
    with pytest.raises(UserError, match=message):
        setup(**{key: value})


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["grpo", "mmpo"])
def test_it_trains_on_generated_conversations_and_scores_each_checkpoint_on_real_ones(algorithm, tmp_path):
    lines = [{"role": "user", "content": "I live in Oslo."}, {"question": "Where do I live?", "answer": "Oslo"}]
    path = tmp_path / "chat.jsonl"
    path.write_text("\n".join(map(json.dumps, lines)))
    config = tiny.smoke("supersede", algorithm__name=algorithm, task__eval_data=path, eval__every=1)
    result = train(config, tmp_path / "run")
    evaluations = [(row["stage"], row["step"], row["eval/n"]) for row in result.metrics if "eval/n" in row]
    assert evaluations == [("start", 0, 1), ("warm_start", 0, 1), ("rl", 1, 1), ("rl", 2, 1)]
    episodes = read_lines(result.workdir / "trajectories" / "step_000002.jsonl")
    assert episodes and all(episode["reward"] == episode["scores"]["net"] for episode in episodes)


def plots_of(task, split):
    return {task.problem(split, index, np.random.default_rng(index)).id.rpartition("-")[2] for index in range(30)}


@pytest.mark.parametrize("plot", PLOTS)
def test_a_kind_keeps_one_plot_of_the_held_out_conversations_and_all_of_training(plot):
    task = setup(**{"task.sessions": 4, "task.options.kind": plot}).task
    assert plots_of(task, "eval") == {plot} and plot in task.describe("eval")["source"]
    assert len(plots_of(task, "train")) == 4


@pytest.mark.parametrize(("kind", "cause"), [("long_chain", "needs 4 sessions"), ("updates", "kept, update")])
def test_a_kind_that_cannot_be_generated_gets_a_note(kind, cause):
    task = setup(**{"task.sessions": 3, "task.options.kind": kind}).task
    assert cause in task.notes[0] and len(plots_of(task, "eval")) > 1
