import pytest

from tests.faults import FAULTS, ROOT


@pytest.mark.parametrize("fault", FAULTS)
def test_the_fault_can_still_be_put_back(fault):
    file, right, _, _ = FAULTS[fault]
    assert (ROOT / "mmpo_jax" / file).read_text().count(right) == 1
