"""Threads that run Python callbacks for finished calls.

A callback may wait for another call's callback, so one thread is kept idle while any is due.
"""

import itertools
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from ringfence._native import Queue, Work

_IDLE_MILLISECONDS = 2000
_STOP_SECONDS = 5.0
_WAKE = 0


class CompletionThreads:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._finished = Queue()
        self._tokens = itertools.count(_WAKE + 1)
        self._due: dict[int, Callable[[], None]] = {}
        self._threads: set[threading.Thread] = set()
        self._idle = 0
        self._stopping = False

    def call_when_done(self, work: Work, callback: Callable[[], None]) -> bool:
        """False if no thread can be had, as happens during exit."""
        token = next(self._tokens)
        with self._lock:
            if not self._keep_one_idle():
                return False
            self._due[token] = callback
        work.notify(self._finished, token)
        return True

    def stop(self) -> None:
        """A thread that takes the GIL inside PyTorch during finalisation aborts the process."""
        with self._lock:
            self._stopping = True
            running = list(self._threads)
        for _ in running:
            self._finished.put(_WAKE)
        deadline = time.monotonic() + _STOP_SECONDS
        for thread in running:
            thread.join(deadline - time.monotonic())

    def _keep_one_idle(self) -> bool:
        if self._stopping:
            return False
        if not self._idle:
            thread = threading.Thread(target=self._serve, name="ringfence-futures", daemon=True)
            with suppress(RuntimeError):
                thread.start()
                self._threads.add(thread)
                self._idle += 1
        return self._idle > 0

    def _serve(self) -> None:
        while callback := self._next_callback():
            callback()
            del callback  # It holds tensors.
            with self._lock:
                if self._stopping and not self._due:
                    return
                self._idle += 1

    def _next_callback(self) -> Callable[[], None] | None:
        """None tells this thread that it is not needed."""
        while True:
            token = self._finished.get(_IDLE_MILLISECONDS)
            with self._lock:
                if not token and self._due and self._idle == 1:
                    continue
                self._idle -= 1
                if not token:
                    self._threads.discard(threading.current_thread())
                    return None
                callback = self._due.pop(token)
                if self._due:
                    self._keep_one_idle()
                return callback


threads = CompletionThreads()
os.register_at_fork(after_in_child=threads.reset)
