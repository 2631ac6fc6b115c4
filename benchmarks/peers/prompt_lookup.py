"""transformers' greedy `generate`, one call after another, drafting `tokens` from the prompt unless that is 0."""

import time

import torch
import transformers

from benchmarks.peers import protocol


def main() -> None:
    job = protocol.read_job()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = transformers.AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32).to(device)
    options = {"do_sample": False, "prompt_lookup_num_tokens": job["tokens"] or None}

    def reply(prompt: list[int], max_tokens: int) -> list[int]:
        ids = torch.tensor([prompt], device=device)
        whole = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_tokens, **options)
        return whole[0, len(prompt) :].tolist()[:max_tokens]

    reply(**job["calls"][0])  # the first call reads the weights from the disk
    started = time.perf_counter()
    replies = [reply(**call) for call in job["calls"]]
    protocol.report(["transformers", "torch"], None, seconds=time.perf_counter() - started, replies=replies)


if __name__ == "__main__":
    main()
