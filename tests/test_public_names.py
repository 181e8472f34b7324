"""Every public signature and flag, held to `fixtures/public_names.txt`. Run this file to write that again."""

import dataclasses
import importlib
import inspect
from pathlib import Path

import typer

from gemel.models import cli

PACKAGES = ["pallas_kernels", "torch_kernels", "torch_kernels.fusion", "models"]
PACKAGES += ["interop", "interop.vllm", "interop.transformers"]
# Only Gemel makes these, so their constructors are its own.
RETURNED = ("Completion", "Queue", "Fusions", "Registration")
LISTED = Path(__file__).parent / "fixtures" / "public_names.txt"


def signature(function):
    """Names, order, kinds and defaults: all that a call depends on."""
    bare = (each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values())
    return inspect.Signature([each for each in bare if each.name != "self"])


def describe(name, value):
    yield name if name.endswith(RETURNED) else f"{name}{signature(value)}"
    if inspect.isclass(value):
        fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
        for member in sorted({*dir(value), *fields}):
            if not member.startswith("_"):
                method = getattr(value, member, None)
                yield f"{name}.{member}{signature(method) if callable(method) else ''}"


def public_names():
    for package in PACKAGES:
        module = importlib.import_module(f"gemel.{package}")
        for name in sorted(module.__all__):
            yield from describe(f"{package}.{name}", getattr(module, name))
    for name, command in sorted(typer.main.get_command(cli.app).commands.items()):
        yield f"gemel {name}"
        for each in command.params:
            default = "required" if each.required else repr(each.default)
            yield f"gemel {name} {' '.join([*each.opts, *each.secondary_opts])}: {default}"


def test_no_public_name_has_changed():
    """A line may be added, or gain an argument with a default. Any other change breaks someone's program."""
    assert list(public_names()) == LISTED.read_text(encoding="utf-8").splitlines()


if __name__ == "__main__":
    LISTED.write_text("".join(f"{line}\n" for line in public_names()), encoding="utf-8")
