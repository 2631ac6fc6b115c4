"""A program written against a release keeps working."""

import importlib
import inspect
import json
import pathlib
import pkgutil
import subprocess
import sys

import pytest

from mmpo_jax import moved
from tests.released import interface

RELEASES = sorted(pathlib.Path(__file__).parent.glob("*.json"))
BY_PLACE = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD", "VAR_POSITIONAL")


@pytest.fixture(scope="module")
def today():
    return interface.interface()


@pytest.fixture(params=RELEASES, ids=lambda path: path.stem)
def released(request):
    return json.loads(request.param.read_text())


def still_takes(before, now):
    """Whether every call that `before` took means the same `now`."""
    placed_before, placed_now = ([name for name, kind, _ in side if kind in BY_PLACE] for side in (before, now))
    defaults_before, defaults_now = ({name: default for name, _, default in side} for side in (before, now))
    for name, kind, default in now:
        if name not in defaults_before and default == "required" and not kind.startswith("VAR"):
            return False
    for name, default in defaults_before.items():
        if name not in defaults_now or default not in ("required", defaults_now[name]):
            return False
    return placed_now[: len(placed_before)] == placed_before


@pytest.mark.parametrize(
    ("changed", "works"),
    [
        (lambda a, b=1, c=2: None, True),
        (lambda a=0, b=1: None, True),
        (lambda a, c=2, b=1: None, False),
        (lambda a, b=2: None, False),
        (lambda a, b=1, *, c: None, False),
        (lambda a, *, b=1: None, False),
        (lambda x, b=1: None, False),
    ],
)
def test_a_changed_signature_is_judged_rightly(changed, works):
    assert still_takes(interface.parameters(lambda a, b=1: None), interface.parameters(changed)) == works


def test_names_and_signatures(released, today):
    assert [name for name in released["names"] if name not in today["names"]] == []
    signatures = {name: before for name, before in released["names"].items() if before is not None}
    assert [name for name, before in signatures.items() if not still_takes(before, today["names"][name])] == []


def test_keys_presets_and_flags(released, today):
    assert {key: today["keys"].get(key) for key in released["keys"]} == released["keys"]
    for name, presets in released["presets"].items():
        assert set(presets) <= set(today["presets"][name])
    for command, flags in released["flags"].items():
        now = today["flags"][command]
        assert {flag: now.get(flag) for flag in flags} == flags
        assert [flag for flag, (_, required) in now.items() if required and flag not in flags] == []


def test_a_moved_module_is_its_successor():
    for old, new in moved.MODULES.items():
        assert importlib.import_module(f"mmpo_jax.{old}") is importlib.import_module(f"mmpo_jax.{new}")


def test_every_package_can_be_the_first_import():
    packages = [path.parent.name for path in interface.PACKAGE.glob("*/__init__.py")]
    code = f"""
import importlib, sys
for package in {packages}:
    for name in [name for name in sys.modules if name.startswith("mmpo_jax")]:
        del sys.modules[name]
    importlib.import_module("mmpo_jax." + package)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_every_public_function_and_class_has_a_docstring(today):
    def lacks_one(name):
        try:
            value = pkgutil.resolve_name(name)
        except AttributeError:  # a field with no default
            return False
        if not (inspect.isfunction(value) or inspect.ismethod(value) or inspect.isclass(value)):
            return False
        text = inspect.getdoc(value) or ""
        return not text or text.startswith(f"{value.__name__}(")  # a dataclass makes one up from its fields

    assert [name for name in today["names"] if lacks_one(name)] == []
