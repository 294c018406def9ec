"""Write the tables of `docs/options.md` from the options' declarations.

python -m scripts.document_options
"""

from pathlib import Path

from audex_jax.options.bounds import Number
from audex_jax.options.schema import OPTIONS, SCALARS
from sampling.declarations import MAX_COUNT, Group

PAGE = Path(__file__).parents[1] / "docs" / "options.md"
MARKER = "<!-- `python -m scripts.document_options` writes the rest of this page. -->"


def updated_page() -> str:
    """Return the page, with today's tables after its prose."""
    prose, _ = PAGE.read_text(encoding="utf-8").split(MARKER)
    return f"{prose}{MARKER}\n\n{markdown_tables()}"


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
    PAGE.write_text(updated_page(), encoding="utf-8")
