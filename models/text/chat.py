"""Chat templates: finding a checkpoint's, and rendering it in a sandbox."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from ..files.folder import Folder
from ..messages import blame
from . import sandbox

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
            with blame(folder.path, SETTINGS_FILE):
                self.templates = _named_templates(settings.get("chat_template"))

    def render(self, conversation: Conversation, template: str | None, variables: Mapping[str, Any]) -> str:
        """Write out a conversation, with the checkpoint's template unless given the source of another."""
        if template is None and variables.get("tools"):
            template = self.templates.get("tool_use")
        if template is None:
            template = self.templates.get("default")
        if template is None:
            raise ValueError("the model has no chat template; pass chat_template, or use generate")
        if not isinstance(template, str):
            raise TypeError(f"chat_template must be a string, got {type(template).__name__}")
        if not template.strip():
            raise ValueError("the chat template is empty")
        defaults = {"tools": None, "documents": None, **self.special_tokens}
        return sandbox.render(template, {**defaults, **variables, "messages": conversation}, datetime.now())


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
