"""The options in the signature and the docstring of `speak`."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from audex_jax.options.schema import OPTIONS

Function = TypeVar("Function", bound=Callable[..., Any])


def takes_options(function: Function) -> Function:
    """List every option in the signature and the docstring of a `function` of `**options`.

    A notebook then completes and explains them.
    """
    signature = inspect.signature(function)
    *named, others = signature.parameters.values()
    keywords = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in OPTIONS
    ]
    function.__signature__ = signature.replace(  # type: ignore[attr-defined]
        parameters=[*named, *keywords, others]
    )
    lines = [f"    {name}: {option.help}" for name, option in OPTIONS.items()]
    function.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Options:", *lines])
    return function
