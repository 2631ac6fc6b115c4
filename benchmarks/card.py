"""Times a step on a GPU, ours or TRL's, at a Qwen2.5 model's shapes with random weights. Ends with a line of JSON.

example: python -m benchmarks.card --size=7B --only=ours

The workload is B at the paper's sizes: 16 rollouts read two chunks of 5,000 tokens in the shared layout, write
256-token memories, and answer in 16 tokens. Both sides train rank-32 adapters on a bfloat16 base, with no KL term.
"""

import argparse
import dataclasses
import json
import statistics
from typing import Any

import jax

from benchmarks import environments, ours, workloads
from mmpo_jax.experiment.building import Experiment
from mmpo_jax.planning.hardware import known_chip

WORKLOAD = dataclasses.replace(workloads.WORKLOADS["B"], prompt_tokens=5000, sampled_tokens=256)
_RANK = 32
# Each side recomputes only if it must to fit 80 GB. TRL never must, with these sequences in a micro-batch.
_OUR_REMAT = {"0.5B": False, "7B": True}
_TRL_MICRO_BATCH = {"0.5B": 8, "7B": 1}


def experiment(size: str) -> Experiment:
    settings = {"model.dtype": "bfloat16", "model.lora_rank": _RANK, "model.remat": _OUR_REMAT[size]}
    model = f"random:Qwen/Qwen2.5-{size}-Instruct"
    return workloads.experiment(WORKLOAD, model, settings | {"learner.row_tokens": 16384})


def time_ours(size: str, steps: int) -> dict[str, Any]:
    result = ours.time_steps(experiment(size), steps)
    chip = known_chip(result["versions"]["device"])
    if chip:
        result["update_share_of_peak"] = result["update_flops"] / result["seconds/update"] / chip.flops
    return result


def trl_job(size: str, steps: int, micro_batch: int) -> dict[str, Any]:
    built = experiment(size)
    turns = [turn | {"micro_batch": micro_batch} for turn in workloads.turns(built)]
    turns[-1]["micro_batch"] = WORKLOAD.rollouts  # the answers' prompts are short
    model = {"architecture": built.model.architecture.to_hub_config(), "dtype": "bfloat16", "lora_rank": _RANK}
    return model | {"rollouts": WORKLOAD.rollouts, "steps": steps, "turns": turns}


def time_trl(job: dict[str, Any], python: str) -> dict[str, Any]:
    result = environments.last_json_line([python, "-m", "benchmarks.peers.trl_step"], json.dumps(job))
    first, *steady = result["seconds"]
    return result | {"seconds": statistics.median(steady or [first]), "steps": steady, "first_step_seconds": first}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", choices=_OUR_REMAT, required=True)
    parser.add_argument("--only", choices=["ours", "trl"], default="ours")
    parser.add_argument("--steps", type=int, default=3, help="steady steps, after the first")
    parser.add_argument("--micro-batch", type=int, help="TRL's, in sequences")
    parser.add_argument("--python", help="of an environment with trl and peft; by default one is set up")
    flags = parser.parse_args()
    if flags.steps < 0:
        parser.error("--steps cannot be negative")
    if flags.only == "ours":
        result = time_ours(flags.size, flags.steps)
    else:
        jax.config.update("jax_platforms", "cpu")  # the card is TRL's alone
        job = trl_job(flags.size, flags.steps, flags.micro_batch or _TRL_MICRO_BATCH[flags.size])
        result = time_trl(job, flags.python or str(environments.python("trl")))
    print(json.dumps({"size": flags.size, "trainer": flags.only, **result}))


if __name__ == "__main__":
    main()
