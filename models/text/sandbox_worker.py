"""The program in which chat templates run. It imports nothing of Gemel's, so that it starts fast and stays small.

It answers each line of JSON on standard input with one on standard output, and ends when the input does.
"""

import json
import resource
import signal
import sys
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


def serve(most_bytes: int) -> None:
    """The kernel holds both caps, so they hold inside a single operation too."""
    inherited, _ = resource.getrlimit(resource.RLIMIT_AS)
    most_bytes = most_bytes if inherited == resource.RLIM_INFINITY else min(most_bytes, inherited)
    resource.setrlimit(resource.RLIMIT_AS, (most_bytes, most_bytes))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    for line in sys.stdin.buffer:
        job = json.loads(line)
        # It counts this process's own work, so a busy machine refuses nothing.
        signal.setitimer(signal.ITIMER_PROF, job.pop("seconds"))
        try:
            answer = {"text": _render(**job)}
        except jinja2.TemplateSyntaxError as error:
            answer = {"error": f"is not valid at line {error.lineno}: {error.message}"}
        except MemoryError:
            answer = {"error": f"needs more than {most_bytes // 2**20} MiB of memory"}
        except Exception as error:  # A template is a program, and can fail in any way.
            answer = {"error": f"failed on this conversation: {str(error)[:4096] or type(error).__name__}"}
        signal.setitimer(signal.ITIMER_PROF, 0)
        sys.stdout.buffer.write(json.dumps(answer).encode() + b"\n")
        sys.stdout.buffer.flush()


def _render(source: str, variables: dict[str, Any], now: str, most_characters: int) -> str:
    pieces, length = [], 0
    for piece in _compile(source).generate({"strftime_now": datetime.fromisoformat(now).strftime, **variables}):
        if (length := length + len(piece)) > most_characters:
            _refuse(f"a prompt must have at most {most_characters:,} characters")
        pieces.append(piece)
    return "".join(pieces)


@lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationBlock]
    )
    sandbox.filters["tojson"] = _to_json
    return sandbox.from_string(source, globals={"raise_exception": _refuse})


class _GenerationBlock(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only prints them."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes for HTML, which is not what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


if __name__ == "__main__":
    serve(int(sys.argv[1]))
