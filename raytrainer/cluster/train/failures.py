"""Names the cause of each failure of the workers, and ends a run that restarts would not help."""

import re

from raytrainer.cluster.train.channel import Crashed, WorkersFailed
from raytrainer.errors import RunFailed
from raytrainer.training.run_logger import LOG, RunLogger

_PROGRESS_STEPS = 100  # steps are reported only now and then, so a replay may seem to get a little further
_NO_MEMORY = "out of memory"


class Failures:
    """Judges the failures of a run's workers. Each method raises RunFailed if the run should end."""

    def __init__(self, logger: RunLogger, max_restarts: int, memory_remedies: str) -> None:
        self._logger, self._max_restarts, self._memory_remedies = logger, max_restarts, memory_remedies
        self._count = self._furthest = self._furthest_at_failure = 0
        self._without_progress: set[str] = set()
        self._crashes: list[Crashed] = []
        self._made_way = False
        self._hang: str | None = None
        self._hung_since_step = False

    def note_step(self, step: int) -> None:
        self._furthest, self._hung_since_step = max(self._furthest, step), False
        if self._furthest > self._furthest_at_failure + _PROGRESS_STEPS:
            self._without_progress.clear()

    def note_crash(self, crash: Crashed) -> None:
        """Keep it until the group has ended, since only then is it known whether a peer had died."""
        self._logger.folder.append(LOG, crash.traceback)
        self._crashes.append(crash)

    def note_making_way(self) -> None:
        self._made_way = True

    def note_hang(self, cause: str) -> None:
        """Take the reason for which the watchdog has killed a worker."""
        if self._hung_since_step:
            raise RunFailed(
                f"the workers hung twice without taking a step ({cause}); if a step can take that long, "
                "raise run.hang_seconds, and otherwise check the nodes with raytrainer doctor"
            )
        self._hang, self._hung_since_step = cause, True
        self._logger.event("hang", f"{cause}; restarting the workers")

    def note_memory_kill(self, killer: str) -> None:
        """Allow one more try, since another program may have taken the memory."""
        if self._repeats(_NO_MEMORY):
            raise RunFailed(
                f"the workers ran out of memory twice, and {killer} killed one; {self._memory_remedies}"
            )
        self._logger.event("crash", f"{killer} killed a worker for lack of memory; restarting the workers")

    def judge(self, failed: WorkersFailed) -> None:
        """Take the end of a group of workers. One that made way or lost a node costs no restart."""
        crashes, made_way, hang = self._crashes, self._made_way, self._hang
        self._crashes, self._made_way, self._hang = [], False, None
        if failed.lost_hosts:
            hosts = ", ".join(failed.lost_hosts)
            self._logger.event("lost_node", f"lost the node {hosts}; going on from the last checkpoint")
        if failed.lost_hosts or failed.had_notice or made_way:
            return
        if not crashes or failed.died:
            self._logger.folder.append(LOG, failed.details)
        if failed.for_memory:
            self.note_memory_kill("Ray")
        cause = "a node ran out of memory" if failed.for_memory else hang or self._cause(failed, crashes)
        self._count += 1
        if self._count > self._max_restarts:
            raise RunFailed(
                f"the workers failed more often than run.max_restarts allows ({cause}); see {self._log}"
            )
        if not (hang or failed.for_memory):
            self._logger.event("crash", f"{cause}; restarting the workers")

    def _cause(self, failed: WorkersFailed, crashes: list[Crashed]) -> str:
        """An error in a collective is the cause only if no peer crashed or died."""
        own = next((crash for crash in crashes if not crash.in_collective), None)
        if failed.died and not own:
            return f"the process of worker {failed.died[0]} died"
        if own:
            who, summary, advice = f"worker {own.rank}", own.summary, ""
            kind = f"{who}: {summary}"
        else:
            who, summary = "the workers", crashes[0].summary if crashes else failed.summary
            advice = ", and check the nodes with raytrainer doctor"
            kind = re.sub(r"\d+", "", summary)  # ranks, ports and times differ from try to try
        if self._repeats(kind):
            raise RunFailed(f"{who} failed twice in the same way ({summary}); see {self._log}{advice}")
        return f"{who} failed ({summary})"

    def _repeats(self, kind: str) -> bool:
        seen, self._furthest_at_failure = kind in self._without_progress, self._furthest
        self._without_progress.add(kind)
        return seen

    @property
    def _log(self) -> str:
        return f"{self._logger.folder}/{LOG}"
