"""Drives an engine from the event loop. Steps run on one thread; all else happens between them, unlocked."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass

from raytrainer.generation.engine import Engine
from raytrainer.generation.jobs import Finish, Job
from raytrainer.serving.errors import ApiError
from raytrainer.serving.lanes import Lanes
from raytrainer.serving.metrics import Metrics


@dataclass(frozen=True)
class Progress:
    """Where one job stood after a step. The job itself may be further by the time this is read."""

    choice: int
    tokens: int
    output_size: int
    finish: Finish | None


class Order:
    """The jobs of one request."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self.jobs = jobs
        self.placed = time.monotonic()
        self._choices = {job: choice for choice, job in enumerate(jobs)}
        self._progress: asyncio.Queue[Progress] = asyncio.Queue()

    def report(self, job: Job) -> None:
        self._progress.put_nowait(Progress(self._choices[job], len(job.tokens), job.output_size, job.finish))

    async def progress(self) -> AsyncIterator[Progress]:
        """Until every job has ended."""
        open_jobs = len(self.jobs)
        while open_jobs:
            progress = await self._progress.get()
            if error := progress.finish and self.jobs[progress.choice].error:
                raise ApiError.from_failure(error)
            open_jobs -= progress.finish is not None
            yield progress


class Batcher:
    def __init__(
        self, engine: Engine, lanes: Lanes[Order], max_queue: int, thread: Executor, metrics: Metrics
    ) -> None:
        self._engine, self._lanes, self._thread, self._metrics = engine, lanes, thread, metrics
        self.capacity = lanes.all_slots + max_queue
        self._abandoned: list[Order] = []
        self._pump: asyncio.Task[None] | None = None
        self._failed_steps = 0

    @property
    def broken(self) -> bool:
        """After some errors a GPU works again only in a new process."""
        return self._failed_steps >= 3

    def require_room(self, jobs: int) -> None:
        if len(self._lanes) + jobs > self.capacity:
            raise ApiError(503, "the server is full; try again shortly", code="overloaded")

    def submit(self, order: Order) -> None:
        """The caller must `release` the order, however its request ends."""
        self.require_room(len(order.jobs))
        self._lanes.add(order, order.jobs)
        self._metrics.waiting.inc(len(order.jobs))
        if self._pump is None:
            self._pump = asyncio.create_task(self._step_while_busy())

    def release(self, order: Order) -> None:
        """Free the places of a request's unfinished jobs."""
        if self._pump is not None:
            self._abandoned.append(order)

    async def _step_while_busy(self) -> None:
        while self._lanes:
            for job in self._lanes.admit():
                self._metrics.waiting.dec()
                self._metrics.running.inc()
                self._metrics.prompt_tokens.inc(len(job.tokens))
                self._engine.add(job)
            try:
                advanced = await asyncio.get_running_loop().run_in_executor(self._thread, self._engine.step)
                self._failed_steps = 0
            except Exception as error:  # out of memory, say: the step's jobs are lost, but not the server
                self._failed_steps += 1
                advanced = list(self._lanes.running)
                for job in advanced:
                    job.end("failed", error)
            self._report(advanced)
            while self._abandoned:
                for job in self._abandoned.pop().jobs:
                    job.end("cancelled")
                    self._retire(job)
        self._pump = None

    def _report(self, advanced: Sequence[Job]) -> None:
        # A job that asks for nothing has ended before it starts, and the engine passes over it.
        for job in dict.fromkeys([*advanced, *(job for job in self._lanes.running if job.finish)]):
            order = self._lanes.running[job]
            order.report(job)
            if job.generated_count and not job.error:
                self._metrics.generated_tokens.inc()
                if job.generated_count == 1:
                    self._metrics.first_token_seconds.observe(time.monotonic() - order.placed)
            if job.finish:
                self._retire(job)

    def _retire(self, job: Job) -> None:
        lanes, metrics = self._lanes, self._metrics
        for jobs, gauge in ((lanes.running, metrics.running), (lanes.waiting, metrics.waiting)):
            if jobs.pop(job, None):
                gauge.dec()
                metrics.sequences.labels(job.finish).inc()
