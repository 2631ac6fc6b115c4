"""Answers a question about one text file of any length, in constant memory."""

import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any, cast

from tqdm.auto import tqdm

from mmpo_jax.backends.scripted import rehearse
from mmpo_jax.config import Config
from mmpo_jax.errors import UserError
from mmpo_jax.experiment.models import open_model
from mmpo_jax.experiment.registry import own_attribute, refuse_frozen
from mmpo_jax.experiment.settings import file_heading, model_config
from mmpo_jax.experiment.setup import HELD_OUT, make_agent
from mmpo_jax.rollout.requests import Sampling
from mmpo_jax.rollout.runner import run_episodes
from mmpo_jax.tasks import Reading
from mmpo_jax.text import TextFile


def ask(
    model: Config | str | os.PathLike[str],
    document: str | os.PathLike[str],
    question: str,
    *,
    on_memory: Callable[[str], None] = lambda memory: None,
) -> str:
    """Reads a text file chunk by chunk, and returns the agent's answer.

    The file is plain text of any length, which the overwrite agent streams. Agents that act are refused. A run or an
    export brings its own prompts and sizes. One trained on `hotpot` or `documents` also reads the file under the
    heading that it knows, `Document 1:` (`task.file_heading`).

    Args:
        model: a Hub name, a folder, a run or a config.
        document: the file's path.
        question: what to answer.
        on_memory: gets each memory as it is written.
    """
    if not question.strip():
        raise UserError("The question is empty. Give one.")
    config = model_config(model) if isinstance(model, str | os.PathLike) else model
    text = TextFile(document)
    if not any(map(str.strip, text.blocks())):
        raise UserError(f"{document} holds no text. Name a file that does.")
    refuse_frozen(config, "ask")
    opened = open_model(config)
    agent = make_agent(config, opened)
    if not issubclass(Reading, getattr(agent, "problem_type", Reading)):
        raise UserError(f"ask needs an agent that reads, and the {config.agent.name} agent acts. Name another model.")

    heading = file_heading(config)

    def reading(advance: Callable[[int], Any]) -> Reading:
        def chunks() -> Iterator[str]:
            blocks = itertools.chain([heading], text.blocks())
            for chunk in opened.codec.split_stream(blocks, config.task.chunk_tokens):
                yield chunk
                advance(len(chunk))

        # An agent may count or index its chunks, so it gets a stream only if it asks for one.
        held = cast(tuple[str, ...], chunks()) if own_attribute(agent, "streams") else tuple(chunks())
        return Reading(id=os.fspath(document), question=question, chunks=held)

    rehearse(agent, reading(lambda characters: None), None, opened.codec, opened.context)
    engine = opened.backend()
    sampling = Sampling(config.eval.temperature, config.eval.top_p)
    with tqdm(desc="reading", total=len(heading) + text.characters, unit="char", unit_scale=True) as bar:
        [[episode]] = run_episodes(
            agent,
            [reading(bar.update)],
            engine,
            sampling,
            seed=(HELD_OUT, config.seed),
            keep_calls=False,
            take_turn=lambda turn: on_memory(turn.memory),
            act_seconds=config.rollout.act_seconds,
        )
    if episode.failure is not None:
        raise UserError(f"Reading {document} failed: {episode.failure}")
    return episode.answer
