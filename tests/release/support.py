"""What the tests share with record.py: the cases, and how a result is read and compared."""

import contextlib
import hashlib
import io
import json
import os
import sys
import tarfile
from pathlib import Path

import pytest

import raytrainer

HERE = Path(__file__).parent
PROGRAMS, ARCHIVE = HERE / "programs", HERE / "stored.tar.xz"
RECORDED_IN = "/tmp/release"
EXACT = os.environ.get("RELEASE_EXACT") == "1"

ENTRY_POINTS = """\
[raytrainer.tasks]
lookahead = own_task:Lookahead
tilted = outside:Tilted
bare = outside:Bare
hum = outside:Hum

[raytrainer.tokenizers]
mine = outside:LoudnessCodec
"""

DATA = {
    "bytes": ("raw/story.jsonl", {}),
    "bpe": ("raw/story.jsonl", {"tokenizer": "bpe", "vocab_size": 280, "val_fraction": 0.2}),
    "chat": ("raw/chats.jsonl", {}),
    "pairs": ("raw/pairs", {"coarse": "2x8", "fine": "3x10", "frame_ratio": 2}),
    "music": ("raw/songs", {}),
    "audio_pairs": ("raw/songs", {"coarse": "2x8", "fine": "2x8"}),
}
"""The arguments of `prepare`, by the folder under data/."""

_SHORT = {
    "run": {"workers": 0, "threads": 1, "device": "cpu"},
    "train": {"steps": 10, "batch_size": 4, "precision": "float32"},
    "eval": {"every": 5, "windows": 8},
    "checkpoint.every": 5,
    "log.every": 1,
    "sample.count": 0,
}
_NARROW = _SHORT | {"model": {"layers": 1, "width": 8, "heads": 2}}
_TINY = _NARROW | {"model.context": 16}
_CHARS = {"data.path": "raw/story.jsonl", "data.tokenizer": "char"}
_TUNED = _SHORT | {"init.model": "llama", "model.context": 32}
_OWN_CODEC = {"data.path": "raw/songs", "data.tokenizer": "mine"}

STOPPED_RUNS = {
    "text": (
        "quickstart",
        _TINY
        | {"data.path": "raw/story.jsonl", "model.dropout": 0.1, "eval.train_windows": 4}
        | {"log.layer_norms": True, "sample.count": 1, "sample.max_tokens": 24},
    ),
    "classic": ("quickstart", _TINY | {"data.path": "data/bpe", "model.style": "classic"}),
    "guarded": (
        "quickstart",
        _TINY
        | _CHARS
        | {"data.within_documents": True, "model.ngram_rows": 32, "model.mlp": "swiglu"}
        | {"clip": {"mode": "adaptive", "window": 3}, "panic.enabled": True, "skip.spikes": True}
        | {
            "grokfast": {"enabled": True, "ratio": 0.1, "validations": 1, "after_warmups": 0, "ramp_steps": 2}
        },
    ),
    "chat": ("quickstart", _NARROW | {"data.path": "raw/chats.jsonl", "model.context": 48}),
    "mixture": ("quickstart", _TINY | {"data.mix": {"raw/story.jsonl": 3, "raw/chats.jsonl": 1}}),
    "token_files": ("quickstart", _TINY | {"data.path": "raw/tokens", "data.tokenizer": "byte"}),
    "finetune": ("finetune", _TUNED | {"data.path": "raw/story.jsonl"}),
    "finetune_chat": ("finetune", _TUNED | {"data.path": "raw/chats.jsonl"}),
    "wave": ("wave-tiny", _TINY | _CHARS),
    "music": ("music-tiny", _NARROW | {"data.path": "data/music", "model.context": 45}),
    "fine": (
        "fine-tiny",
        _NARROW
        | {"data": {"path": "raw/pairs", "coarse": "2x8", "fine": "3x10", "frame_ratio": 2}}
        | {"fine.frames": 4},
    ),
    "fine_audio": ("fine-tiny", _NARROW | {"data.path": "data/audio_pairs", "fine.frames": 2}),
    "lookahead": ("quickstart", _TINY | _CHARS | {"task": {"name": "lookahead", "options": {"distance": 3}}}),
    "tilted": (
        "quickstart",
        _NARROW
        | _CHARS
        | {"task": {"name": "tilted", "options": {"context": 12}}}
        | {"schedule.warmup_steps": 8, "sample.count": 1},
    ),
}
"""The preset and the values of each run under runs/."""

CONFIGS_ONLY = {
    "bare": ("quickstart", _TINY | _CHARS | {"task.name": "bare"}),
    "hum": ("quickstart", _TINY | _OWN_CODEC | {"task.name": "hum"}),
    "own_codec": ("music-tiny", _NARROW | _OWN_CODEC | {"model.context": 27}),
}
"""Runs of which only the config is stored."""

SWEEP = (
    "quickstart",
    _TINY | _CHARS | {"tune": {"search": "random", "trials": 3, "checks": 2}},
)

