"""Results as offline pages, and for trackers."""

import sys
from pathlib import Path
from types import ModuleType
from typing import Any


def write_report(runs: list[Path], output: Path | None = None) -> Path:
    """One page for these folders of `train`, `dpo`, `eval` or `compare`."""
    from twogrpo.report.sections import build_page  # matplotlib loads only where a page is drawn

    return build_page(runs).write(output or (runs[0] if len(runs) == 1 else Path()) / "report.html")


class _AlsoTheVerb(ModuleType):
    """Once imported, this package takes the place of the function `twogrpo.report`."""

    def __call__(self, *runs: Any, **settings: Any) -> Path:
        from twogrpo.api import report

        return report(*runs, **settings)


sys.modules[__name__].__class__ = _AlsoTheVerb
