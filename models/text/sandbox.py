"""Rendering chat templates in another process.

Jinja's sandbox keeps a template from Python's internals, but not from looping for ever or filling the memory. One
expression can do either, and only a process can be stopped inside one.
"""

import atexit
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from ..files.text_files import MIB
from ..messages import printable
from .tokenizer import MAX_PROMPT_CHARACTERS

MAX_SECONDS = 5.0
MAX_MEMORY = 1024 * MIB
MAX_JOB_BYTES = 64 * MIB


def render(source: str, variables: Mapping[str, Any], now: datetime) -> str:
    """What a template prints. It gets a copy of `variables`, and `now` as the time."""
    job: dict[str, Any] = {"source": source, "variables": variables, "now": now.isoformat()}
    job |= {"seconds": MAX_SECONDS, "most_characters": MAX_PROMPT_CHARACTERS}
    try:
        line = json.dumps(job, ensure_ascii=False, default=_plain).encode(errors="surrogatepass")
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"messages, tools and chat_template_kwargs must hold only what JSON can: {error}") from None
    if len(line) > MAX_JOB_BYTES:
        raise ValueError(f"a conversation must be at most {MAX_JOB_BYTES // MIB} MiB as JSON, got {len(line):,} bytes")
    answer = json.loads(_worker.ask(line))
    if "error" in answer:
        raise ValueError(printable(f"the chat template {answer['error']}"))
    return answer["text"]


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"got {type(value).__name__}")


class _Worker:
    """One process serves every model and thread. It starts when first needed, and again after it was stopped."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """A forked copy of this program must not share the original's pipes."""
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, line: bytes) -> bytes:
        with self._lock:
            if self._process and self._process.poll() is not None:
                self.stop()
            self._process = process = self._process or _start()
            assert process.stdin and process.stdout
            try:
                with suppress(BrokenPipeError):
                    process.stdin.write(line + b"\n")
                    process.stdin.flush()
                if (answer := process.stdout.readline()).endswith(b"\n"):
                    return answer
                if (status := process.wait()) == -signal.SIGPROF:
                    raise TimeoutError(f"the chat template did not finish in {MAX_SECONDS:g} seconds")
                raise ValueError(f"the process that runs the chat template ended with status {status}")
            except BaseException:  # After Ctrl-C, its answer would be taken for the next one's.
                self.stop()
                raise

    def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(BrokenPipeError), process:
                process.kill()


def _start() -> subprocess.Popen[bytes]:
    # It finds Jinja where this process does, but nothing in the working folder, which may be a checkpoint's.
    paths = [path for path in sys.path if os.path.isabs(path) and path != os.getcwd()]
    return subprocess.Popen(
        [sys.executable, "-P", Path(__file__).with_name("sandbox_worker.py"), str(MAX_MEMORY)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
        start_new_session=True,
    )


_worker = _Worker()
atexit.register(_worker.stop)
os.register_at_fork(after_in_child=_worker.forget)
