"""Reads a config file, applies overrides, and finds the functions that a config names."""

import ast
import copy
import importlib
import inspect
import os
import pathlib
import re
import runpy
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ml_collections

from mmpo_jax.config.keys import OPEN_SECTIONS, PROMPT, has_trait
from mmpo_jax.config.schema import Config, check, defaults, flatten, is_option
from mmpo_jax.errors import UserError, suggest
from mmpo_jax.text import TextFile

_PACKAGE = pathlib.Path(__file__).parents[1]
_INSTALLED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_FILE = "file:"


def load_config(spec: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None) -> Config:
    """The config of `FILE[:preset]`, or of a built-in `NAME[:preset]`, with dotted keys overridden.

    Args:
        spec: such as `configs/hotpot.py:smoke` or `hotpot`.
        overrides: values by dotted key. Text is parsed as on the command line.

    Returns:
        A checked config.
    """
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
    named_files = {key: value for key, value in flatten(config) if _names_a_file(key, value)}
    return overridden(config, {**named_files, **(overrides or {})})


def from_preset(name: str, preset: str, presets: Mapping[str, Callable[[Config], None]]) -> Config:
    """The defaults, as changed by one of the config `name`'s presets.

    Args:
        name: of the config, for the message about an unknown preset.
        preset: the one to take.
        presets: by name, functions that change a config in place.
    """
    if preset not in presets:
        raise UserError(f"The config {name} has no preset {preset!r}. {suggest(preset, presets)}")
    config = defaults()
    presets[preset](config)
    return config


def overridden(config: Config, overrides: Mapping[str, Any]) -> Config:
    """A checked copy with dotted keys set. Text is parsed as on the command line."""
    config = copy.deepcopy(config)
    for key, value in overrides.items():
        _override(config, key, _read_prompt(key, value) if _names_a_file(key, value) else value)
    check(config)
    return config


def read_options(key: str, given: Config, known: Mapping[str, Sequence[Any]]) -> dict[str, Any]:
    """A built-in's own options. `known` lists each one's choices, the default first; a lone one allows any."""
    options = {name: choices[0] for name, choices in known.items()}
    for name, value in given.items():
        if name not in known:
            raise UserError(f"The config has no key '{key}.{name}'. {suggest(name, known)}")
        if isinstance(options[name], str) and len(known[name]) == 1:
            value = str(value)
        elif isinstance(options[name], str) and value not in known[name]:
            raise UserError(f"{key}.{name} cannot be {value!r}. {suggest(str(value), known[name])}")
        if isinstance(options[name], bool) and not isinstance(value, int):
            if str(value).lower() not in _BOOLEANS:
                raise UserError(f"{key}.{name} cannot be {value!r}. Give true or false.")
            value = _BOOLEANS[str(value).lower()]
        if not isinstance(options[name], str) and type(value) not in (int, type(options[name])):
            raise UserError(f"{key}.{name} cannot be {value!r}. Give a number like {options[name]}.")
        options[name] = value
    return options


def resolve(
    key: str, name: str, built_in: Mapping[str, Callable[..., Any]], *takes: str, optional: str = ""
) -> Callable[..., Any]:
    """What the config key `key` names: a built-in, or `module:function`.

    Args:
        key: for messages.
        name: the key's value.
        built_in: what plain names stand for.
        takes: the names of the arguments that it will be called with.
        optional: a further argument, which it gets if it has a parameter of that name.

    Returns:
        The function or class.
    """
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
        signature = inspect.signature(found)
        signature.bind(*takes, **dict.fromkeys({optional} & signature.parameters.keys()))
    except TypeError as error:
        raise UserError(f"{key}={name!r}: {error}. Name a function that takes ({', '.join(takes)}).") from None
    except ValueError:  # compiled functions may have no signature
        pass
    return found


def built_in_configs() -> dict[str, pathlib.Path]:
    return {path.stem: path for path in _INSTALLED.glob("[!_]*.py")}


def _find(name: str) -> pathlib.Path:
    installed = built_in_configs()
    path = pathlib.Path(name).expanduser()
    if path.is_file():
        return path
    if name not in installed:
        raise UserError(f"There is no config file {name!r}. Give a path, or one of: {', '.join(sorted(installed))}.")
    return installed[name]


def _names_a_file(key: str, value: Any) -> bool:
    is_prompt = has_trait(key, PROMPT)
    return is_prompt and isinstance(value, str) and value.startswith(_FILE)


def _read_prompt(key: str, value: str) -> str:
    """The file's text, less the one newline that editors end a file with."""
    path = pathlib.Path(value.removeprefix(_FILE)).expanduser()
    try:
        return TextFile(path).read().removesuffix("\n")
    except UserError as error:
        raise UserError(f"{key} names a file. {error}") from None


def _override(config: Config, key: str, value: Any) -> None:
    if key in OPEN_SECTIONS:
        for name, item in _section(key, value).items():
            _override(config, f"{key}.{name}", item)
        return
    known = dict(flatten(config))
    if key not in known and not is_option(key):
        raise UserError(f"The config has no key {key!r}. {suggest(key, known)}")
    current = known.get(key)
    try:
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        if key == "model.checkpoint" and type(value) is int:
            value = str(value)
        section, _, name = key.rpartition(".")
        is_section = section in OPEN_SECTIONS or any(other.startswith(f"{section}.") for other in known)
        if section and not is_section:
            raise UserError(f"The config has no section {section!r}. Give your option a name with no dot in it.")
        value = _parse(value, current) if isinstance(value, str) else value
        if isinstance(current, tuple | list) and not is_option(key):
            value = type(current)(value)
        (config[section] if section else config)[name] = value
    except UserError:
        raise
    except (TypeError, ValueError, KeyError):
        kind = {bool: "true or false", int: "a whole number", float: "a number"}.get(type(current))
        raise UserError(f"{key} cannot be {value!r}. Give {kind or f'a value like {current!r}'}.") from None


def _section(key: str, value: Any) -> Mapping[str, Any]:
    """A whole section's values: a dict, or as text a dict or `name=value,name=value`."""
    if isinstance(value, str) and re.match(r"\w+=", value):
        return dict(item.split("=", 1) for item in re.split(r",\s*(?=\w+=)", value))
    if isinstance(value, str):
        value = _parse(value, None)
    if not isinstance(value, Mapping | Config):
        raise UserError(f"{key} cannot be {value!r}. Set each of its keys, as in {key}.NAME=VALUE.")
    return dict(value.items())


def _parse(text: str, current: Any) -> Any:
    if isinstance(current, bool):
        return _BOOLEANS[text.lower()]
    if isinstance(current, str | int | float):
        return type(current)(text)
    try:
        value = ast.literal_eval(text)
    except (SyntaxError, ValueError):
        value = text
    if isinstance(current, tuple | list) and not isinstance(value, tuple | list):
        return type(current)(_parse(item.strip(), None) for item in text.strip("()[]").split(",") if item.strip())
    return value
