"""Every config key, declared once. The defaults, the checks, a run's identity and the manual's table follow from it.

It imports no JAX, so a typo is refused at once. `python -m mmpo_jax.config.keys` prints the table of docs/keys.md.
"""

import dataclasses
import enum
from collections.abc import Callable
from typing import Any, NamedTuple

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


class Trait(enum.Flag):
    NONE = 0
    FREE = enum.auto()  # it changes how long a run lasts, where it runs or what it keeps, so a resume may change it
    LOCAL = enum.auto()  # it may differ between the hosts of one run
    RL = enum.auto()  # it has no effect on SFT, so the arms of a sweep that differ in it share one SFT run
    SCORED = enum.auto()  # it decides a held-out episode, so results for another value go to another folder
    EXPORTED = enum.auto()  # an export stores it, beside the whole `agent` section
    PROMPT = enum.auto()  # it may be given as file:PATH
    OWN = enum.auto()  # only the agents, tasks and algorithms that list it in their `reads` read it
    TRAINER = enum.auto()  # a run with a frozen model does not read it


class Range(NamedTuple):
    wording: str
    holds: Callable[[float], bool]


_AT_LEAST_0 = Range("at least 0", lambda x: x >= 0)
_ABOVE_0 = Range("above 0", lambda x: x > 0)
_SHARE = Range("above 0 and at most 1", lambda x: 0 < x <= 1)
_CHANCE = Range("from 0 to 1", lambda x: 0 <= x <= 1)
_FACTOR = Range("above 1, or 0 for none", lambda x: x > 1 or x == 0)
_AXIS = Range("above 0, or -1 for all remaining devices", lambda x: x > 0 or x == -1)
_GROUP = Range("at least 2, since a rollout is judged against the others of its group", lambda x: x >= 2)
_SEED = Range("from 0 to 4294967295", lambda x: 0 <= x < 2**32)


@dataclasses.dataclass(frozen=True)
class Key:
    default: Any  # its type is the key's. A dict takes keys of the user's own
    help: str
    traits: Trait = Trait.NONE
    range: Range = _AT_LEAST_0  # of a number
    choices: tuple[str, ...] = ()


FREE = Trait.FREE
LOCAL = Trait.LOCAL
RL = Trait.RL
SCORED = Trait.SCORED
EXPORTED = Trait.EXPORTED
PROMPT = Trait.PROMPT
OWN = Trait.OWN
TRAINER = Trait.TRAINER

