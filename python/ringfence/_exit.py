"""Closes what a program left open, while the interpreter can still run callbacks."""

import atexit
import os
import weakref

from ringfence import _completion
from ringfence._native import Handle

_open: weakref.WeakSet[Handle] = weakref.WeakSet()


def closed_at_exit(handle: Handle) -> Handle:
    _open.add(handle)
    return handle


# Handlers run last to first, so those that a program registers later can still communicate.
@atexit.register
def _close_all() -> None:
    try:
        for handle in list(_open):
            handle.close()
    finally:
        _completion.threads.stop()


os.register_at_fork(after_in_child=_open.clear)
