import pytest

from mmpo_jax.config import load_config
from mmpo_jax.experiment.building import build
from mmpo_jax.training.trainer import Trainer


@pytest.mark.slow
def test_rl_teaches_the_lab_policy_what_to_keep(optimised):
    small = {"task.documents": 4, "task.chunk_tokens": 3, "warm_start.steps": 300}
    trainer = Trainer(build(load_config("lab", small)))
    for step in range(1, 301):
        trainer.warm_step(step)
    before = trainer.evaluate()[0]["eval/accuracy"]
    for step in range(1, 21):
        trainer.rl_step(step)
    assert trainer.evaluate()[0]["eval/accuracy"] > before + 0.15
