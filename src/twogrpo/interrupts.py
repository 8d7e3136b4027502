"""Ctrl-C and SIGTERM raise KeyboardInterrupt, but wait while that would leave weights or files half changed."""

import logging
import signal
import threading
from typing import Any, Self

from twogrpo import ranks

log = logging.getLogger("twogrpo")


class Interrupts:
    def __init__(self) -> None:
        self.held = self.pending = False
        self.previous: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # no other may handle signals
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):  # else it is the caller's
                    self.previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self.previous.items():
            signal.signal(number, handler)

    def _handle(self, number: int, _: object) -> None:
        if not self.held:
            self.held = self.pending = True  # for the save that follows
            ranks.interrupt()
        elif self.pending and number == signal.SIGINT:
            raise KeyboardInterrupt
        else:
            self.pending = True
            log.warning("Stopping as soon as this step is saved. Ctrl-C now would go back to the last checkpoint.")

    def hold(self) -> None:
        self.held = True

    def release(self) -> None:
        if any(ranks.gather(self.pending)):
            self.pending = True
            raise KeyboardInterrupt
        self.held = self.pending
        if self.pending:  # it came while the ranks compared
            ranks.interrupt()
