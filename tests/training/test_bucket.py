import shutil
import subprocess
import sys

import pytest

from tests.training.test_resume import ROOT

OFFLINE = ["unshare", "--map-root-user", "--net"]


@pytest.mark.slow
def test_a_run_in_a_bucket_resumes_from_a_torn_checkpoint_and_is_scored(tmp_path):
    if not shutil.which("unshare") or subprocess.run([*OFFLINE, "true"]).returncode:
        pytest.skip("needs a network namespace")
    command = [*OFFLINE, sys.executable, "-m", "tests.training.bucket", tmp_path / "run"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
