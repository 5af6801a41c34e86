"""Stopping by an exception when a signal comes, so that a half-written file is removed."""

import signal
import sys
import threading
from typing import Any, Self

_NAMES = "SIGINT", "SIGTERM", "SIGHUP"


class Signals:
    received = 0
    """The number of the signal that came, if one did."""

    def __enter__(self) -> Self:
        self._handlers: dict[int, Any] = {}
        self._hook = sys.unraisablehook
        if threading.current_thread() is threading.main_thread():
            for number in (getattr(signal, name) for name in _NAMES if hasattr(signal, name)):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):  # As under `nohup`.
                    self._handlers[number] = signal.signal(number, self._stop)
            sys.unraisablehook = self._stop_again
        return self

    def __exit__(self, *_: Any) -> None:
        sys.unraisablehook = self._hook
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def _stop(self, number: int, _: Any) -> None:
        self.received = number
        raise KeyboardInterrupt

    def _stop_again(self, lost: Any) -> None:
        """Python drops an exception raised in a callback, and Numba's compiler runs many."""
        if not self.received:
            self._hook(lost)
        elif lost.exc_type is KeyboardInterrupt:
            timer = threading.Timer(0.02, signal.raise_signal, [self.received])
            timer.daemon = True
            timer.start()
