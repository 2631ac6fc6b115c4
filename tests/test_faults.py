import pytest

from tests.faults import FAULTS, ROOT


@pytest.mark.parametrize("fault", FAULTS)
def test_the_fault_can_still_be_put_back(fault):
    file, right, _, _ = FAULTS[fault]
    assert (ROOT / "mmpo_jax" / file).read_text().count(right) == 1


def test_every_fault_names_a_test_that_exists():
    tests = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    assert [test for *_, test in FAULTS.values() if f"def {test}" not in tests] == []
