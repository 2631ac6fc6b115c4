import os
import pathlib

import pytest

# Set before JAX starts, and inherited by the commands that tests launch.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("JAX_DEFAULT_MATMUL_PRECISION", "highest")


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("MMPO_TEST_DATA")
    if not folder:
        pytest.skip("MMPO_TEST_DATA is not set")
    return pathlib.Path(folder)
