"""Finds the files that a path stands for: itself, a folder's, or a glob's."""

import glob
import os
import pathlib
import re
from collections.abc import Iterable

from mmpo_jax.errors import UserError

_NOT_DATA = re.compile(r"_|readme|licen[sc]e|dataset_infos?\.json|.*\.(md|lock|crc)$", re.IGNORECASE)
_HIDDEN = re.compile(r"\.(?!\.?$)|~\$|__MACOSX$|thumbs\.db$|desktop\.ini$", re.IGNORECASE)
_SPLIT = re.compile(r"(?<![a-z])(train|validation|valid|val|dev|test)(?![a-z])")


def find_files(path: str | os.PathLike[str]) -> list[pathlib.Path]:
    """In the order that a person would put them, with 2 before 10. A folder's hidden files are left out."""
    if "://" in os.fspath(path):
        from etils import epath

        return [epath.Path(path)]  # type: ignore[list-item]
    if (root := pathlib.Path(path).expanduser()).is_dir():
        found = [own for own in root.rglob("*") if not any(map(_HIDDEN.match, own.relative_to(root).parts))]
    elif not root.exists() and glob.escape(str(root)) != str(root):
        found = list(map(pathlib.Path, glob.glob(str(root), recursive=True)))
    else:
        return [root]
    return _some((own for own in sorted(found, key=_natural) if not own.is_dir()), path)


def find_shards(path: str | os.PathLike[str]) -> list[pathlib.Path]:
    files = find_files(path)
    if not os.path.isdir(root := os.path.expanduser(path)):
        return files
    files = _some((file for file in files if not _NOT_DATA.match(file.name)), path)
    if len(splits := {name for file in files for name in _SPLIT.findall(str(file.relative_to(root)).lower())}) > 1:
        raise UserError(f"{path} holds several splits ({', '.join(sorted(splits))}). Name one, as in '{path}/train*'.")
    return files


def _some(files: Iterable[pathlib.Path], path: str | os.PathLike[str]) -> list[pathlib.Path]:
    if not (found := list(files)):
        raise UserError(f"There is no file in {path}. Check the path.")
    return found


def _natural(path: pathlib.Path) -> tuple[list[str], str]:
    return [re.sub(r"\d+", lambda digits: digits[0].zfill(20), part.casefold()) for part in path.parts], str(path)
