"""Finds the files that a path stands for: itself, a folder's, or a glob's."""

import glob
import os
import pathlib
import re

from mmpo_jax.errors import UserError

_NOT_DATA = re.compile(
    r"(_success|(_common)?_metadata|readme|licen[sc]e)(\.txt)?$|dataset_infos?\.json$|.*\.(md|lock|crc)$"
)
_HIDDEN = re.compile(r"\.(?!\.?$)|~\$|__MACOSX$|thumbs\.db$|desktop\.ini$", re.IGNORECASE)
_SPLIT = re.compile(r"(?<![a-z])(train|valid|val|dev|eval|test)(?:ing|ation|uation)?(?![a-z])")


def find_files(path: str | os.PathLike[str], within: pathlib.Path = pathlib.Path()) -> list[pathlib.Path]:
    """The files of a path relative to `within`, in natural order (2 before 10), without a folder's hidden files."""
    if "://" in os.fspath(path):
        from etils import epath

        return [epath.Path(path)]  # type: ignore[list-item]
    pattern = os.path.expanduser(path)
    root = within / pattern
    if os.path.isdir(root):
        found = [entry for entry in root.rglob("*") if not any(map(_HIDDEN.match, entry.relative_to(root).parts))]
        for entry in found:
            if entry.is_symlink() and entry.is_dir():
                raise UserError(f"{entry} is a link to a folder, which is not followed. Name that folder itself.")
    elif not os.path.exists(root) and ("*" in pattern or "?" in pattern):
        found = [within / name for name in glob.glob(pattern, root_dir=within, recursive=True)]
    else:
        return [root]
    return _nonempty([entry for entry in sorted(found, key=_natural) if not entry.is_dir()], path)


def find_shards(path: str | os.PathLike[str]) -> list[pathlib.Path]:
    """Like `find_files`, but skips a folder's READMEs and metadata, and refuses a folder that mixes splits."""
    files = find_files(path)
    root = os.path.expanduser(path)
    if not os.path.isdir(root):
        return files
    files = _nonempty([file for file in files if not _NOT_DATA.match(file.name.lower())], path)
    splits = {name for file in files for name in _SPLIT.findall(str(file.relative_to(root)).lower())}
    if len(splits) > 1:
        raise UserError(f"{path} holds several splits ({', '.join(sorted(splits))}). Name one, as in '{path}/train*'.")
    return files


def _nonempty(files: list[pathlib.Path], path: str | os.PathLike[str]) -> list[pathlib.Path]:
    if not files:
        raise UserError(f"There is no file in {path}. Check the path.")
    return files


def _natural(path: pathlib.Path) -> tuple[list[str], str]:
    return [re.sub(r"\d+", lambda digits: digits[0].zfill(20), part.casefold()) for part in path.parts], str(path)
