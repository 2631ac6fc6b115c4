"""Prints how far transformers' logits for a run's exports are from the run's own.

It needs torch, and peft for a run with adapters: python -m tests.models.check_export RUN
"""

import pathlib
import sys
import tempfile

import numpy as np
import torch
import transformers

from mmpo_jax.experiment.sources import run_base, run_variables
from mmpo_jax.models import Decoder, make_mesh
from mmpo_jax.runs import checkpoints
from mmpo_jax.training import export

if __name__ == "__main__":
    run, gaps = pathlib.Path(sys.argv[1]), []
    model = Decoder((base := run_base(run)).architecture, make_mesh())
    variables = run_variables(checkpoints.last(run), base, model)
    ids = np.array([base.chat.tokenizer.encode("Which river flows through Cairo, and into which sea?")])
    ours = np.asarray(model.apply(variables, ids))
    for adapter in sorted({False, "lora" in variables}):
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            out = export(run, pathlib.Path(folder, "model"), adapter=adapter)
            theirs = transformers.AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32)(torch.tensor(ids))
        gaps.append(np.abs(theirs.logits.numpy() - ours).max())
        print(f"{'adapter' if adapter else 'merged'}: the largest difference is {gaps[-1]:.1e}")
    sys.exit(int(max(gaps) > 1e-3))
