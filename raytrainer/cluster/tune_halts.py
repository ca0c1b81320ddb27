"""The actor through which the command halts trials.

Tune stops a trial by ending its thread where it stands. A halted one finishes its step and saves, so it
stays a run that can be resumed.
"""


class HaltRegistry:
    def __init__(self) -> None:
        self._reasons: dict[int | None, str] = {}

    def halt(self, number: int | None, reason: str) -> None:
        """None halts every trial."""
        self._reasons[number] = reason

    def reason(self, number: int) -> str | None:
        return self._reasons.get(number) or self._reasons.get(None)
