"""How many examples a seeded test draws. `GEMEL_EXAMPLES=20` draws twenty times the usual."""

import os


def examples(usual: int) -> int:
    return usual * int(os.environ.get("GEMEL_EXAMPLES", "1"))
