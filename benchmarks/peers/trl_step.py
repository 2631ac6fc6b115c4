"""GRPO steps of TRL's own trainer."""

import tempfile
import time
from typing import Any

import datasets
import torch
import transformers
import trl

from benchmarks.peers import protocol


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.started = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - self.started)


def main() -> None:
    job, clock, gpu = protocol.read_job(), Clock(), torch.cuda.is_available()
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"])
    prompts, sampled = protocol.prompt_texts(job, tokenizer), job["sampled_tokens"]

    def reward(completions: list[str], completion_ids: list[list[int]], **_: Any) -> list[float]:
        if [len(ids) for ids in completion_ids] != [sampled] * len(prompts) * job["rollouts"]:
            raise ValueError("TRL did not sample the workload's tokens")
        return protocol.noise(completions)

    with tempfile.TemporaryDirectory() as folder:
        options = trl.GRPOConfig(
            folder,
            use_cpu=not gpu,
            bf16=False,
            gradient_checkpointing=False,
            model_init_kwargs={"dtype": torch.float32},
            optim="adamw_torch_fused",
            beta=0.0,
            num_generations=job["rollouts"],
            per_device_train_batch_size=job["micro_batch"],
            gradient_accumulation_steps=len(prompts) * job["rollouts"] // job["micro_batch"],
            max_completion_length=sampled,
            generation_kwargs={"min_new_tokens": sampled},
            max_steps=job["steps"] + 1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        data = datasets.Dataset.from_dict({"prompt": prompts * options.max_steps})
        trl.GRPOTrainer(job["model"], reward, options, data, processing_class=tokenizer, callbacks=[clock]).train()
    protocol.report(["trl", "torch"], torch.cuda.max_memory_allocated() if gpu else None, seconds=clock.seconds)


if __name__ == "__main__":
    main()
