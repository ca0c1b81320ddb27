"""Makes stored.tar.xz, results.json and surface.json. It runs only with the release's code: see README.md."""

import contextlib
import dataclasses
import hashlib
import io
import json
import os
import random
import shutil
import signal
import subprocess
import tarfile
import wave
from pathlib import Path
from pkgutil import resolve_name
from unittest import mock

import numpy as np
import tokenizers
import torch
import transformers
from fastapi.testclient import TestClient
from raytrainer.tokenizers.audio.mel import MelCodec, MelSettings
from raytrainer.training.journal import Journal

import raytrainer
from raytrainer.cli.entry import COMMANDS
from raytrainer.config import preset_names
from raytrainer.config.schema import key_types
from raytrainer.config.values import named_values
from raytrainer.serving.app import create_app
from raytrainer.serving.service import Service
from raytrainer.serving.settings import ServeSettings
from tests.release import support, surface
from tests.release.support import HERE, config_of, curves, evaluate, generated

RELEASE = "3013e88"
HOME = Path(support.RECORDED_IN)

OFFERED = {
    "raytrainer": {
        **{name: "" for name in raytrainer.__all__ if name.islower()},
        "Config": "with_values flat nested to_yaml",
        "Model": "generate stream generate_many generate_sound",
        "Task": "__init__ windows batch build_model measure metrics complete sample_prompts render",
    },
    "raytrainer.cluster.serving": {"build_app": ""},
    "raytrainer.data.randomness": {"Draws": "uniform"},
    "raytrainer.model.ends": {"Score": "__new__", "TokenHead": "__init__ forward logits"},
    "raytrainer.model.layers": {"Linear": "__init__", "Table": "__init__"},
    "raytrainer.model.rows": {"fill": ""},
    "raytrainer.model.transformer": {"Transformer": "__init__ forward residual condition gauges initialize"},
    "raytrainer.tasks.prompts": {"Prompt": "__init__ restrict follow window_start extra_inputs"},
    "raytrainer.tasks.sound": {"SoundTask": "sound_prompt sound render"},
    "raytrainer.tasks.text": {"TextTask": "__init__ windows batch measure metrics sample_prompts render"},
    "raytrainer.tokenizers.audio.codec": {
        "Codec": "encode_piece decode_piece files from_files for_recordings to code_vectors encode decode"
    },
    "raytrainer.tokenizers.audio.layout": {"Layout": "__init__"},
    "raytrainer.tokenizers.audio.sound": {"Sound": "__init__ save spectrogram"},
    "raytrainer.tokenizers.base": {"Tokenizer": "files from_files"},
}
"""By module: the functions, and the classes with their methods, that the release's manual showed."""

OTHER_NAMES = [
    "raytrainer.data.windows:Rows",
    "raytrainer.model.architecture:Architecture",
    "raytrainer.model.ends:Batch",
    "raytrainer.model.losses:IGNORE",
]


def write_raw_data():
    draw = random.Random(0)
    who = ["The cat", "A dog", "My friend", "The old king", "Every child"]
    does = ["sees", "likes", "follows", "remembers", "paints"]
    what = ["the moon", "a red boat", "the river", "some bread", "a café"]

    def sentences(count):
        return " ".join(" ".join(map(draw.choice, (who, does, what))) + "." for _ in range(count))

    def turn():
        question = {"role": "user", "content": f"{draw.choice(who)}?"}
        return [question, {"role": "assistant", "content": sentences(1)}]

    story = [sentences(draw.randint(1, 5)) for _ in range(60)]
    chats = [{"messages": [part for _ in range(1 + number % 2) for part in turn()]} for number in range(50)]
    for folder in ("tokens", "songs", "pairs/coarse", "pairs/fine"):
        Path("raw", folder).mkdir(parents=True)
    for name, records in {"story": [{"text": text} for text in story], "chats": chats}.items():
        Path(f"raw/{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    for split, count in {"train": 60, "val": 12}.items():
        np.save(f"raw/tokens/{split}.npy", np.array(list(sentences(count).encode()), np.uint16))

    generator = np.random.default_rng(0)
    for number in range(3):
        coarse = generator.integers(8, size=(40 + 5 * number, 2))
        np.save(f"raw/pairs/coarse/song-{number}.npy", coarse)
        np.save(
            f"raw/pairs/fine/song-{number}.npy", np.repeat(coarse[:, [0, 1, 0]] + np.arange(3), 2, axis=0)
        )
        periods, volumes = generator.choice([40, 48, 60, 80], 9), generator.uniform(0.1, 0.6, 9)
        notes = [  # whole periods, which compress well
            np.resize(volume * np.sin(2 * np.pi * np.arange(period) / period), 6000)
            for period, volume in zip(periods, volumes, strict=True)
        ]
        with wave.open(f"raw/songs/song-{number}.wav", "wb") as song:
            song.setparams((1, 2, 24_000, 0, "NONE", ""))
            song.writeframes((np.concatenate(notes) * 32767).astype("<i2").tobytes())
    return story


def write_llama(texts):
    """Write a Llama with random weights and a chat template, as transformers stores it."""
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator(texts, 290, special_tokens=["<|end|>", "<|start|>"], show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(bpe.to_str()), eos_token="<|end|>"
    )
    tokenizer.chat_template = (
        "{% for turn in messages %}<|start|>{{ turn.role }}\n{{ turn.content }}<|end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
    )
    tokenizer.save_pretrained("llama")
    torch.manual_seed(0)
    shape = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=8,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=64,
        tie_word_embeddings=True,
        initializer_range=0.3,
        bos_token_id=None,
        eos_token_id=0,
    )
    transformers.LlamaForCausalLM(shape).save_pretrained("llama")


