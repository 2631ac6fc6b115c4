"""The project as it is installed outside its checkout."""

import os
import pathlib
import re
import shutil
import subprocess
import sys
import tomllib

import pytest

from mmpo_jax.errors import UserError, import_extra

ROOT = pathlib.Path(__file__).parents[1]
CONFIGS = sorted(path.stem for path in ROOT.glob("configs/[!_]*.py"))
COMMANDS = sorted(path.stem for path in ROOT.glob("mmpo_jax/*.py") if "def main(" in path.read_text())


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Runs Python in an empty folder, with the package built as a wheel and installed."""
    source, site, empty = map(tmp_path_factory.mktemp, ("source", "site", "empty"))
    for name in ("mmpo_jax", "configs", "pyproject.toml", "setup.py", "README.md", "LICENSE"):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    flags = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--no-compile", f"--target={site}"]
    subprocess.run([sys.executable, "-m", "pip", "install", *flags, source], check=True)

    def run(*arguments):
        environment = os.environ | {"PYTHONPATH": str(site), "HF_HUB_OFFLINE": "1"}
        return subprocess.check_output([sys.executable, *arguments], cwd=empty, env=environment, text=True)

    assert run("-c", "import mmpo_jax; print(mmpo_jax.__file__)").startswith(str(site))
    run.package = site / "mmpo_jax"
    return run


def test_the_wheel_holds_every_file(python):
    wanted = [path.relative_to(ROOT / "mmpo_jax") for path in ROOT.glob("mmpo_jax/**/*.*") if path.suffix != ".pyc"]
    wanted += [pathlib.Path("configs", f"{name}.py") for name in CONFIGS]
    assert (
        pathlib.Path("py.typed") in wanted and [path for path in wanted if not (python.package / path).exists()] == []
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGS)
def test_every_smoke_preset_runs_from_the_wheel(python, name, tmp_path):
    python("-m", "mmpo_jax.train", f"--config={name}:smoke", f"--workdir={tmp_path}")
    assert (tmp_path / "report.html").exists()


@pytest.mark.parametrize("command", COMMANDS)
def test_help_is_short_has_an_example_and_needs_no_jax(python, command):
    code = f"import sys; sys.modules.update(jax=None); from mmpo_jax.{command} import main; main(['--help'])"
    shown = python("-c", code)
    assert f"example: python -m mmpo_jax.{command}" in shown and len(shown.splitlines()) <= 30


def test_a_foreign_model_trains_with_only_jax_and_chex(python):
    others = [
        "flax",
        "optax",
        "orbax",
        "transformers",
        "tensorflow_datasets",
        "ml_collections",
        "etils",
        "pyarrow",
        "tqdm",
        "matplotlib",
    ]
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "kernels.md").read_text(), re.DOTALL)
    shown = python("-c", f"import sys; sys.modules.update(dict.fromkeys({others}))\n{example}")
    rewarded, punished = map(float, shown.split())
    assert rewarded > 0.1 > -0.1 > punished


def test_a_missing_extra_names_an_install_line_that_exists():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    source = "".join(path.read_text() for path in ROOT.glob("mmpo_jax/**/*.py"))
    assert set(re.findall(r'import_extra\("[\w.]+", "(\w+)"\)', source)) == extras.keys() - {
        "cuda",
        "cuda12",
        "tpu",
        "bench",
        "dev",
    }
    with pytest.raises(UserError, match=r'pip install "mmpo_jax\[overlap\]"'):
        import_extra("no_such_module", "overlap")
