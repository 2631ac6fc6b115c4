"""Checks and times this machine's devices with random weights of a config's model. It needs no network and no data.

example: python -m mmpo_jax.doctor --config=configs/hotpot.py:one_gpu --out=doctor.json
"""

import json
import sys
from collections.abc import Sequence

from mmpo_jax import cli
from mmpo_jax.config import load_config
from mmpo_jax.errors import UserError
from mmpo_jax.runs.files import as_path, write_text


def main(argv: Sequence[str] | None = None) -> None:
    parser = cli.make_parser("doctor", __doc__, example="model.dtype=bfloat16")
    cli.add_config(parser, required=False)
    parser.add_argument("--out", metavar="FILE.json", help="where to write the results too")
    with cli.command(on_hosts=True):
        flags, overrides = cli.parse(parser, argv)
        config = load_config(flags.config or "hotpot", overrides)
        out = as_path(flags.out) if flags.out else None
        if out and (out.is_dir() or not out.parent.is_dir()):
            raise UserError(f"Cannot write {out}. Give --out a file's name in a folder that exists.")
        from mmpo_jax.checkup import examine

        report = examine(config, on_check=lambda check: print(check.line(), flush=True))
        print(report.summary())
        if out:
            write_text(out, json.dumps(report.as_json(), indent=1) + "\n")
    sys.exit(0 if report.ok else 1)


if __name__ == "__main__":
    main()
