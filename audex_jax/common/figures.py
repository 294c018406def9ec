"""Figures that a notebook draws. Import this where it is used: matplotlib is slow to import."""

import io
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure


class NotebookFigure(Figure):
    """A figure that Jupyter shows as a picture.

    It shows a plain `Figure` as text until pyplot has drawn something.
    """

    def savefig(self, *arguments: Any, **options: Any) -> None:
        with rc_context({"pdf.fonttype": 42}):  # many venues refuse Type 3 fonts
            super().savefig(*arguments, **options)

    def encoded(self, kind: str = "png", dpi: int | None = None) -> bytes:
        """The bytes of the figure as a file of that `kind`."""
        picture = io.BytesIO()
        self.savefig(picture, format=kind, dpi=dpi)
        return picture.getvalue()

    def _repr_png_(self) -> bytes:
        return self.encoded()
