"""The ``doctor`` command."""

import json

import ratoon
from ratoon.cli.running import Json
from ratoon.cli.tables import show_table


def doctor(*, as_json: Json = False) -> int:
    """Say what this machine can run.

    Example:
      ratoon doctor --json
    """
    checks = ratoon.doctor()
    if as_json:
        print(json.dumps({"checks": [vars(check) for check in checks]}))
    else:
        rows = [[check.name, "yes" if check.ok else "no", check.detail] for check in checks]
        show_table([["Part", "Ready", "Detail"], *rows])
    return 0
