import resource
import signal

import numpy as np
import pytest

from mmpo_jax.errors import UserError
from mmpo_jax.runs import checkpoints
from mmpo_jax.runs.position import Position


def test_a_write_that_fails_in_mid_checkpoint_leaves_the_last_one(tmp_path):
    """The system refuses to let a file grow, as on a full disk."""
    weights = {"trained": {"w": np.random.default_rng(0).normal(size=500_000).astype(np.float32)}}
    checkpoints.save(tmp_path, Position(1), weights, {}, keep=1)
    before, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, before[1]))
    try:
        with pytest.raises(UserError, match=r"(?s)step_000002.*too large.*Earlier checkpoints are intact"):
            checkpoints.save(tmp_path, Position(2), weights, {}, keep=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)
    assert [path.name for path in tmp_path.glob("checkpoints/*")] == ["step_000001"]
    np.testing.assert_array_equal(
        checkpoints.restore(checkpoints.last(tmp_path), weights)["trained"]["w"], weights["trained"]["w"]
    )
