"""Figures that a notebook draws. Import this where it is used: matplotlib is slow to import."""

import io

from matplotlib.figure import Figure


class NotebookFigure(Figure):
    """Jupyter shows a plain `Figure` as text until pyplot has drawn something."""

    def png(self, dpi: int | None = None) -> bytes:
        picture = io.BytesIO()
        self.savefig(picture, format="png", dpi=dpi)
        return picture.getvalue()

    def _repr_png_(self) -> bytes:
        return self.png()
