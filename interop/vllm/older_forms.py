"""Names whose arguments changed between vLLM's releases."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, cast


def also_as[F: Callable[..., Any]](older: Callable[..., Any]) -> Callable[[F], F]:
    """Send a call to `older` if it fits only that method's signature."""

    def decorate(current: F) -> F:
        current_form, older_form = inspect.signature(current), inspect.signature(older)
        positional = sum(each.kind is each.POSITIONAL_OR_KEYWORD for each in current_form.parameters.values())

        @functools.wraps(current)
        def either(*args: Any, **kwargs: Any) -> Any:
            # Counting settles the usual call, which binding would slow down.
            is_current = len(args) == positional or not _fits(older_form, args, kwargs)
            return (current if is_current else older)(*args, **kwargs)

        return cast(F, either)

    return decorate


def _fits(signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True
