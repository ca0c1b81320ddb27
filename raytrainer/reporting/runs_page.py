"""The page of one run, or of several overlaid."""

from collections.abc import Sequence

from raytrainer.reporting import findings, tables
from raytrainer.reporting.charts import charts_of
from raytrainer.reporting.curves import colour_of
from raytrainer.reporting.records import RunRecord, distinct_names
from raytrainer.reporting.rendering import render
from raytrainer.reporting.samples import gallery
from raytrainer.storage import Folder


def runs_page(folders: Sequence[Folder]) -> bytes:
    runs = list(map(RunRecord.read, folders, distinct_names(folders)))
    alone = len(runs) == 1
    views = [
        {
            "name": run.name,
            "colour": colour_of(number),
            "status": run.status,
            "description": tables.description(run),
            "figures": tables.figures(run),
            "shares": tables.time_shares(run),
            "gallery": gallery(run, len(runs)),
            "events": tables.event_rows(run),
            "event_count": len(run.events),
        }
        for number, run in enumerate(runs)
    ]
    return render(
        "runs.html",
        title=runs[0].name if alone else f"{len(runs)} runs",
        findings=findings.of_run(runs[0]) if alone else findings.of_overlay(runs),
        charts=charts_of(runs),
        runs=views,
        differing=tables.differing_keys(runs),
        config=list(tables.shared_keys([run.config for run in runs])),
    )
