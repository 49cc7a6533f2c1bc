"""Runs an MSCCLang program unchanged. Its `XML()` goes to standard output."""

import argparse
import os
import runpy
import signal
import sys
import traceback
from types import ModuleType

from ringfence import lang
from ringfence.lang import collectives, topologies
from ringfence.lang._program import RUNTIMES, session
from ringfence.lang._sites import ProgramError, is_ours

_SUBMODULES = {
    "language": (lang, ("buffer", "chunk", "ir", "types")),
    "topologies": (topologies, ("distributed", "generic", "nvidia", "topology")),
    # The solver's collectives. Programs star-import them, and use none.
    "collectives": (ModuleType("msccl.collectives"), ()),
}
_CALLERS_SHOWN = 4


def _stand_in_for_msccl() -> None:
    package = sys.modules["msccl"] = ModuleType("msccl")
    package.__path__ = []
    for name, (module, parts) in _SUBMODULES.items():
        setattr(package, name, module)
        sys.modules[f"msccl.{name}"] = module
        sys.modules.update({f"msccl.{name}.{part}": module for part in parts})
    # There, a star import of the collectives brings the whole language along.
    both = sys.modules["msccl.language.collectives"] = ModuleType("msccl.language.collectives")
    for module in (lang, collectives):
        vars(both).update({name: getattr(module, name) for name in module.__all__})


def _authors_frames(error: BaseException) -> list[traceback.FrameSummary]:
    frames = traceback.extract_tb(error.__traceback__)
    return [f for f in frames if not is_ours(f.filename) and "runpy" not in f.filename]


def _report(error: Exception) -> None:
    frames = _authors_frames(error)
    if not isinstance(error, ProgramError):
        if frames:
            print("Traceback (most recent call last):", file=sys.stderr)
        lines = traceback.format_list(frames) + traceback.format_exception_only(error)
        print(*lines, sep="", end="", file=sys.stderr)
        if "MSCCLPP" in str(error):
            print("ringfence compiles MSCCLProgram; MSCCL++ is another language", file=sys.stderr)
    elif error is not session.shown:
        print(error, file=sys.stderr)
        # A fault in a helper function needs its callers, to tell which use of it was wrong.
        if frames and f":{frames[-1].lineno}:" in str(error):
            for frame in frames[-2::-1][:_CALLERS_SHOWN]:
                print(f"called from {frame.filename}:{frame.lineno}", file=sys.stderr)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m ringfence.lang", description=__doc__)
    parser.add_argument("--runtime", choices=RUNTIMES, help="fit this executor's limits")
    parser.add_argument("program", metavar="PROGRAM.py")
    parser.add_argument("arguments", metavar="ARGS", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    try:
        open(options.program, "rb").close()
    except OSError as error:
        parser.exit(2, f"error: cannot read {options.program}: {error.strerror}\n")

    # A reader that has gone, such as `head`, is no news.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    session.runtime = options.runtime
    _stand_in_for_msccl()
    sys.argv = [options.program, *options.arguments]
    sys.path[0] = os.path.dirname(os.path.abspath(options.program))
    try:
        runpy.run_path(options.program, run_name="__main__")
    except Exception as error:
        _report(error)
        return 1
    return 0 if session.shown is None else 1


if __name__ == "__main__":
    sys.exit(main())