KEYS = {
    "name": Key(
        "run", "starts the default folder's name. A config file's name and preset replace the default", FREE | LOCAL
    ),
    "label": Key("", "names the run's arm in reports, and its folder in a sweep", FREE | LOCAL),
    "seed": Key(0, "decides initial weights, batches and samples", SCORED | EXPORTED, _SEED),
    "steps": Key(100, "RL steps in all", FREE),
    "checkpoint_every": Key(10, "steps between checkpoints, in the warm start too", FREE | TRAINER, _ABOVE_0),
    "keep_checkpoints": Key(2, "how many stay", FREE | TRAINER, _ABOVE_0),
    "keep_best": Key(
        False, "[the checkpoint with the best held-out score](runs.md#checkpoints) stays too", FREE | TRAINER
    ),
    "saved_groups": Key(8, "groups of each step that go to `trajectories/`", FREE),
    "thin_trajectories": Key(
        1,
        "of the RL steps before the last 20, only every Nth keeps its trajectories and audit",
        FREE | TRAINER,
        _ABOVE_0,
    ),
    "log.wandb_project": Key("", "[a Weights & Biases project](runs.md#logging); empty for none", FREE | LOCAL),
    "audit": Key(True, "whether episodes in an environment keep an [audit log](acting.md#the-audit-log)", FREE),
    "profile_step": Key(
        0, "the RL step to trace into `tensorboard/`, with `rollout`, `probe` and `update` named; 0 for none", FREE
    ),
    "compile_cache": Key(
        "~/.cache/mmpo_jax/compiled", "where compiled programs are kept between starts; empty for nowhere", FREE | LOCAL
    ),
    "mesh.data": Key(
        1, "an axis of [the device mesh](scaling.md#the-mesh). One axis may be -1 for the rest", FREE, _AXIS
    ),
    "mesh.fsdp": Key(1, "the axis that also splits the weights", FREE, _AXIS),
    "mesh.tensor": Key(1, "the axis that splits each layer. It must divide the key/value heads", FREE, _AXIS),
    "model.name": Key(
        "tiny",
        "a Hub name, a folder, [a run or a PEFT LoRA folder](runs.md#opening-a-run), `tiny`, or `random:NAME` for "
        "that model's shapes with random weights",
        SCORED,
    ),
    # The model's fingerprint tells a run's checkpoints apart.
    "model.checkpoint": Key("", "if that is a run: [which checkpoint](runs.md#checkpoints); empty for the last", FREE),
    "model.dtype": Key(
        "float32",
        "for compute and frozen weights. Trained weights and moments are float32. Some CPUs emulate bfloat16, slowly",
        SCORED | EXPORTED,
        choices=("float32", "bfloat16"),
    ),
    "model.lora_rank": Key(0, "adapters on all seven projections, with scale 1; 0 trains all weights"),
    "model.remat": Key(False, "recompute each layer in the backward pass, to save memory", FREE),
    "model.attention": Key(
        "auto",
        "[which kernel](accelerators.md#attention)",
        FREE,
        choices=("auto", "portable", "dense", "cudnn", "pallas"),
    ),
    "model.matmul_precision": Key(
        "default",
        "the second gives [true float32 products](accelerators.md#precision) on an accelerator",
        SCORED,
        choices=("default", "highest"),
    ),
    "model.context": Key(0, "the most tokens in a call; 0 for the model's own limit", SCORED | EXPORTED),
    "model.tiny.layers": Key(2, "of the model `tiny`", SCORED, _ABOVE_0),
    "model.tiny.width": Key(64, "its hidden size", SCORED, _ABOVE_0),
    "model.tiny.heads": Key(4, "its query heads", SCORED, _ABOVE_0),
    "model.tiny.kv_heads": Key(2, "its key/value heads", SCORED, _ABOVE_0),
    "endpoint.url": Key(
        "", "[a server](evaluation.md#a-served-model) that plays `model.name`; empty for the local engine"
    ),
    "endpoint.concurrency": Key(8, "requests at once, to the judge too", FREE, _ABOVE_0),
    "endpoint.seconds": Key(120.0, "the time limit of each, from sending it to its last byte", FREE, _ABOVE_0),
    "endpoint.retries": Key(4, "further tries of each", FREE),
    "endpoint.reasoning_tokens": Key(
        0, "further tokens for a model that reasons first. The reply itself keeps its budget", SCORED
    ),
    "judge.url": Key("", "[a server whose model grades answers](evaluation.md#a-judge)", FREE),
    "judge.model": Key("", "that model's name", FREE),
    "judge.temperature": Key(0.0, "its sampling temperature", FREE),
    "bank.encoder": Key(ENCODER, "what embeds [a bank's](banks.md#the-bank) texts"),
    "task.name": Key("hotpot", "[a built-in task](data.md) or [`module:name`](extending.md)", SCORED),
    "task.train_data": Key("", "[files](data.md) to train on"),
    "task.eval_data": Key("", "held-out files", SCORED),
    "task.columns": Key(
        {},
        "[your names](data.md#your-own-columns) for `question`, `answer`, `context`, `options`, `supporting` and `id`",
        FREE | OWN,  # what is read counts in the data's fingerprint
    ),
    "task.source": Key("hotpotqa", "the questions where no file is named", OWN, choices=("hotpotqa", "generated")),
    "task.fallback": Key(False, "whether a failed fetch may use `generated`", OWN),
    "task.reward": Key("f1", "a score's name, such as `em` or `f1`, or `module:function`", RL),
    "task.reward_concurrency": Key(
        1, "rewards that [run at once](extending.md#a-slow-reward), in threads", FREE | RL | TRAINER, _ABOVE_0
    ),
    "task.reward_seconds": Key(0.0, "the time limit of each; 0 for none", FREE | RL | TRAINER),
    "task.headline": Key("f1", "the score logged as `eval/accuracy`"),
    "task.first_answer_only": Key(False, "score against the first gold answer, and not the best one", SCORED | OWN),
    "task.normal_form": Key(
        "auto", "[how answers are compared](data.md#scores)", SCORED | OWN, choices=("auto", "hotpotqa", "unicode")
    ),
    "task.documents": Key(10, "documents in a reading; 0 for the question's own"),
    "task.curriculum": Key((), "[lengths that RL trains on first](methods.md#what-a-step-trains-on)", RL | TRAINER),
    "task.curriculum_steps": Key(20, "RL steps at each of them", RL | TRAINER, _ABOVE_0),
    "task.chunk_tokens": Key(512, "tokens in a chunk", SCORED | EXPORTED, _ABOVE_0),
    "task.file_heading": Key("", "what [`ask`](evaluation.md#ask) puts before a file's text", FREE | EXPORTED),
    "task.objectives": Key(0, "questions in a problem of `multi_qa` or `lookup`", OWN),
    "task.sessions": Key(0, "sessions in a generated conversation of `supersede` or `conversations`", OWN),
    # What is searched counts in the data's fingerprint, so its place is free.
    "task.corpus": Key(
        "",
        "[what is searched](data.md#the-multi_qa-task), or the paragraphs that [MemAgent's "
        "files](data.md#question-files) point at. A file's content counts in the data's fingerprint",
        FREE | LOCAL | OWN,
    ),
    "task.retrieval_url": Key("", "a search server, in place of a corpus", FREE | LOCAL | OWN),
    "task.options": Key({}, "the task's own keys", SCORED | OWN),
    "agent.name": Key(
        "overwrite",
        "`overwrite`, [`prune`, `consolidate`](acting.md), [`reflective`, `experience`](banks.md#runs) or "
        "[`module:name`](extending.md)",
        SCORED,
    ),
    "agent.layout": Key(
        "shared",
        "question, chunk, memory, so that a group computes a chunk once; or question, memory, chunk",
        SCORED | OWN,
        choices=("shared", "paper"),
    ),
    "agent.memory_tokens": Key(
        128, "a memory's budget, with the stop token. Agents that act use it for every reply", SCORED, _ABOVE_0
    ),
    "agent.memory_chars": Key(
        0,
        "the overwrite agent cuts a memory to so many characters, and counts `cuts`; 0 for no cap. Your memory prompt"
        " may show it as `{limit}`",
        SCORED | OWN,
    ),
    "agent.answer_tokens": Key(32, "the answer's budget", SCORED, _ABOVE_0),
    "agent.system_prompt": Key("", "also used by the probe; empty for the chat template's own", SCORED | PROMPT),
    "agent.memory_prompt": Key(
        "",
        "a template with `{question}`, `{memory}` and `{chunk}`, which replaces the layout; empty for ours. For the "
        "scheduled pruner it is the request for a summary, with no places",
        SCORED | PROMPT | OWN,
    ),
    "agent.answer_prompt": Key("", "a template with `{question}` and `{memory}`", SCORED | PROMPT | OWN),
    "agent.answer_after": Key(
        "", "a phrase; the answer is what follows its last use, in any letter case. Empty for `\\boxed{}`", SCORED | OWN
    ),
    "agent.taught_memory": Key(
        "evidence",
        "what the warm start teaches the overwrite agent to keep: the supporting text, or only the answer once read",
        OWN,
        choices=("evidence", "answer"),
    ),
    "agent.empty_memory": Key("Nothing yet.", "the memory before the first chunk", SCORED | PROMPT),
    "agent.task_prompt": Key(
        "", "for agents that act: a template with `{question}` and `{tools}`", SCORED | PROMPT | OWN
    ),
    "agent.observation_prompt": Key(
        "", "a template with `{observation}`, `{turns}` (left) and `{id}`, which `prune` needs", SCORED | PROMPT | OWN
    ),
    "agent.observation_tokens": Key(1000, "a longer result is cut", SCORED | OWN, _ABOVE_0),
    "agent.calls": Key(
        "auto",
        "[how tool calls are written](acting.md#tool-calls)",
        SCORED | OWN,
        choices=("auto", "json", "brackets", "letters", "plain"),
    ),
    "agent.max_turns": Key(0, "replies in an episode; 0 for the task's own number, doubled for `prune`", SCORED | OWN),
    "agent.pruning": Key(
        "learned", "MemAct, or a baseline", SCORED | OWN, choices=("learned", "none", "window", "scheduled")
    ),
    "agent.prune_every": Key(5, "turns between the schedule's or the teacher's prunes", SCORED | OWN, _ABOVE_0),
    "agent.prune_chance": Key(
        0.0, "if above 0, the teacher of learned pruning prunes after an action with this probability", OWN, _CHANCE
    ),
    "agent.live_tokens": Key(20_000, "the longest prompt of `prune`; 0 for no limit", SCORED | OWN),
    "agent.limit_penalty": Key(0.1, "what breaking a limit takes off the reward of `prune`", SCORED | OWN),
    "agent.options": Key({}, "the agent's own keys", SCORED | OWN),
    "algorithm.name": Key(
        "mmpo",
        "[`mmpo`, `grpo`, `dr_grpo` (or `memagent`), `answer_value`, `igpo`, `step_reward`, `infomem`, "
        "`dcpo`](methods.md) or [`module:Class`](algorithms.md)",
        RL | TRAINER,
    ),
    "algorithm.signal": Key(
        "",
        "[what is measured of each memory](methods.md#signals-and-rules); empty for the algorithm's own",
        RL | OWN,
        choices=("", "belief_entropy", "answer_likelihood", "answer_recall", "evidence_recall"),
    ),
    "algorithm.problems": Key(8, "problems in a step", RL, _ABOVE_0),
    "algorithm.group_size": Key(8, "rollouts of each", RL | TRAINER, _GROUP),
    "algorithm.mini_batches": Key(1, "optimiser steps in a step", RL | TRAINER, _ABOVE_0),
    "algorithm.dynamic_sampling": Key(
        False, "[replaces groups whose rewards are all equal](methods.md#what-a-step-trains-on)", RL | TRAINER
    ),
    "algorithm.dynamic_rounds": Key(3, "the most times that it replaces one in a step", RL | TRAINER, _ABOVE_0),
    "algorithm.drop_known": Key(False, "passes over questions that the model answers with no context", RL | TRAINER),
    "algorithm.segments": Key(0, "the most segments (turns) that a group trains; 0 for all", RL | OWN),
    "algorithm.turn_bonus": Key(
        "belief_entropy",
        "for `mmpo`: `belief_entropy`, `gated_entropy`, `grounded_entropy` or `module:function`",
        RL | OWN,
    ),
    "algorithm.alpha": Key(1.0, "that bonus's weight", RL | OWN),
    "algorithm.tie_floor": Key(
        0.0, "the minimum standard deviation of a group with equal outcomes; 0 as in the paper", RL | OWN
    ),
    "algorithm.shuffle_bonus": Key(False, "a control: shuffles each turn's bonuses within the group", RL | OWN),
    "algorithm.diagnostics": Key((), "signals to log though the algorithm does not use them", FREE | RL | TRAINER),
    # SFT teaches the probe's replies, so these three are not RL's alone.
    "algorithm.anchor": Key(
        "progress_gap", "the probe's question: `progress_gap`, `gap`, `direct`, or your own", SCORED | TRAINER
    ),
    "algorithm.probe_prompt": Key(
        "", "a template with `{question}`, `{memory}` and `{anchor}`", SCORED | PROMPT | TRAINER
    ),
    "algorithm.probe_tokens": Key(32, "the probe reply's budget", SCORED | TRAINER, _ABOVE_0),
    "algorithm.ratio": Key(
        "token", "PPO's ratio, or [GSPO's](methods.md#the-loss)", RL | TRAINER, choices=("token", "sequence")
    ),
    "algorithm.clip_low": Key(0.2, "PPO's lower clip", RL | TRAINER),
    "algorithm.clip_high": Key(0.2, "its upper clip", RL | TRAINER),
    "algorithm.dual_clip": Key(3.0, "its cap for a negative advantage; 0 for none", RL | TRAINER, _FACTOR),
    "algorithm.kl": Key(
        0.001, "weight of the KL term; 0 also saves the reference policy's memory and forward pass", RL | TRAINER
    ),
    "algorithm.importance_cap": Key(
        0.0, "cap of the trainer-over-sampler weights; 0 leaves it to the next key", RL | TRAINER
    ),
    "algorithm.auto_importance": Key(
        True, "weights capped at 2 wherever [the two round differently](accelerators.md#precision)", RL | TRAINER
    ),
    "algorithm.options": Key({}, "the algorithm's own keys", RL | OWN),
    "rollout.temperature": Key(
        1.0, "sampling in RL. The model's own generation defaults are ignored", RL | SCORED | TRAINER, _ABOVE_0
    ),
    "rollout.top_p": Key(1.0, "nucleus sampling", RL | SCORED | TRAINER, _SHARE),
    "rollout.top_k": Key(0, "0 keeps all tokens", RL | SCORED | TRAINER),
    "rollout.max_rows": Key(
        64,
        "the most calls decoded at once on each shard. Fewer if memory is short, except on a mesh of CPUs",
        FREE | RL,
        _ABOVE_0,
    ),
    "rollout.draft_tokens": Key(
        -1,
        "tokens that each row [guesses ahead](architecture.md#drafting) from its context; 0 for none, -1 where it pays",
        FREE | RL,
        Range("at most 32, and at least -1", lambda x: -1 <= x <= 32),
    ),
    "rollout.act_seconds": Key(60.0, "time limit of an `Act`", FREE | RL, _ABOVE_0),
    "rollout.wait_for_acts": Key(
        True, "whether the local engine [waits for slow acts](extending.md#a-slow-act), so that runs repeat", FREE | RL
    ),
    "learner.learning_rate": Key(1e-6, "AdamW's rate in RL", RL | TRAINER),
    "learner.warmup_steps": Key(0, "steps in which it is reached, linearly", RL | TRAINER),
    "learner.schedule": Key("constant", "how it then falls", RL | TRAINER, choices=("constant", "cosine", "linear")),
    "learner.schedule_steps": Key(
        0, "the RL steps that a falling schedule spans, with the warm-up. `steps` does not change it", RL | TRAINER
    ),
    "learner.final_share": Key(
        0.0, "of the rate, which stays after those steps", RL | TRAINER, Range("from 0 to 1", lambda x: 0 <= x <= 1)
    ),
    "learner.entropy_bonus": Key(0.0, "weight of a reward for the policy's token entropy", RL | TRAINER),
    "learner.weight_decay": Key(0.01, "for RL and the warm start", TRAINER),
    "learner.clip_norm": Key(1.0, "the gradient's largest norm, for both", TRAINER, _ABOVE_0),
    "learner.row_tokens": Key(
        2048, "each device's token budget in a micro-batch or a prefill; a longer call still gets a row", FREE, _ABOVE_0
    ),
    "learner.use_spare_memory": Key(
        True, "a CPU [trades memory for speed](performance.md#on-a-cpu) if it has enough", FREE | TRAINER
    ),
    "learner.tensor": Key(
        0, "the update's own [tensor split](scaling.md#the-mesh); 0 for `mesh.tensor`", FREE | TRAINER
    ),
    "learner.max_skipped": Key(3, "steps in a row with a skipped update that stop the run", FREE | TRAINER, _ABOVE_0),
    "warm_start.steps": Key(0, "steps of supervised fine-tuning (SFT) before RL", TRAINER),
    "warm_start.problems": Key(8, "demonstrations or transcripts in each", TRAINER, _ABOVE_0),
    "warm_start.length": Key(0, "their length, in the unit of `eval.lengths`; 0 for the task's own", TRAINER),
    "warm_start.within_limits": Key(
        True, "if false, demonstrations are played with `agent.live_tokens` and `agent.max_turns` at 0", TRAINER
    ),
    "warm_start.learning_rate": Key(1e-5, "constant for half of the steps, then falling linearly", TRAINER),
    "warm_start.transcripts": Key(
        "", "[a file of chats](data.md#transcripts) to learn in place of demonstrations", TRAINER
    ),
    "eval.every": Key(10, "RL steps between evaluations; 0 for only before and after", FREE),
    "eval.problems": Key(128, "held-out problems", range=_ABOVE_0),
    "eval.temperature": Key(0.0, "sampling in evaluation; 0 is greedy", SCORED | EXPORTED),
    "eval.top_p": Key(1.0, "nucleus sampling there", SCORED | EXPORTED, _SHARE),
    "eval.lengths": Key(
        (),
        "for [`evaluate`](evaluation.md): values of `task.documents`, or of `task.objectives` or `task.sessions` if "
        "that is set; none for the config's own",
        FREE,
    ),
    "eval.memory_sizes": Key((), "further values of `agent.memory_chars` that it tries", FREE),
    "eval.methods": Key(("agent", "full_context", "no_memory"), "what it compares, or a frozen model's run does", FREE),
    "eval.samples": Key(
        5, "rollouts of a question in best-of-N and in `probe`", FREE, Range("at least 2", lambda x: x >= 2)
    ),
    "eval.anchors": Key((), "those that `probe` tries; none for the three built in and the config's own", FREE),
    "eval.yarn_factor": Key(0.0, "stretches the `full_context` baseline's context by YaRN; 0 for none", FREE, _FACTOR),
}

