"""Places in the author's files, and the error that points at them."""

import linecache
import os
import sys
from types import FrameType
from typing import TypeAlias

Site: TypeAlias = tuple[int, int]
"""A file's number and a line."""


class ProgramError(Exception):
    """A defect in a program. Its text shows the line, the cause and the fix."""

    code: str
    """Such as `wrong-result` or `no-link`. Later releases may add more."""

    def __init__(self, report: str, code: str = "") -> None:
        super().__init__(report)
        self.code = code


ProgramError.__module__ = "ringfence.lang"


def is_ours(filename: str) -> bool:
    return os.path.dirname(filename) == os.path.dirname(__file__)


class Sites:
    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}

    def of(self, frame: FrameType) -> Site:
        numbers = self._numbers
        return numbers.setdefault(frame.f_code.co_filename, len(numbers)), frame.f_lineno

    def here(self) -> Site:
        """The line of the author's that is running."""
        frame = sys._getframe()
        while frame.f_back is not None and is_ours(frame.f_code.co_filename):
            frame = frame.f_back
        return self.of(frame)

    def file(self, number: int) -> tuple[str, str]:
        name = list(self._numbers)[number]
        return name, "".join(linecache.getlines(name))

    def error(self, code: str, report: str) -> Exception:
        return ProgramError(report, code)
