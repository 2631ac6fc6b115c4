from tests.faults import FAULTS, ROOT


def test_every_fault_names_a_test_that_exists():
    tests = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    assert [test for *_, test in FAULTS.values() if f"def {test}" not in tests] == []
