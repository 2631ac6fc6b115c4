"""Reads a config file, applies overrides, and finds the functions that a config names."""

import ast
import importlib
import inspect
import os
import pathlib
import runpy
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import ml_collections

from mmpo_jax.config.schema import Config, check, flatten, is_option
from mmpo_jax.errors import UserError, suggest

_PACKAGE = pathlib.Path(__file__).parents[1]
_INSTALLED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


def load_config(spec: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None) -> Config:
    """The config of `FILE[:preset]`, or of a built-in `NAME[:preset]`, with dotted keys overridden."""
    name, colon, preset = os.fspath(spec).rpartition(":")
    if not colon or preset.endswith(".py"):
        name, preset = os.fspath(spec), ""
    path = _find(name)
    try:
        get_config = runpy.run_path(str(path)).get("get_config")
        if get_config is None:
            raise UserError(f"{path} defines no get_config(). Add one that returns the config.")
        if preset and not inspect.signature(get_config).parameters:
            raise UserError(f"{path} has no presets. Leave out ':{preset}'.")
        config = get_config(preset) if preset else get_config()
    except UserError:
        raise
    except Exception as error:
        lines = [f", line {at.lineno}" for at in traceback.extract_tb(error.__traceback__) if at.filename == str(path)]
        raise UserError(f"{path}{''.join(lines[-1:])}: {type(error).__name__}: {error}") from error
    if not isinstance(config, ml_collections.ConfigDict):
        raise UserError(f"get_config() in {path} must return a config. Start from mmpo_jax.config.defaults().")
    if config.get("name") == "run":
        config.name = "-".join(filter(None, [path.stem, preset]))
    for key, value in (overrides or {}).items():
        _override(config, key, value)
    check(config)
    return config


def resolve(key: str, name: str, built_in: Mapping[str, Callable[..., Any]], *takes: str) -> Callable[..., Any]:
    """What the config key `key` names: a built-in, or `module:function`. It will be called with `takes`."""
    module, colon, attribute = name.partition(":")
    if not colon:
        if name not in built_in:
            raise UserError(f"{key} cannot be {name!r}. {suggest(name, built_in)} Name your own as module:function.")
        return built_in[name]
    try:
        found = getattr(importlib.import_module(module), attribute)
    except Exception as error:  # importing runs the user's code
        at = traceback.extract_tb(error.__traceback__)[-1]
        remedy = f"See {at.filename}, line {at.lineno}" if at.name == "<module>" else "Check the name and PYTHONPATH"
        raise UserError(f"{key}={name!r} cannot be loaded: {type(error).__name__}: {error}. {remedy}.") from error
    try:
        inspect.signature(found).bind(*takes)
    except TypeError as error:
        raise UserError(f"{key}={name!r}: {error}. Name a function that takes ({', '.join(takes)}).") from None
    except ValueError:  # compiled functions may have no signature
        pass
    return found


def _find(name: str) -> pathlib.Path:
    installed = {path.stem: path for path in _INSTALLED.glob("[!_]*.py")}
    if (path := pathlib.Path(name).expanduser()).is_file():
        return path
    if name not in installed:
        raise UserError(f"There is no config file {name!r}. Give a path, or one of: {', '.join(sorted(installed))}.")
    return installed[name]


def _override(config: Config, key: str, value: Any) -> None:
    known = dict(flatten(config))
    if key not in known and not is_option(key):
        raise UserError(f"The config has no key {key!r}. {suggest(key, known)}")
    current = known.get(key)
    try:
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        section, _, name = key.rpartition(".")
        if section and not any(name.startswith(f"{section}.") for name in (*known, "task.options.", "agent.options.")):
            raise UserError(f"The config has no section {section!r}. Give your option a name with no dot in it.")
        (config[section] if section else config)[name] = _parse(value, current) if isinstance(value, str) else value
    except UserError:
        raise
    except (TypeError, ValueError, KeyError):
        kind = {bool: "true or false", int: "a whole number", float: "a number"}.get(type(current))
        raise UserError(f"{key} cannot be {value!r}. Give {kind or f'a value like {current!r}'}.") from None


def _parse(text: str, current: Any) -> Any:
    if isinstance(current, bool):
        return _BOOLEANS[text.lower()]
    if isinstance(current, str | int | float):
        return type(current)(text)
    try:
        return ast.literal_eval(text)
    except (SyntaxError, ValueError):
        return text
