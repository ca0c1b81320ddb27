"""The reasons to save and stop early: a signal, or a time limit."""

import contextlib
import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType

TIME_LIMIT = "train.max_minutes"
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextlib.contextmanager
def signals_held_back() -> Iterator[None]:
    """Answer a signal at once, but act on it at the end. Interrupted, an import of torch fails or aborts."""
    held = StopSignal(max_minutes=None)
    with held.on_signals():
        yield
    if held.reason:
        signal.raise_signal(number := signal.Signals[held.reason])
        if signal.getsignal(number) == signal.SIG_IGN:  # as in a script's background job; a stop was promised
            raise KeyboardInterrupt


class StopSignal:
    """Says when a run should save and stop: after a signal, or at its time limit."""

    def __init__(self, max_minutes: float | None) -> None:
        self._deadline = time.monotonic() + 60 * (max_minutes or math.inf)
        self.reason: str | None = None
        """A signal's name, or TIME_LIMIT."""

    def wanted(self) -> bool:
        if self.reason is None and time.monotonic() >= self._deadline:
            self.reason = TIME_LIMIT
        return self.reason is not None

    @contextlib.contextmanager
    def on_signals(self) -> Iterator[None]:
        """Inside, STOP_SIGNALS ask for a stop, and a second Ctrl-C raises KeyboardInterrupt."""
        in_main_thread = threading.current_thread() is threading.main_thread()
        handled = set(STOP_SIGNALS) if in_main_thread else set()
        if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # under nohup
            handled.discard(signal.SIGHUP)
        before = {number: signal.signal(number, self._handle) for number in handled}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self.reason is None:
            self.reason = signal.Signals(number).name
            # Not print: the interrupted code may be inside it. The same signal may have ended the reader.
            with contextlib.suppress(OSError):
                os.write(2, b"\nstopping, once any step under way is saved; Ctrl-C again quits at once\n")
        elif number == signal.SIGINT:
            raise KeyboardInterrupt
