"""GRPO steps of TRL's own trainer, without vLLM.

A job has `rollouts` for each prompt, the number of steady `steps` that follow the first, and:

  model          a Hub name or a folder; or else
  architecture   the content of a config.json. The weights are random, and no network is needed
  dtype          float32 (default) or bfloat16. Adapters and Adam's moments take it too, which is TRL's fastest
  lora_rank      adapters on all seven projections; 0 (default) trains all weights
  kl             the KL term's weight (default 0)
  remat          gradient checkpointing (default false)
  turns          each is a GRPO batch of its own. With no `turns`, the job itself is the one turn

A turn has `prompts` (lists of ids), `sampled_tokens`, and the sequences in a `micro_batch`. If they do not all fit in
one call of `generate`, `generation_batch` says how many do: a multiple of `rollouts` and of `micro_batch`.

The result's `seconds` and `generation_seconds` have an entry for each step, summed over the `turns`.
"""

import gc
import json
import sys
import tempfile
import time
from typing import Any

import datasets
import huggingface_hub.constants
import tokenizers
import torch
import transformers
import trl
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.peers import protocol

GPU = torch.cuda.is_available()
_DEFAULTS: dict[str, Any] = {"dtype": "float32", "lora_rank": 0, "kl": 0.0, "remat": False}
_PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
# cuDNN is left out: it builds a graph for each new length, and every decoded token brings one.
_GENERATION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def now() -> float:
    """The time, once the GPU has done all that it was given."""
    if GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []
        self.generation_seconds: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.generation_seconds.append(0.0)
        self.started = now()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(now() - self.started)


class TimedTrainer(trl.GRPOTrainer):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        self.clock = Clock()
        super().__init__(*arguments, callbacks=[self.clock], **options)

    def _generate(self, *arguments: Any, **options: Any) -> Any:
        started = now()
        with sdpa_kernel(_GENERATION_KERNELS):
            generated = super()._generate(*arguments, **options)
        self.clock.generation_seconds[-1] += now() - started
        return generated


def numbered_tokenizer(vocabulary: int) -> Any:
    """Writes id 7 as the word `<7>`, so that any ids survive decoding and encoding."""
    words = {f"<{token}>": token for token in range(vocabulary)}
    last = f"<{vocabulary - 1}>"
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token=last))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=last, pad_token=last)


def open_model(job: dict[str, Any], folder: str) -> tuple[Any, Any]:
    """The job's model and tokenizer."""
    options = {"dtype": getattr(torch, job["dtype"]), "attn_implementation": "sdpa"}
    if "architecture" not in job:
        model = transformers.AutoModelForCausalLM.from_pretrained(job["model"], **options)
        return model, transformers.AutoTokenizer.from_pretrained(job["model"])
    config = transformers.AutoConfig.for_model(**job["architecture"])
    with torch.device("cuda" if GPU else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, **options)
    if job["kl"] and not job["lora_rank"]:  # TRL reads its reference model from where the policy came from
        model.save_pretrained(folder)
        model.config.name_or_path = folder
    return model, numbered_tokenizer(config.vocab_size)


def lora_config(rank: int) -> Any:
    if not rank:
        return None
    import peft

    return peft.LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=rank, target_modules=_PROJECTIONS)


def grpo_config(job: dict[str, Any], turn: dict[str, Any], folder: str) -> Any:
    sequences = len(turn["prompts"]) * job["rollouts"]
    return trl.GRPOConfig(
        folder,
        use_cpu=not GPU,
        bf16=False,  # this asks for autocast, and the weights already have the job's dtype
        gradient_checkpointing=job["remat"],
        optim="adamw_torch_fused",
        beta=job["kl"],
        num_generations=job["rollouts"],
        per_device_train_batch_size=turn["micro_batch"],
        gradient_accumulation_steps=sequences // turn["micro_batch"],
        generation_batch_size=turn.get("generation_batch", sequences),
        max_completion_length=turn["sampled_tokens"],
        top_k=0,
        generation_kwargs={"min_new_tokens": turn["sampled_tokens"], "use_cache": True},
        pad_to_multiple_of=None,  # padding needs a mask, and a mask rules out flash attention
        shuffle_dataset=False,
        max_steps=job["steps"] + 1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )


def check_turn(turn: dict[str, Any], rollouts: int) -> None:
    """Refuses sizes with which TRL would leave sequences out."""
    sequences = len(turn["prompts"]) * rollouts
    together = turn.get("generation_batch", sequences)
    if sequences % together or together % rollouts or together % turn["micro_batch"]:
        raise ValueError(
            f"micro_batch ({turn['micro_batch']}) and rollouts ({rollouts}) must divide generation_batch ({together}), "
            f"and that must divide the turn's {sequences} sequences"
        )


def time_turn(job: dict[str, Any], turn: dict[str, Any], model: Any, tokenizer: Any, folder: str) -> dict[str, Any]:
    """Trains on one turn's batch at every step, and leaves `model` ready for the next trainer."""
    options = grpo_config(job, turn, folder)

    def reward(completions: list[str], completion_ids: list[list[int]], **_: Any) -> list[float]:
        if [len(ids) for ids in completion_ids] != [turn["sampled_tokens"]] * options.generation_batch_size:
            raise ValueError("TRL did not sample the workload's tokens")
        return protocol.noise(completions)

    data = datasets.Dataset.from_dict({"prompt": protocol.prompt_texts(turn, tokenizer) * options.max_steps})
    adapters = lora_config(job["lora_rank"])
    trainer = TimedTrainer(model, reward, options, data, processing_class=tokenizer, peft_config=adapters)
    for weight in trainer.model.parameters():  # PEFT makes float32 adapters, and casts each input to match
        weight.data = weight.data.to(getattr(torch, job["dtype"]))
    if GPU:
        torch.cuda.reset_peak_memory_stats()
    trainer.train()
    if adapters:
        trainer.model.unload()
    vars(model).pop("forward", None)  # each trainer wraps it
    return {
        "seconds": trainer.clock.seconds,
        "generation_seconds": trainer.clock.generation_seconds,
        "peak_bytes": torch.cuda.max_memory_allocated() if GPU else None,
    }


def sum_over_turns(results: list[dict[str, Any]], key: str) -> list[float]:
    by_turn = [result[key] for result in results]
    return [sum(step) for step in zip(*by_turn, strict=True)]


def main() -> None:
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
    job = _DEFAULTS | protocol.read_job()
    turns = job.get("turns", [job])
    for turn in turns:
        check_turn(turn, job["rollouts"])
    results = []
    with tempfile.TemporaryDirectory() as folder:
        model, tokenizer = open_model(job, folder)
        for number, turn in enumerate(turns):
            results.append(time_turn(job, turn, model, tokenizer, folder))
            print(f"turn {number}: {json.dumps(results[-1])}", file=sys.stderr, flush=True)
            gc.collect()  # frees the last trainer's optimiser and reference model
    protocol.report(
        ["trl", "torch", "transformers"] + (["peft"] if job["lora_rank"] else []),
        max(result["peak_bytes"] for result in results) if GPU else None,
        seconds=sum_over_turns(results, "seconds"),
        generation_seconds=sum_over_turns(results, "generation_seconds"),
        turns=results,
        device=torch.cuda.get_device_name() if GPU else "cpu",
    )


if __name__ == "__main__":
    main()
