"""A checkpoint's files, in a local folder or on the Hugging Face Hub."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .checks import first_line

logger = logging.getLogger(__name__)

# All but the weights, which are fetched only once the model is known to be supported.
SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "model.safetensors.index.json",
    "hf_quant_config.json",
    "quantize_config.json",
    "quant_config.json",
]


@dataclass(frozen=True)
class Folder:
    """Where a checkpoint's files are. With a `repository`, `path` is its snapshot in the Hub's cache."""

    path: Path
    repository: str | None = None

    @staticmethod
    def locate(model: str | os.PathLike[str], revision: str | None = None) -> "Folder":
        """Take `model` as a folder if there is one, and else as a name on the Hub."""
        if not isinstance(model, str | os.PathLike) or not os.fspath(model):
            raise ValueError(f"model must be a folder or a name on the Hugging Face Hub, got {model!r}")
        path = Path(model).expanduser()
        if path.is_dir():
            return Folder(path)
        if path.exists():
            raise NotADirectoryError(f"{path} is a file; give the folder that holds config.json and the weights")
        if not isinstance(model, str) or model.startswith((".", "~")) or path.is_absolute() or len(path.parts) > 2:
            raise FileNotFoundError(f"there is no folder {path}")
        return Folder(_download_small_files(model, revision), model)

    def has(self, name: str) -> bool:
        """Whether one of the `SMALL_FILES` is there."""
        return (self.path / name).is_file()

    def file(self, name: str) -> Path:
        """The path of a file that must exist, downloaded if need be."""
        if self.repository and not self.has(name) and name not in SMALL_FILES:
            from huggingface_hub import hf_hub_download

            with _hub_errors(f"cannot download {name} of {self.repository}"):
                hf_hub_download(self.repository, name, revision=self.path.name)
        if not self.has(name):
            raise FileNotFoundError(f"{self.path / name} is missing")
        return self.path / name

    def read_text(self, name: str) -> str:
        """Read a text file in whichever Unicode encoding and line ending an editor left it."""
        data = self.file(name).read_bytes()
        try:
            return data.decode(json.detect_encoding(data)).replace("\r\n", "\n").replace("\r", "\n")
        except UnicodeDecodeError as error:
            raise ValueError(f"{self.path / name} is not UTF-8 text: {error.reason} at byte {error.start}") from None

    def read_json(self, name: str, *, optional: bool = False) -> dict[str, Any]:
        """Read a file that holds a JSON object. An optional one that is absent counts as empty."""
        if optional and not self.has(name):
            return {}
        try:
            content = json.loads(self.read_text(name))
        except json.JSONDecodeError as error:
            raise ValueError(f"{self.path / name} is truncated or not JSON: {error}") from None
        if not isinstance(content, dict):
            raise ValueError(f"{self.path / name} must hold a JSON object, got {type(content).__name__}")
        return content

    @contextmanager
    def blame(self, name: str) -> Iterator[None]:
        """Put a file's path in front of any complaint about its values."""
        try:
            yield
        except ValueError as error:
            raise ValueError(f"{self.path / name}: {error}") from None


def _download_small_files(repository: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class NoBar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **{**options, "disable": True})

    logger.info("Fetching %s", repository)
    with _hub_errors(f"{repository} is not a folder, and cannot be fetched from the Hugging Face Hub"):
        return Path(snapshot_download(repository, revision=revision, allow_patterns=SMALL_FILES, tqdm_class=NoBar))


@contextmanager
def _hub_errors(failure: str) -> Iterator[None]:
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    try:
        yield
    except GatedRepoError:
        raise PermissionError(f"{failure}: accept the model's terms on its page, then run `hf auth login`") from None
    except RepositoryNotFoundError:
        raise FileNotFoundError(f"{failure}: check the name, or run `hf auth login` if it is private") from None
    except Exception as error:  # The Hub's client lets through the errors of its HTTP and transfer libraries.
        raise OSError(f"{failure}: {first_line(error)}") from error
