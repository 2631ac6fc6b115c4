"""Finds the files that a path stands for: itself, a folder's, or a glob's."""

import glob
import os
import pathlib
import re
from collections.abc import Iterable

from mmpo_jax.errors import UserError

_NOT_DATA = re.compile(
    r"(_success|(_common)?_metadata|readme|licen[sc]e)(\.txt)?$|dataset_infos?\.json$|.*\.(md|lock|crc)$"
)
_HIDDEN = re.compile(r"\.(?!\.?$)|~\$|__MACOSX$|thumbs\.db$|desktop\.ini$", re.IGNORECASE)
_SPLIT = re.compile(r"(?<![a-z])(train|valid|val|dev|eval|test)(?:ing|ation|uation)?(?![a-z])")


def find_files(path: str | os.PathLike[str], within: pathlib.Path = pathlib.Path()) -> list[pathlib.Path]:
    """In the order that a person would put them, with 2 before 10. A folder's hidden files are left out."""
    if "://" in os.fspath(path):
        from etils import epath

        return [epath.Path(path)]  # type: ignore[list-item]
    if os.path.isdir(root := within / (pattern := os.path.expanduser(path))):
        found = [own for own in root.rglob("*") if not any(map(_HIDDEN.match, own.relative_to(root).parts))]
        if links := [own for own in found if own.is_symlink() and own.is_dir()]:
            raise UserError(f"{links[0]} is a link to a folder, which is not followed. Name that folder itself.")
    elif not os.path.exists(root) and ("*" in pattern or "?" in pattern):
        found = [within / name for name in glob.glob(pattern, root_dir=within, recursive=True)]
    else:
        return [root]
    return _some((own for own in sorted(found, key=_natural) if not own.is_dir()), path)


def find_shards(path: str | os.PathLike[str]) -> list[pathlib.Path]:
    files = find_files(path)
    if not os.path.isdir(root := os.path.expanduser(path)):
        return files
    files = _some((file for file in files if not _NOT_DATA.match(file.name.lower())), path)
    if len(splits := {name for file in files for name in _SPLIT.findall(str(file.relative_to(root)).lower())}) > 1:
        raise UserError(f"{path} holds several splits ({', '.join(sorted(splits))}). Name one, as in '{path}/train*'.")
    return files


def _some(files: Iterable[pathlib.Path], path: str | os.PathLike[str]) -> list[pathlib.Path]:
    if not (found := list(files)):
        raise UserError(f"There is no file in {path}. Check the path.")
    return found


def _natural(path: pathlib.Path) -> tuple[list[str], str]:
    return [re.sub(r"\d+", lambda digits: digits[0].zfill(20), part.casefold()) for part in path.parts], str(path)
