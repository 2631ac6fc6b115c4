"""Real processes, really killed."""

import os
import pathlib
import signal
import subprocess
import sys
import time

import pytest

from mmpo_jax.runs import checkpoints
from mmpo_jax.runs.files import read_lines
from tests.training.test_train import untimed

ROOT = pathlib.Path(__file__).parents[2]


def start(folder, *flags, **environment):
    command = [sys.executable, "-m", "mmpo_jax.train", "--config=configs/hotpot.py:smoke", f"--workdir={folder}"]
    command += ["--config.task.reward=tests.outside:low_ids_then_sigterm", "--config.checkpoint_every=2", *flags]
    return subprocess.Popen(command, cwd=ROOT, env=os.environ | environment, stderr=subprocess.PIPE, text=True)


def finish(process):
    errors = process.communicate(timeout=300)[1]
    return process.returncode, errors


def wait_for(process, happened):
    while not happened():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.001)


def metrics(folder):
    return untimed(read_lines(folder / "metrics.jsonl"))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    assert finish(start(folder))[0] == 0
    return metrics(folder)


@pytest.mark.slow
def test_sigkill_between_saves_and_in_mid_save_resumes_to_the_same_metrics(tmp_path, unbroken):
    moments = [
        lambda: len(metrics(tmp_path)) >= 4,  # in the warm start, a step past its checkpoint
        lambda: list(tmp_path.glob("checkpoints/step_000002.orbax-checkpoint-tmp*/*")),
        lambda: (tmp_path / "checkpoints/step_000003").exists(),  # before the last evaluation
    ]
    for moment in moments:
        process = start(tmp_path)
        wait_for(process, moment)
        process.kill()
        assert finish(process)[0] == -signal.SIGKILL
        with (tmp_path / "metrics.jsonl").open("a") as file:
            file.write('{"step": 1, "torn')
    assert finish(start(tmp_path))[0] == 0
    assert metrics(tmp_path) == unbroken
    assert (tmp_path / "metrics.jsonl").read_text().count("\n") == len(unbroken)
    assert not list(tmp_path.glob("checkpoints/*tmp*"))


@pytest.mark.slow
def test_sigterm_saves_first_and_a_second_process_is_refused(tmp_path, unbroken):
    process = start(tmp_path, "--config.checkpoint_every=100", SIGTERM_RUN=str(tmp_path))
    wait_for(process, (tmp_path / "run.json").exists)
    process.send_signal(signal.SIGSTOP)
    status, errors = finish(start(tmp_path))
    process.send_signal(signal.SIGCONT)
    assert status == 2 and "Another process" in errors and "Traceback" not in errors

    assert finish(process)[0] == 128 + signal.SIGTERM
    assert checkpoints.finished(tmp_path)[-1].name == "step_000001"
    assert finish(start(tmp_path))[0] == 0
    assert metrics(tmp_path) == unbroken
