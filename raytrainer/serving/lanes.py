"""Which waiting job gets a free slot: first come, first served, but for two rules.

A few express slots take only short jobs, so a short one never waits for a long one. And one request
holds at most half of the slots, however many choices it asks for.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Generic, TypeVar

from raytrainer.generation.jobs import Job

SHORT_TOKENS = 64

Request = TypeVar("Request")


def express_slots(slots: int) -> int:
    return max(1, slots // 8)


class Lanes(Generic[Request]):
    def __init__(self, slots: int) -> None:
        self.slots, self.all_slots = slots, slots + express_slots(slots)
        self.waiting: dict[Job, Request] = {}
        """Each job's request, in the order of arrival."""
        self.running: dict[Job, Request] = {}

    def __len__(self) -> int:
        return len(self.waiting) + len(self.running)

    def add(self, request: Request, jobs: Iterable[Job]) -> None:
        self.waiting |= dict.fromkeys(jobs, request)

    def admit(self) -> list[Job]:
        """The jobs that start now."""
        held, long_jobs = Counter(self.running.values()), sum(map(_is_long, self.running))
        admitted = []
        for job, request in list(self.waiting.items()):
            if len(self.running) == self.all_slots:
                break
            if held[request] >= max(1, self.slots // 2) or (_is_long(job) and long_jobs == self.slots):
                continue
            self.running[job] = self.waiting.pop(job)
            held[request] += 1
            long_jobs += _is_long(job)
            admitted.append(job)
        return admitted


def _is_long(job: Job) -> bool:
    return job.prompt.max_tokens > SHORT_TOKENS