_SAMPLERS = {
    "plain": {},
    "seed": {"seed": 2},
    "max_tokens": {"max_tokens": 14},
    "temperature": {"temperature": 0.05},
    "top_k": {"top_k": 2},
    "top_k_start": {"top_k": 2, "top_k_start": 9},
    "top_k_tokens": {"top_k": 2, "top_k_start": 9, "top_k_tokens": 6},
    "top_p": {"top_p": 0.5},
    "min_p": {"min_p": 0.95},
}
TEXT_OPTIONS = {name: {"seed": 4} | options for name, options in _SAMPLERS.items()}
SOUND_OPTIONS = {
    name: {"seed": 1, "temperature": 4} | ({} if "max_tokens" in options else {"seconds": 0.4}) | options
    for name, options in (_SAMPLERS | {"seconds": {"seconds": 0.2}}).items()
}
"""Calls that each give another result, by the keyword that makes the difference."""


def config_of(name):
    """The config that began a run. Its paths start from the folder of the stored files."""
    preset, values = SWEEP if name == "sweep" else (STOPPED_RUNS | CONFIGS_ONLY)[name]
    return raytrainer.load_config(preset, values | {"run.dir": f"runs/{name}"})


@contextlib.contextmanager
def installed_package(site):
    """Inside, outside.py and the release's programs are an installed package with entry points."""
    (info := site / "outside-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: outside\nVersion: 1\n")
    (info / "entry_points.txt").write_text(ENTRY_POINTS)
    modules = [HERE / "outside.py", PROGRAMS / "own_task.py", PROGRAMS / "my_package.py"]
    for module in modules:
        (site / module.name).write_bytes(module.read_bytes())
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        yield
    for module in modules:
        sys.modules.pop(module.stem, None)


def read_archive():
    """The stored files, by their relative paths."""
    with tarfile.open(ARCHIVE) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


def unpack(files, folder):
    """Write the stored files as the release would have written them in `folder`: they hold absolute paths."""
    for name, content in files.items():
        if name.endswith((".json", ".yaml")) and RECORDED_IN.encode() in content:
            content = content.replace(RECORDED_IN.encode(), bytes(folder))
            if name.endswith(".json") and "checksum" in (manifest := json.loads(content)):
                body = {key: manifest[key] for key in manifest.keys() - {"format", "version", "checksum"}}
                checksum = hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()
                content = content.replace(manifest["checksum"].encode(), checksum.encode())
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def command(*words):
    """Run the command line in this process, and return what it printed."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert raytrainer.main(list(map(str, words))) == 0
    return printed.getvalue()


def evaluate(model, data=None, **options):
    return raytrainer.evaluate(model, data, device="cpu", precision="float32", **options)


def curves(run):
    """Each metric of a run as {step: value}. One that depends on the clock has only its name."""
    found = {}
    for line in map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines()):
        for name, value in line.items():
            if name.startswith(("time/", "speed/", "energy/")):
                found[name.replace("estimated_", "")] = {}  # a machine with a GPU measures its energy
            elif name != "step":
                found.setdefault(name, {})[str(line["step"])] = value
    return found


def samples(run):
    """The files that a run wrote under samples/, as text."""
    files = sorted(path for path in Path(run, "samples").rglob("*") if path.is_file())
    return {str(path.relative_to(run)): path.read_bytes().decode() for path in files}


def generated(run):
    """What the model of a run makes from a fixed seed: text, codes, or None if it takes no prompt."""
    model = raytrainer.load(run, "cpu")
    match model.config.task.name:
        case "bare" | "tilted":
            return None
        case "fine":
            codes = "raw/pairs/coarse/song-0.npy"  # both paired models take two codebooks of eight codes
            return flat_codes(model.generate_sound(codes, seconds=0.2, seed=1))
        case "music" | "hum":
            return flat_codes(model.generate_sound(seconds=0.2, seed=1))
    return model.generate("The cat", max_tokens=40, seed=1)


def flat_codes(sound):
    return " | ".join(" ".join(map(str, group)) for group in sound.codes.tolist())


def ranking(sweep):
    fields = ("number", "name", "values", "baseline", "state", "step", "steps", "losses", "loss")
    return [{field: getattr(trial, field) for field in fields} for trial in sweep.trials]


def assert_matches(found, recorded, where="result"):
    """Assert that `found` holds all that was recorded. A mapping may have gained keys."""
    if isinstance(recorded, dict):
        for key, value in recorded.items():
            assert key in found, f"{where} has lost {key}"
            assert_matches(found[key], value, f"{where}[{key}]")
    elif isinstance(recorded, list):
        assert len(found) == len(recorded), f"{where} is {found}, and was {recorded}"
        for index, value in enumerate(recorded):
            assert_matches(found[index], value, f"{where}[{index}]")
    else:
        rounded = isinstance(recorded, float) and not EXACT
        share = 2e-3 if "grad_norm" in where else 1e-4  # a gradient shows rounding sooner than a loss
        expected = pytest.approx(recorded, rel=share, abs=1e-7) if rounded else recorded
        assert found == expected, f"{where} is {found!r}, and was {recorded!r}"
