"""Chat templates: finding a checkpoint's, and rendering it in a sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from .checks import first_line
from .folder import Folder

type Conversation = Sequence[Mapping[str, Any]]

TEMPLATE_FILE = "chat_template.jinja"
SETTINGS_FILE = "tokenizer_config.json"


class ChatFormat:
    """A checkpoint's chat templates by name, and the special tokens (such as `bos_token`) that they may print."""

    def __init__(self, folder: Folder) -> None:
        settings = folder.read_json(SETTINGS_FILE, optional=True)
        self.special_tokens = {
            **_special_tokens(folder.read_json("special_tokens_map.json", optional=True)),
            **_special_tokens(settings),
        }
        if folder.has(TEMPLATE_FILE):
            self.templates = {"default": folder.read_text(TEMPLATE_FILE)}
        else:
            with folder.blame(SETTINGS_FILE):
                self.templates = _named_templates(settings.get("chat_template"))

    def render(self, conversation: Conversation, template: str | None, variables: Mapping[str, Any]) -> str:
        """Write out a conversation, with the checkpoint's template unless given the source of another."""
        if template is None and variables.get("tools"):
            template = self.templates.get("tool_use")
        if template is None:
            template = self.templates.get("default")
        if template is None:
            raise ValueError("the model has no chat template; pass chat_template, or use generate")
        if not template.strip():
            raise ValueError("the chat template is empty")
        try:
            defaults = {"tools": None, "documents": None, **self.special_tokens}
            return _compile(template).render({**defaults, **variables, "messages": conversation})
        except jinja2.TemplateSyntaxError as error:
            raise ValueError(f"the chat template is not valid at line {error.lineno}: {error.message}") from None
        except Exception as error:  # A template is a program, and can fail in any way.
            raise ValueError(f"the chat template failed on this conversation: {first_line(error)}") from None


def _special_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    tokens = {key: value.get("content") if isinstance(value, dict) else value for key, value in settings.items()}
    return {key: token for key, token in tokens.items() if key.endswith("_token") and isinstance(token, str)}


def _named_templates(entry: Any) -> dict[str, str]:
    pairs = [{"name": "default", "template": entry}] if entry and not isinstance(entry, list) else entry or []
    templates = {}
    for pair in pairs:
        match pair:
            case {"name": str(name), "template": str(source)}:
                templates[name] = source
            case _:
                raise ValueError("chat_template must be a string, or a list of objects with a name and a template")
    return templates


@cache
def _compile(source: str) -> jinja2.Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationBlock]
    )
    sandbox.filters["tojson"] = _to_json
    return sandbox.from_string(source, globals={"raise_exception": _refuse, "strftime_now": _format_now})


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


def _format_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
