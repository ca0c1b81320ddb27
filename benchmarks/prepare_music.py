"""`raytrainer prepare` on a folder of audio: its time, and the peak memory of its largest process.

    python benchmarks/prepare_music.py /usr/share/games/singularity/music --out /tmp/music-data

The arguments are those of `raytrainer prepare`; `--out` must not hold the result yet.
"""

import contextlib
import sys
import time

import psutil

_POLL_S = 0.25


def main() -> None:
    started, peak = time.perf_counter(), 0
    command = psutil.Popen([sys.executable, "-m", "raytrainer", "prepare", *sys.argv[1:]])
    while command.poll() is None:
        with contextlib.suppress(psutil.Error):  # a process may end while it is looked at
            for process in (command, *command.children(recursive=True)):
                peak = max(peak, process.memory_info().rss)
        time.sleep(_POLL_S)
    if command.returncode:
        sys.exit(command.returncode)
    print(f"{time.perf_counter() - started:.0f} s, largest process {peak / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
