"""Gives each peer an environment of its own, and runs a script of benchmarks/peers in it."""

import json
import os
import pathlib
import shutil
import subprocess
import sys
from typing import Any

ROOT = pathlib.Path(__file__).parents[1]
HAS_GPU = shutil.which("nvidia-smi") is not None
_PACKAGES = {
    "trl": ["torch==2.13.0", "trl==1.20.0", "peft"],
    "tunix": ["google-tunix==0.1.7", "jax[cuda13]" if HAS_GPU else "jax"],
}


def python(peer: str) -> pathlib.Path:
    folder = ROOT / f".venv-{peer}"
    if not (ready := folder / ".installed").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run(
            [folder / "bin/python", "-m", "pip", "install", "-q", *_PACKAGES[peer]], check=True, stdout=sys.stderr
        )
        ready.touch()
    return folder / "bin/python"


def run(peer: str, script: str, job: dict[str, Any]) -> dict[str, Any]:
    return last_json_line([python(peer), "-m", f"benchmarks.peers.{script}"], json.dumps(job))


def last_json_line(command: list[Any], given: str = "") -> dict[str, Any]:
    # float32 means float32 on a GPU too, and a JAX process takes only the memory that it needs.
    settings = {"JAX_DEFAULT_MATMUL_PRECISION": "highest", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"} if HAS_GPU else {}
    output = subprocess.check_output(command, input=given, text=True, cwd=ROOT, env=settings | dict(os.environ))
    return json.loads(output.splitlines()[-1])
