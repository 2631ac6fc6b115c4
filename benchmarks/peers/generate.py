"""transformers' `generate`."""

import time

import torch
import transformers

from benchmarks.peers import protocol


def main() -> None:
    job, device = protocol.read_job(), "cuda" if torch.cuda.is_available() else "cpu"
    model = transformers.AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32).to(device)
    ids, sampled, seconds = torch.tensor(job["prompts"], device=device), job["sampled_tokens"], []
    for _ in range(job["steps"] + 1):
        started = time.perf_counter()
        options = {"do_sample": True, "top_k": 0, "min_new_tokens": sampled, "max_new_tokens": sampled}
        model.generate(ids, attention_mask=torch.ones_like(ids), **options).cpu()
        seconds.append(time.perf_counter() - started)
    protocol.report(["transformers", "torch"], None, seconds=seconds)


if __name__ == "__main__":
    main()
