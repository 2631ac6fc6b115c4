"""Lists what programs may rely on: names, signatures, config keys, presets and flags.

At a release, save it beside this file with `python -m tests.released.interface > tests/released/COMMIT.json`.
A saved list is never changed.
"""

import argparse
import dataclasses
import importlib
import inspect
import json
import pathlib
import runpy
from unittest import mock

import mmpo_jax
from mmpo_jax import config
from mmpo_jax.config.schema import flatten
from mmpo_jax.errors import UserError

PACKAGE = pathlib.Path(mmpo_jax.__file__).parent


def parameters(function):
    """Each one's name, kind and default. An object's text may hold its address, so only plain defaults are kept."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return None
    listed = []
    for one in signature.parameters.values():
        is_plain = one.default is None or isinstance(one.default, bool | int | float | str) or one.default == ()
        default = repr(one.default) if is_plain else "optional"
        listed.append([one.name, one.kind.name, "required" if one.default is one.empty else default])
    return listed


def members(kind):
    """The public attributes that a class, or one of our classes above it, defines."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("mmpo_jax")]
    found = {name for base in ours for name in vars(base) if name == "__call__" or not name.startswith("_")}
    if dataclasses.is_dataclass(kind):
        found |= {field.name for field in dataclasses.fields(kind)}
    return sorted(found)


def names():
    listed = {"mmpo_jax.errors:UserError": None}
    for path in sorted(PACKAGE.glob("**/__init__.py")):
        package = importlib.import_module(".".join(path.parent.relative_to(PACKAGE.parent).parts))
        for name in getattr(package, "__all__", ()):
            value = getattr(package, name)
            key = f"{package.__name__}:{name}"
            is_ours = getattr(value, "__module__", "").startswith("mmpo_jax")
            listed[key] = parameters(value) if is_ours and callable(value) else None
            if is_ours and inspect.isclass(value):
                for member in members(value):
                    attribute = getattr(value, member, None)
                    listed[f"{key}.{member}"] = parameters(attribute) if inspect.isroutine(attribute) else None
    return listed


def presets():
    """A config offers its presets to `from_preset`, or takes those of a config that it starts from."""
    offered = {}
    from_preset = config.from_preset

    def noting(name, preset, presets):
        offered.update(presets)
        return from_preset(name, preset, presets)

    listed = {}
    for path in sorted(PACKAGE.parent.glob("configs/[!_]*.py")):
        offered.clear()
        with mock.patch.object(config, "from_preset", noting):
            get_config = runpy.run_path(str(path))["get_config"]
            get_config()
        listed[path.stem] = [preset for preset in sorted(offered) if _is_taken(get_config, preset)]
    return listed


def _is_taken(get_config, preset):
    try:
        get_config(preset)
    except UserError:
        return False
    return True


def flags():
    listed = {}
    for path in sorted(PACKAGE.glob("*.py")):
        main = getattr(importlib.import_module(f"mmpo_jax.{path.stem}"), "main", None)
        if main:
            listed[path.stem] = _flags_of(main)
    return listed


def _flags_of(main):
    class Stop(BaseException):
        pass

    def stop(parser, *_):
        raise Stop(parser)

    try:
        with mock.patch.object(argparse.ArgumentParser, "parse_args", stop):
            main([])
    except Stop as stopped:
        actions = stopped.args[0]._actions
        return {flag: [one.nargs, one.required] for one in actions for flag in one.option_strings or [one.dest]}
    raise AssertionError("the command parsed no flags")


def interface():
    listed = {"names": names(), "keys": dict(flatten(config.defaults())), "presets": presets(), "flags": flags()}
    return json.loads(json.dumps(listed))


if __name__ == "__main__":
    parts = []
    for part, entries in interface().items():
        lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(value)}" for name, value in entries.items())
        parts.append(f'"{part}": {{\n{lines}\n}}')
    print("{" + ",\n".join(parts) + "}")
