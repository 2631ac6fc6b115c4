"""Times one trainer on one workload, and ends with a line of JSON.

example: python -m benchmarks.step --workload=A --only=ours

Each peer runs its own GRPO trainer on our prompts' ids. Tunix uses its `vanilla` rollout, with its Llama's
`rope_theta` and pad id corrected. TRL's count of sampled tokens is checked, and Tunix's is not. The peers get our
allocator settings, which raises their memory too, and on AMD CPUs TRL gets MKL's kernels for Intel. On an AMD EPYC,
TRL's A took 52 s so, and 82 s with --untuned (one run each).
The peers use no recomputation. Neither can rewrite a context, so each turn of B is an unpadded batch of its own,
which costs them three optimiser steps where we take one.
"""

import argparse
import json
import statistics
from typing import Any

from benchmarks import environments, ours, tables, workloads
from mmpo_jax.process.runtime import configure_process

# The fastest and leanest on workload A, untuned: 2, 4 and 8 sequences took TRL 40, 41 and 48 s, and 2 and 4 took Tunix
# 57 and 59 s.
# A GPU's is a guess that nobody has tuned.
_MICRO_BATCH_TOKENS = 9600 if environments.HAS_GPU else 1200


def time_peer(peer: str, name: str, steps: int, micro_batch_tokens: int, *, tuned: bool = True) -> dict[str, Any]:
    """Each turn is a batch of its own, unpadded, and a step's time is the sum over the turns."""
    workload, results = workloads.WORKLOADS[name], []
    for turn in workloads.turns(workloads.experiment(workload)):
        fitting = micro_batch_tokens // (len(turn["prompts"][0]) + turn["sampled_tokens"])
        micro_batch = min(workload.problems * workload.rollouts, 1 << max(fitting.bit_length() - 1, 0))
        micro_batch = max(micro_batch, 2 if peer == "tunix" else 1)  # its smallest is a group
        job = {"model": workloads.MODEL, "rollouts": workload.rollouts, "steps": steps, "micro_batch": micro_batch}
        job["lora_rank"] = workload.lora_rank
        result = environments.run(peer, f"{peer}_step", job | turn, tuned=tuned)
        results.append({"micro_batch": micro_batch, **result})
    first, *steady = (sum(seconds) for seconds in zip(*(result["seconds"] for result in results), strict=True))
    return {
        "seconds": statistics.median(steady or [first]),
        "steps": steady,
        "first_step_seconds": first,
        "peak_bytes": max(result["peak_bytes"] for result in results),
        "micro_batches": [result["micro_batch"] for result in results],
        "versions": results[0]["versions"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workload", choices=workloads.WORKLOADS, required=True)
    parser.add_argument("--only", choices=["ours", *tables.PEERS], default="ours")
    parser.add_argument("--steps", type=int, default=3, help="steady steps, after the first; with 0 the first is timed")
    parser.add_argument("--micro-batch-tokens", type=int, help="a peer's; rounded down to a power of two of sequences")
    parser.add_argument(
        "--compile-cache", default="", help="our persistent cache; by default none, to show compile time"
    )
    parser.add_argument("--untuned", action="store_true", help="runs a peer with its allocator and MKL as installed")
    flags = parser.parse_args()
    if flags.steps < 0:
        parser.error("--steps cannot be negative")
    if flags.only == "tunix" and workloads.WORKLOADS[flags.workload].lora_rank:
        parser.error("Tunix is timed only with all weights")
    if flags.only == "ours":
        configure_process(flags.compile_cache)
        result = ours.time_steps(workloads.experiment(workloads.WORKLOADS[flags.workload]), flags.steps)
    else:
        tokens = flags.micro_batch_tokens or _MICRO_BATCH_TOKENS
        result = time_peer(flags.only, flags.workload, flags.steps, tokens, tuned=not flags.untuned)
    print(json.dumps({"workload": flags.workload, "trainer": flags.only, **result}))


if __name__ == "__main__":
    main()
