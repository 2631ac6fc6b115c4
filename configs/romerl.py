"""RoMeRL: a frozen model solves the same tasks for several epochs, and learns which of its own lessons to read.

    python -m mmpo_jax.train --config=configs/romerl.py[:preset] [--config.task.train_data=db_bench_data.json]

The default plays RoMeRL and MemRL with SmolLM2-360M for 3 epochs of 30 database tasks, which are generated unless you
name a file. It writes the papers' lessons, which do not help so small a model: see docs/results.md.

    smoke            a tiny model and hashed words, with no download
    laptop           every method for 4 epochs of a file's 64 easier tasks, with successes shown as examples
    alfworld         a few short games of the folder in task.train_data. Needs the extra `alfworld`
    paper            10 epochs of 500 database tasks, for a large or served model. It has never run
    paper_alfworld   the same for ALFWorld. It has never run
"""

from mmpo_jax.config import Config, from_preset

_METHODS = ("no_memory", "rag", "memrl", "romerl")
_SQL = "You write SQLite. Reply with one statement in a code block, and nothing else."
_HOUSE = "You act in a house. Reply with one command, such as 'go to desk 1', and nothing else."


def get_config(preset: str = "default") -> Config:
    presets = {"default": _default, "smoke": _smoke, "laptop": _laptop, "alfworld": _alfworld}
    return from_preset("romerl", preset, presets | {"paper": _paper, "paper_alfworld": _paper_alfworld})


def _default(config: Config) -> None:
    config.update(steps=3, audit=False)
    config.model.update(name="HuggingFaceTB/SmolLM2-360M-Instruct")
    config.task.update(name="database", headline="success", options={"rounds": 1})
    config.agent.update(name="experience", calls="plain", system_prompt=_SQL, task_prompt="{question}")
    config.agent.update(memory_tokens=96, observation_tokens=96, answer_tokens=24, options={"shown": 2})
    config.algorithm.update(problems=15)
    config.eval.update(every=0, problems=30, methods=("memrl", "romerl"))


def _smoke(config: Config) -> None:
    _default(config)
    config.update(steps=2)
    config.model.update(name="tiny")
    config.bank.update(encoder="words")
    config.agent.update(memory_tokens=8, observation_tokens=32, answer_tokens=8)
    config.algorithm.update(problems=4)
    config.eval.update(problems=8, methods=_METHODS)


def _laptop(config: Config) -> None:
    _default(config)
    config.update(steps=4)
    config.task.options.update(longest_sql=120)
    config.agent.update(memory_tokens=64, observation_tokens=128)
    config.agent.options.update(lesson_form="examples", shown=3)
    config.algorithm.update(problems=64)
    # Replies are sampled, so that a task that has failed can succeed later.
    config.eval.update(problems=64, temperature=0.7, methods=(*_METHODS, "romerl_guarded"))


def _household(config: Config) -> None:
    config.task.update(name="alfworld")
    config.task.options = {}
    config.agent.options.update(neighbours=5, shown=3, initial_q=0.0, failure_reward=-1.0)


def _alfworld(config: Config) -> None:
    _default(config)
    _household(config)
    config.agent.update(system_prompt=_HOUSE, memory_tokens=12, observation_tokens=160, max_turns=5)
    config.algorithm.update(problems=6)
    config.eval.update(problems=6)


def _paper(config: Config) -> None:
    _default(config)
    config.update(steps=10)
    config.model.update(name="Qwen/Qwen2.5-7B-Instruct", dtype="bfloat16")
    config.task.options.update(rounds=3)
    config.agent.update(calls="auto", system_prompt="", task_prompt="", options={"shown": 5})
    config.agent.update(memory_tokens=512, observation_tokens=1024, answer_tokens=128)
    config.algorithm.update(problems=32)
    config.eval.update(problems=500, methods=_METHODS)


def _paper_alfworld(config: Config) -> None:
    _paper(config)
    _household(config)
    config.rollout.update(act_seconds=300.0)
