"""The actor through which a sweep's command hands out trial segments, and halts them."""

import ray


class TrialRegistry:
    """Holds each trial's segment, so that Tune's own config has only the values that are searched.

    Tune stops a trial by ending its thread where it stands. A trial that is halted here finishes its step
    and saves, so it stays a run that can be resumed.
    """

    def __init__(self) -> None:
        self._segments: dict[int, list[ray.ObjectRef]] = {}
        self._nodes: dict[int, str] = {}
        self._reasons: dict[int | None, str] = {}

    def offer(self, number: int, segment: list[ray.ObjectRef]) -> None:
        """In a list the segment stays pickled, and this process need not import torch."""
        self._segments[number] = segment
        self._nodes.pop(number, None)

    def take(self, number: int, node: str) -> list[ray.ObjectRef]:
        self._nodes[number] = node
        return self._segments[number]

    def node_of(self, number: int) -> str | None:
        return self._nodes.get(number)

    def halt(self, number: int | None, reason: str) -> None:
        """None halts every trial."""
        self._reasons[number] = reason

    def reason(self, number: int) -> str | None:
        return self._reasons.get(number) or self._reasons.get(None)
