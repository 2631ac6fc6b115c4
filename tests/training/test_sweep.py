import pytest

from mmpo_jax import sweep as command
from mmpo_jax.runs.metrics import read_metrics
from mmpo_jax.training import sweeping
from mmpo_jax.training.trainer import Trainer
from tests.training.test_train import untimed


@pytest.mark.slow
def test_arms_share_a_warm_start_equal_their_own_runs_and_are_not_run_twice(lab_run, tmp_path, monkeypatch):
    warmed, warm_step = [], Trainer.warm_step
    monkeypatch.setattr(Trainer, "warm_step", lambda self, step: warmed.append(step) or warm_step(self, step))
    flags = ["--config=lab:smoke", f"--workdir={tmp_path}", "--config.eval.methods=agent"]
    flags += ["--seeds", "0", "1", "--vary", "algorithm.name", "grpo", "mmpo"]
    command.main(flags)
    assert warmed == [1, 2, 3] * 2
    [forked] = tmp_path.glob("mmpo-*-seed0")
    assert untimed(read_metrics(forked)) == untimed(read_metrics(lab_run))
    summary = (tmp_path / "summary.md").read_text()
    assert "| mmpo | 4 documents of generated lab puzzles, validation | 2 x 8 |" in summary
    monkeypatch.setattr(sweeping, "train", lambda *args: pytest.fail("a finished run was started again"))
    command.main(flags)
    assert (tmp_path / "summary.md").read_text() == summary and (tmp_path / "report.html").exists()


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--vary algorithm.name grpo mppo", "Did you mean 'mmpo'"),
        ("--vary algorithm.name=grpo,mmpo", "has no values"),
        ("--arm grpo", "with no value"),
        ("--vary steps 1 2", "change no step"),
        ("--vary seed 1 2", "--seeds"),
    ],
)
def test_a_mistake_in_any_arm_is_named_before_one_runs(flags, named, tmp_path, capsys):
    with pytest.raises(SystemExit) as stop:
        command.main(["--config=lab:smoke", f"--workdir={tmp_path}", *flags.split()])
    assert stop.value.code == 2 and named in capsys.readouterr().err and not list(tmp_path.iterdir())
