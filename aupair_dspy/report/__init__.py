"""A run folder as one HTML file that needs no network. See docs/report.md."""

from __future__ import annotations

import os
from html import escape
from pathlib import Path

from aupair_dspy.errors import SetupError, StorageError

__all__ = ["Report"]


class Report:
    """Explains a finished, capped, interrupted or still running compile, as its folder stands now.

    Args:
        run_dir: The folder that was given to `AuPair`. It is only read.

    Attributes:
        html: The whole page.

    Raises:
        StorageError: The folder holds no run, or a file in it is unreadable, damaged or of a newer format.
    """

    def __init__(self, run_dir: str | os.PathLike[str]) -> None:
        from aupair_dspy.report.folder import read_run
        from aupair_dspy.report.page import render

        if not isinstance(run_dir, str | os.PathLike):
            raise SetupError(f"A report is made from a run's folder, not {type(run_dir).__name__}. Pass its run_dir.")
        self.run_dir = Path(run_dir).expanduser().absolute()
        self.html = render(read_run(self.run_dir))

    def __repr__(self) -> str:
        return f"Report({str(self.run_dir)!r})"

    def save(self, path: str | os.PathLike[str] | None = None) -> Path:
        """Write the page to `path`, by default `report.html` in the run's folder, and return where it is.

        Raises:
            SetupError: The path is named like a journal or a portfolio, which must not be overwritten.
            StorageError: It cannot be written.
        """
        file = self.run_dir / "report.html" if path is None else Path(path).expanduser()
        if file.suffix.lower() in (".json", ".jsonl"):
            raise SetupError(f"A report is HTML, and {file} is named like a run's data. Give a path ending in .html.")
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(self.html, encoding="utf-8", newline="")
        except OSError as error:
            raise StorageError(f"{file} cannot be written: {error.strerror}. Save it somewhere else.") from error
        return file

    def _repr_html_(self) -> str:
        """Show the page in a frame, so that neither its styles nor the notebook's reach the other."""
        style = "width:100%;height:760px;border:0;resize:vertical"
        return f'<iframe sandbox title="AuPair report" style="{style}" srcdoc="{escape(self.html)}"></iframe>'