def small_codecs():
    """Inside, `mel` is fitted with few codes and bands. The usual one takes megabytes, in the same format."""
    fit = MelCodec.fit

    def fit_small(clips, settings=None):
        return fit(clips, dataclasses.replace(settings or MelSettings(codebook_size=16), bands=8))

    return mock.patch.object(MelCodec, "fit", fit_small)


def ctrl_c(folder_name, step):
    """Inside, Ctrl-C comes once the run in a folder of this name has logged `step`."""
    log = Journal.metrics

    def log_and_interrupt(journal, values):
        log(journal, values)
        if journal.folder.name == folder_name and values["step"] == step:
            signal.raise_signal(signal.SIGINT)

    return mock.patch.object(Journal, "metrics", log_and_interrupt)


def record_run(name):
    """Record the run unbroken, and then store it stopped half-way."""
    run = Path("runs", name)
    raytrainer.train(config_of(name))
    found = {"curves": curves(run), "samples": support.samples(run)}
    if name in support.CONFIGS_ONLY:
        found["generated"] = generated(run)
        shutil.copy(run / "config.yaml", f"configs/{name}.yaml")
        shutil.rmtree(run)
        return found
    shutil.rmtree(run)
    with ctrl_c(name, 4 if name != "guarded" else 6):  # by step 6, Grokfast has state
        status = dataclasses.asdict(raytrainer.train(config_of(name)))
    assert status["state"] == "stopped"
    del status["dir"]
    return found | {"status": status, "scores": evaluate(run), "generated": generated(run)}


def record_sweep():
    found = {"ranking": support.ranking(raytrainer.tune(config_of("sweep")))}
    found["curves"] = {trial["name"]: curves(f"runs/sweep/{trial['name']}") for trial in found["ranking"]}
    second = sorted(found["curves"])[1]
    shutil.rmtree("runs/sweep")
    with ctrl_c(second, 4):
        half = raytrainer.tune(config_of("sweep"))
    assert sorted(trial.state for trial in half.trials) == ["finished", "waiting"]
    return found | {"scores": evaluate("runs/sweep", "raw/story.jsonl")}


def record_results():
    write_llama(write_raw_data())
    with small_codecs():
        for name, (source, options) in support.DATA.items():
            raytrainer.prepare(source, f"data/{name}", workers=0, **options)
    Path("configs").mkdir()
    runs = {name: record_run(name) for name in support.STOPPED_RUNS | support.CONFIGS_ONLY}
    data = {}
    for name, run in {
        "bytes": "text",
        "bpe": "classic",
        "pairs": "fine",
        "audio_pairs": "fine_audio",
    }.items():
        data[name] = {"model": f"runs/{run}"}
    data |= {name: {"model": f"runs/{name}"} for name in ("chat", "music")}
    for name, entry in data.items():
        entry["scores"] = evaluate(entry["model"], f"data/{name}", windows=0)
    exports = {}
    for run, form, scored_on in [
        ("text", "raytrainer", "data/bytes"),
        ("music", "raytrainer", "data/music"),
        ("text", "hf", "data/bytes"),
        ("classic", "hf", "data/bpe"),
        ("finetune", "hf", "raw/story.jsonl"),
    ]:
        out = f"exports/{run}-{form}"
        raytrainer.export(f"runs/{run}", out, form)
        exports[out] = {"data": scored_on, "scores": evaluate(out, scored_on), "generated": generated(out)}

    writer, player = raytrainer.load("runs/wave", "cpu"), raytrainer.load("runs/music", "cpu")
    texts = {
        name: writer.generate("The cat", **{"max_tokens": 30} | options)
        for name, options in support.TEXT_OPTIONS.items()
    }
    codes = {
        name: support.flat_codes(player.generate_sound(**o)) for name, o in support.SOUND_OPTIONS.items()
    }
    assert len(set(texts.values())) == len(texts) and len(set(codes.values())) == len(codes)
    trip = raytrainer.round_trip("raw/songs/song-0.wav", "data/music", "cpu")
    return {
        "programs": {
            path.name: hashlib.sha256(path.read_bytes()).hexdigest()
            for path in sorted(support.PROGRAMS.glob("*.py"))
        },
        "data": data,
        "runs": runs,
        "exports": exports,
        "sweep": record_sweep(),
        "texts": texts,
        "codes": codes,
        "round_trip_db": float(trip.error_db),
    }