OPEN_SECTIONS = tuple(name for name, key in KEYS.items() if isinstance(key.default, dict))


def declared_name(name: str) -> str:
    """`task.options` for `task.options.anything`, and any other name as it is."""
    for section in OPEN_SECTIONS:
        if name.startswith(f"{section}."):
            return section
    return name


def has_trait(name: str, trait: Trait) -> bool:
    key = KEYS.get(declared_name(name))
    return key is not None and trait in key.traits


def with_trait(trait: Trait) -> list[str]:
    return [name for name, key in KEYS.items() if trait in key.traits]


def markdown_table() -> str:
    lines = ["| Key | Default | Meaning |", "|---|---|---|"]
    for name, key in KEYS.items():
        star = "*" if FREE in key.traits else ""
        lines.append(f"| `{name}`{star} | {_shown_default(key)} | {key.help} |")
    return "\n".join(lines)


def _shown_default(key: Key) -> str:
    if key.default in ("", (), {}):
        return ""
    if isinstance(key.default, tuple):
        return f"`{','.join(key.default)}`"
    others = [f"`{choice}`" for choice in key.choices if choice != key.default]
    if others:
        return f"`{key.default}` (or {', '.join(others)})"
    return f"`{key.default}`"


if __name__ == "__main__":
    print(markdown_table())
