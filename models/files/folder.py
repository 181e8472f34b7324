"""A checkpoint's files, in a local folder or on the Hugging Face Hub."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..messages import first_line
from .text_files import MIB, read_json, read_text

logger = logging.getLogger(__name__)

# All but the weights, which are fetched only once the model is known to be supported. Each has its most bytes.
SMALL_FILES = {
    "config.json": 16 * MIB,
    "generation_config.json": 16 * MIB,
    "tokenizer.json": 128 * MIB,
    "tokenizer_config.json": 16 * MIB,
    "special_tokens_map.json": 16 * MIB,
    "chat_template.jinja": MIB,
    "model.safetensors.index.json": 128 * MIB,
    "hf_quant_config.json": 16 * MIB,
    "quantize_config.json": 16 * MIB,
    "quant_config.json": 16 * MIB,
}
# The files of a snapshot in the Hub's cache are links into a folder of this name.
_BLOB_STORE = "blobs"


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
        """Whether a file is there. A broken link counts, so that it is reported and not taken for an absent file."""
        return os.path.lexists(self.path / name)

    def file(self, name: str) -> Path:
        """The path of a file that must exist, downloaded if need be."""
        path = self.path / name
        if self.repository and not os.path.exists(path) and name not in SMALL_FILES:
            from huggingface_hub import hf_hub_download

            with _hub_errors(f"cannot download {name} of {self.repository}"):
                hf_hub_download(self.repository, name, revision=self.path.name)
        if not os.path.exists(path):
            raise FileNotFoundError(f"{path} is {'a link to nothing' if self.has(name) else 'missing'}")
        if not path.is_file():
            raise OSError(f"{path} is not a regular file")
        # An archive or a clone can hold links. A template that is one would put any of the user's files in a prompt.
        target = path.resolve()
        if not (target.is_relative_to(self.path.resolve()) or _is_blob(target)):
            raise ValueError(f"{path} is a link out of the model's folder; put a copy or a hard link in its place")
        return path

    def read_text(self, name: str) -> str:
        """Read one of the `SMALL_FILES`."""
        return read_text(self.file(name), SMALL_FILES[name])

    def read_json(self, name: str, *, optional: bool = False) -> dict[str, Any]:
        """Read one that holds a JSON object. An optional one that is absent counts as empty."""
        return {} if optional and not self.has(name) else read_json(self.file(name), SMALL_FILES[name])


def _is_blob(path: Path) -> bool:
    """A repository's own store is flat, and the one that repositories share has one more level."""
    return _BLOB_STORE in path.parts[-3:-1]


def _download_small_files(repository: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class NoBar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **{**options, "disable": True})

    logger.info("Fetching %s", repository)
    with _hub_errors(f"{repository} is not a folder, and cannot be fetched from the Hugging Face Hub"):
        return Path(snapshot_download(repository, revision=revision, allow_patterns=[*SMALL_FILES], tqdm_class=NoBar))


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
