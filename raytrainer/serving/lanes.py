"""Which waiting job gets a free slot: first come, first served, but for two rules.

A few express slots take only short jobs, so a short one never waits for a long one. And one request
holds at most half of the slots, however many choices it asks for.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Generic, TypeVar

from raytrainer.generation.jobs import GenerationRequest

SHORT_TOKENS = 64

Request = TypeVar("Request")


def express_slots(slots: int) -> int:
    return max(1, slots // 8)


class Scheduler(Generic[Request]):
    def __init__(self, slots: int) -> None:
        self.slots, self.all_slots = slots, slots + express_slots(slots)
        self.waiting: dict[GenerationRequest, Request] = {}
        """Each job's request, in the order of arrival."""
        self.running: dict[GenerationRequest, Request] = {}

    def __len__(self) -> int:
        return len(self.waiting) + len(self.running)

    def add(self, request: Request, sequences: Iterable[GenerationRequest]) -> None:
        self.waiting |= dict.fromkeys(sequences, request)

    def admit(self) -> list[GenerationRequest]:
        """The jobs that start now."""
        held, long_jobs = Counter(self.running.values()), sum(map(_is_long, self.running))
        admitted = []
        for sequence, request in list(self.waiting.items()):
            if len(self.running) == self.all_slots:
                break
            if held[request] >= max(1, self.slots // 2) or (_is_long(sequence) and long_jobs == self.slots):
                continue
            self.running[sequence] = self.waiting.pop(sequence)
            held[request] += 1
            long_jobs += _is_long(sequence)
            admitted.append(sequence)
        return admitted


def _is_long(sequence: GenerationRequest) -> bool:
    return sequence.prompt.max_tokens > SHORT_TOKENS
