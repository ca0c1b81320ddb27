"""The tracker that shows a run in the terminal."""

import contextlib
import sys
import textwrap
import time

from tqdm import tqdm

from raytrainer import stdio
from raytrainer.training.messages import STOP, Event, Measured, Message, Sampled, Started, Stepped, Waiting
from raytrainer.training.run_logger import describe_event, describe_metrics
from raytrainer.training.trackers.base import Tracker

_PLAIN_LINE_S = 10
_BAR = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}{postfix}"


class ConsoleTracker(Tracker):
    """Shows progress on standard error: one bar on a terminal, plain lines elsewhere."""

    def __init__(self) -> None:
        self._bar: tqdm | None = None
        self._steps = 0
        self._origin: tuple[int, float] | None = None
        self._printed_at = time.monotonic()

    def on_message(self, message: Message) -> None:
        with contextlib.suppress(OSError, ValueError):  # a closed pipe or terminal must not end the run
            self._follow(message)

    def _follow(self, message: Message) -> None:
        match message:
            case Started(step, steps):
                self.close()
                self._steps, self._origin = steps, None
                if sys.stderr.isatty():
                    self._bar = tqdm(
                        total=steps, initial=step, bar_format=_BAR, dynamic_ncols=True, leave=False
                    )
            case Waiting(what, routine) if not routine or sys.stderr.isatty():
                self._print(f"waiting for {what}")
            case Stepped():
                self._show(message)
            case Measured(line) if "val/loss" in line:
                self._print(describe_metrics(line))
            case Event(kind) if kind not in (STOP, "waiting"):  # each is said in another way
                self._print(describe_event(message))
            case Sampled(step, _, text) if step < self._steps:  # the command itself shows the last ones
                quoted = textwrap.indent(stdio.printable(text), "  | ", lambda line: True)
                self._print(f"step {step}: sample\n{quoted}")

    def close(self) -> None:
        if self._bar is not None:
            with contextlib.suppress(OSError):
                self._bar.close()
            self._bar = None

    def _show(self, tick: Stepped) -> None:
        now = time.monotonic()
        if self._origin is None or tick.step < self._origin[0]:
            self._origin = (tick.step, now)
        text = f"loss {tick.loss:.4f}, {tick.tokens_per_s:,.0f} tokens/s"
        if tick.mfu is not None:
            text += f", MFU {tick.mfu:.0%}"
        if steps_since := tick.step - self._origin[0]:
            left = (self._steps - tick.step) * (now - self._origin[1]) / steps_since
            text += f", {tqdm.format_interval(left)} left"
        if self._bar is not None:
            self._bar.n = tick.step
            self._bar.set_postfix_str(text)
        elif now - self._printed_at >= _PLAIN_LINE_S:
            self._print(f"step {tick.step} of {self._steps}: {text}")

    def _print(self, text: str) -> None:
        self._printed_at = time.monotonic()
        with tqdm.external_write_mode(sys.stderr):
            stdio.say(text, sys.stderr)
