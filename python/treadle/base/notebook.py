"""Output in a Jupyter cell."""

import sys
from typing import Any


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return bool(ipython and hasattr(ipython.get_ipython(), "kernel"))


class Panel:
    """A piece of a cell's output, which is replaced each time that it is shown."""

    def __init__(self) -> None:
        self._handle: Any = None

    def show(self, html: str, text: str) -> None:
        content = {"text/html": html, "text/plain": text}
        if self._handle:
            self._handle.update(content, raw=True)
        else:
            self._handle = sys.modules["IPython.display"].display(
                content, raw=True, display_id=True
            )
