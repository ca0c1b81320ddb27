"""Schedules waiting sequences onto the engine's slots, and drives the engine from the event loop.

Steps run on one thread. All else happens between them, so it needs no lock.
"""

import asyncio
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Iterable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Generic, TypeVar

from raytrainer.generation.engine import Engine
from raytrainer.generation.request import Finish, GenerationRequest
from raytrainer.serving.errors import ApiError
from raytrainer.serving.metrics import ServerMetrics

SHORT_TOKENS = 64

Request = TypeVar("Request")


def express_slots(slots: int) -> int:
    return max(1, slots // 8)


class Scheduler(Generic[Request]):
    """Shares the slots among requests. A free slot goes to the request that holds the fewest, in turn.

    A few express slots take only short sequences, so a short one never waits for a long one. And one
    request holds at most half of the slots, however many choices it asks for.
    """

    def __init__(self, slots: int) -> None:
        self.slots, self.all_slots = slots, slots + express_slots(slots)
        self.waiting: dict[Request, deque[GenerationRequest]] = {}
        """Each request's sequences that have not begun, in the order of the requests' turns."""
        self.running: dict[GenerationRequest, Request] = {}

    def __len__(self) -> int:
        """Count the open requests."""
        return len({*self.waiting, *self.running.values()})

    def add(self, request: Request, sequences: Iterable[GenerationRequest]) -> None:
        self.waiting[request] = deque(sequences)

    def admit(self) -> list[GenerationRequest]:
        """Move sequences from waiting to running, and return them."""
        held, long_ones = Counter(self.running.values()), sum(map(_is_long, self.running))
        admitted = []
        while len(self.running) < self.all_slots:
            ready = [
                request
                for request, sequences in self.waiting.items()
                if held[request] < max(1, self.slots // 2)
                and not (long_ones == self.slots and _is_long(sequences[0]))
            ]
            if not ready:
                break
            request = min(ready, key=held.__getitem__)
            sequences = self.waiting.pop(request)
            sequence = sequences.popleft()
            if sequences:
                self.waiting[request] = sequences
            self.running[sequence] = request
            held[request] += 1
            long_ones += _is_long(sequence)
            admitted.append(sequence)
        return admitted


def _is_long(sequence: GenerationRequest) -> bool:
    return sequence.prompt.max_tokens > SHORT_TOKENS


@dataclass(frozen=True)
class RequestOutput:
    """Where one sequence stood after a step. The sequence may be further by the time this is read."""

    choice: int
    tokens: int
    output_size: int
    finish: Finish | None


class RequestGroup:
    """The sequences of one HTTP request, and the queue of their progress."""

    def __init__(self, sequences: Sequence[GenerationRequest]) -> None:
        self.sequences = sequences
        self.placed = time.monotonic()
        self._choices = {sequence: choice for choice, sequence in enumerate(sequences)}
        self._progress: asyncio.Queue[RequestOutput] = asyncio.Queue()

    def report(self, sequence: GenerationRequest) -> None:
        self._progress.put_nowait(
            RequestOutput(
                self._choices[sequence], len(sequence.tokens), sequence.output_size, sequence.finish
            )
        )

    async def progress(self) -> AsyncIterator[RequestOutput]:
        """Yield each step's outputs until every sequence has ended."""
        unfinished = len(self.sequences)
        while unfinished:
            progress = await self._progress.get()
            if error := progress.finish and self.sequences[progress.choice].error:
                raise ApiError.from_failure(error)
            unfinished -= progress.finish is not None
            yield progress


class Batcher:
    """Steps the engine while any sequence is open, and reports each one's progress to its request."""

    def __init__(
        self,
        engine: Engine,
        scheduler: Scheduler[RequestGroup],
        max_queue: int,
        thread: Executor,
        metrics: ServerMetrics,
    ) -> None:
        self._engine, self._scheduler, self._thread, self._metrics = engine, scheduler, thread, metrics
        self._capacity = scheduler.all_slots + max_queue
        self._abandoned: list[RequestGroup] = []
        self._pump: asyncio.Task[None] | None = None
        self._failed_steps = 0

    @property
    def broken(self) -> bool:
        """Whether steps keep failing. After some errors a GPU works again only in a new process."""
        return self._failed_steps >= 3

    def require_room(self) -> None:
        """A request takes one place whatever its `n`, so a few large ones cannot shut out all the others."""
        if len(self._scheduler) >= self._capacity:
            raise ApiError(503, "the server is full; try again shortly", code="overloaded")

    def submit(self, group: RequestGroup) -> None:
        """Queue a request's sequences. The caller must `release` them, however the request ends."""
        self.require_room()
        self._scheduler.add(group, group.sequences)
        self._metrics.waiting.inc(len(group.sequences))
        if self._pump is None:
            self._pump = asyncio.create_task(self._step_while_busy())

    def release(self, group: RequestGroup) -> None:
        """Free the slots of a request's unfinished sequences."""
        if self._pump is not None:
            self._abandoned.append(group)

    async def _step_while_busy(self) -> None:
        while self._scheduler:
            for sequence in self._scheduler.admit():
                self._metrics.waiting.dec()
                self._metrics.running.inc()
                self._metrics.prompt_tokens.inc(len(sequence.tokens))
                self._engine.add(sequence)
            try:
                advanced = await asyncio.get_running_loop().run_in_executor(self._thread, self._engine.step)
                self._failed_steps = 0
            except (
                Exception
            ) as error:  # out of memory, say: the step's sequences are lost, but not the server
                self._failed_steps += 1
                advanced = list(self._scheduler.running)
                for sequence in advanced:
                    sequence.end("failed", error)
            self._report(advanced)
            while self._abandoned:
                self._cancel(self._abandoned.pop())
        self._pump = None

    def _report(self, advanced: Sequence[GenerationRequest]) -> None:
        # A sequence that asks for nothing has ended before it starts, and the engine passes over it.
        for sequence in dict.fromkeys(
            [*advanced, *(sequence for sequence in self._scheduler.running if sequence.finish)]
        ):
            group = self._scheduler.running[sequence]
            group.report(sequence)
            if sequence.generated_count and not sequence.error:
                self._metrics.generated_tokens.inc()
                if sequence.generated_count == 1:
                    self._metrics.cached_tokens.inc(sequence.cached_tokens)
                    self._metrics.first_token_seconds.observe(time.monotonic() - group.placed)
            if sequence.finish:
                self._retire(sequence)

    def _cancel(self, group: RequestGroup) -> None:
        if waiting := len(self._scheduler.waiting.pop(group, ())):
            self._metrics.waiting.dec(waiting)
            self._metrics.sequences.labels("cancelled").inc(waiting)
        for sequence in group.sequences:
            sequence.end("cancelled")
            if sequence in self._scheduler.running:
                self._retire(sequence)

    def _retire(self, sequence: GenerationRequest) -> None:
        del self._scheduler.running[sequence]
        self._metrics.running.dec()
        self._metrics.sequences.labels(sequence.finish).inc()
