"""The options as text, for docstrings and for the manual.

`python -m audex_jax.options.manual` prints the tables that `docs/options.md` holds.
"""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from audex_jax.options.bounds import Number
from audex_jax.options.schema import OPTIONS, SCALARS
from sampling.declarations import MAX_COUNT, Group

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


def markdown_tables() -> str:
    """Return a heading and a table for each group of options."""
    lines = []
    for group in Group:
        lines += [f"### {group}", "", "| option | range | meaning |", "| --- | --- | --- |"]
        for name, option in OPTIONS.items():
            if option.group is group:
                lines.append(f"| `{name}` | {_range_of(name)} | {option.help} |")
        lines.append("")
    return "\n".join(lines)


def _range_of(name: str) -> str:
    bounds = SCALARS.get(name, "")
    if not isinstance(bounds, Number):
        return str(bounds)
    high = {MAX_COUNT: "2²⁴", 2**64 - 1: "2⁶⁴ − 1"}.get(int(bounds.high), bounds.high)
    low = f"above {bounds.low}, up" if bounds.excludes_low else bounds.low
    return f"{low} to {high}" + (", whole" if bounds.kind is int else "")


if __name__ == "__main__":
    print(markdown_tables())
