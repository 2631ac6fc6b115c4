"""The addresses of servers that a config names."""

import urllib.parse

from mmpo_jax.errors import UserError


def check_address(key: str, url: str, path: str, *, query: bool = False) -> urllib.parse.SplitResult:
    """Records hold the config, so an address may hold no secret. `path` is a usual one, for the message."""
    try:
        parts = urllib.parse.urlsplit(url)
        reachable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        if reachable and url.isprintable() and "@" not in parts.netloc and (query or not parts.query):
            return parts
    except ValueError:
        pass
    raise UserError(f"{key} must look like http://HOST:PORT{path}, with no password or key: run.json stores it.")
