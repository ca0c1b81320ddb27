from raytrainer.reporting import runs_page
from tests.reporting.support import record, rewritten


def test_samples_spread_over_the_run_and_stay_within_a_size(tmp_path, monkeypatch):
    run = rewritten(tmp_path / "run", [{"step": 100}])
    for file in (run / "samples").iterdir():
        file.unlink()
    for step in range(4, 120, 4):  # those after step 100 were left by a rollback
        for name in ("a", "b"):
            (run / "samples" / f"step-{step:08d}-{name}.wav").write_bytes(bytes(100))

    def shown(most_bytes):
        monkeypatch.setattr(runs_page, "_MOST_BYTES", most_bytes)
        found = runs_page.gallery(record(run))
        assert len(found.samples) + found.left_out == 50
        return [(sample.step, sample.name) for sample in found.samples]

    assert [step for step, _ in shown(10**6)[::2]] == list(range(4, 101, 12))
    assert shown(450) == [(4, "a"), (4, "b"), (100, "a"), (100, "b")]
    assert shown(50) == [(100, "a")]