def record_http():
    with TestClient(create_app(Service(ServeSettings("runs/finetune_chat"), "one"))) as client:
        asked = {"max_tokens": 12, "seed": 1}
        text = client.post("/v1/completions", json=asked | {"prompt": "The cat"}).json()
        messages = [{"role": "user", "content": "A dog?"}]
        chat = client.post("/v1/chat/completions", json=asked | {"messages": messages}).json()
        (card,) = client.get("/v1/models").json()["data"]
        del card["created"]
        page = client.get("/metrics").text.splitlines()
        return {
            "routes": surface.http_schema(client.get("/openapi.json").json()),
            "metrics": sorted(line for line in page if line.startswith("# TYPE raytrainer_")),
            "card": card,
            "completion": {key: text[key] for key in ("object", "choices", "usage")},
            "chat": {key: chat[key] for key in ("object", "choices", "usage")},
        }


def record_surface():
    names = [f"raytrainer:{name}" for name in raytrainer.__all__] + OTHER_NAMES
    signatures, abstract = {}, {}
    for module, offered in OFFERED.items():
        for name, members in offered.items():
            names.append(path := f"{module}:{name}")
            for member in [f"{path}.{member}" for member in members.split()] or [path]:
                signatures[member] = surface.parameters(resolve_name(member))
            if members:
                abstract[path] = sorted(getattr(resolve_name(path), "__abstractmethods__", ()))
    for name in ("Linear", "Table"):  # torch's own, which may change with torch
        del signatures[f"raytrainer.model.layers:{name}.__init__"]
    commands = {name: surface.arguments(name) for name in COMMANDS}
    keys = raytrainer.Config().flat()
    for described in commands.values():
        described["takes_every_key"] = all(f"--{key}" in described["flags"] for key in keys)
        if described["takes_every_key"]:
            described["flags"] = {flag: how for flag, how in described["flags"].items() if "." not in flag}
    return {
        "names": sorted(set(names)),
        "signatures": signatures,
        "abstract_methods": abstract,
        "fields": {
            name: [field.name for field in dataclasses.fields(getattr(raytrainer, name))]
            for name in ("RunStatus", "SweepResult")
        },
        "serve_keywords": {field.name: field.default for field in dataclasses.fields(ServeSettings)[1:]},
        "commands": commands,
        "keys": {
            key: {"default": default, "words": named_values(key_types()[key])}
            for key, default in keys.items()
        },
        "presets": {name: raytrainer.load_config(name).task.name for name in preset_names()},
        "http": record_http(),
    }


def write_archive():
    with tarfile.open(support.ARCHIVE, "w:xz") as archive:
        for path in sorted(Path().rglob("*")):
            if path.is_file() and path.parts[0] != "site" and path.suffix != ".lock":
                member, content = tarfile.TarInfo(str(path)), path.read_bytes()
                assert bytes(HERE.parent.parent) not in content, path
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))


def as_json(value, depth=0):
    """JSON with short lists and mappings each on one line."""
    line = json.dumps(value)
    if not isinstance(value, dict | list) or len(line) < 240:
        return line
    indent, ends = " " * (depth + 1), "{}" if isinstance(value, dict) else "[]"
    items = value.items() if isinstance(value, dict) else ((None, item) for item in value)
    lines = [
        indent + (f"{json.dumps(key)}: " if key else "") + as_json(item, depth + 1) for key, item in items
    ]
    return ends[0] + "\n" + ",\n".join(lines) + "\n" + indent[1:] + ends[1]


def main():
    package = Path(raytrainer.__file__).parent
    if subprocess.run(["git", "diff", "--quiet", RELEASE, "--", "."], cwd=package).returncode:
        raise SystemExit(f"{package} is not the release; check out {RELEASE}")
    if HOME.exists():
        raise SystemExit(f"{HOME} exists; remove it first")
    HOME.mkdir()
    os.environ["RAYTRAINER_CACHE"] = str(HOME / "cache")
    torch.set_num_threads(1)
    with contextlib.chdir(HOME), support.installed_package(HOME / "site"):
        (HERE / "results.json").write_text(as_json(record_results()) + "\n")
        write_archive()
        (HERE / "surface.json").write_text(as_json(record_surface()) + "\n")
    shutil.rmtree(HOME)


if __name__ == "__main__":
    main()
