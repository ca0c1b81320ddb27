import numpy as np
import pytest

import raytrainer
from raytrainer import UserError
from raytrainer.audio.coarse_to_fine import arrays
from raytrainer.audio.coarse_to_fine.dataset import PairedDataset
from tests.pairs import PAIR, SHAPES, fine_of, made_up_tracks, write_folders

TRACKS = made_up_tracks()


def prepare(inputs, out, **options):
    return raytrainer.prepare(inputs, out, workers=0, **SHAPES | options)


def write_indexed(root, tracks=TRACKS):
    root.mkdir()
    for stream, parts in zip(("coarse", "fine"), zip(*tracks.values(), strict=True), strict=True):
        np.save(root / f"{stream}.npy", np.concatenate(parts).astype(np.int16))
    lines = [f"{name},{len(coarse)},{len(fine)}\n" for name, (coarse, fine) in tracks.items()]
    (root / "tracks.csv").write_text("".join(["track,coarse_frames,fine_frames\n", *lines]))
    return root


def stored_tracks(corpus, split):
    windows = PairedDataset.of(corpus, split, PAIR, frames=1000, everywhere=False)
    rows = windows.read(np.arange(len(windows)))
    return [
        [codes[codes[:, 0] >= 0].tolist() for codes in track] for track in zip(*rows.values(), strict=True)
    ]


def test_every_form_gives_the_same_whole_tracks(tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "_SHARD_CODES", 200)
    folders, indexed = write_folders(tmp_path / "a"), write_indexed(tmp_path / "b")
    forms = [folders, [folders / "coarse", folders / "fine"], indexed, sorted(indexed.glob("*.npy"))]
    corpora = [prepare(form, tmp_path / f"out-{number}") for number, form in enumerate(forms)]
    assert len({corpus.fingerprint for corpus in corpora}) == 1
    for corpus in corpora:
        train, val = stored_tracks(corpus, "train"), stored_tracks(corpus, "val")
        assert val and sorted(train + val) == sorted([c.tolist(), f.tolist()] for c, f in TRACKS.values())
    assert corpora[0].tokenizer() == PAIR and len(corpora[0].shards("train")) > 1


def test_ends_that_differ_by_rounding_are_cut_to_what_both_cover(tmp_path):
    (a, a_fine), _, (b, b_fine), _ = TRACKS.values()
    tracks = {"album/short": (a, a_fine[:-1]), "long": (b[:-1], b_fine)}
    corpus = prepare(write_folders(tmp_path / "codes", tracks), tmp_path / "out")
    stored = stored_tracks(corpus, "train") + stored_tracks(corpus, "val")
    assert sorted(stored) == sorted([c[:-1].tolist(), fine_of(c[:-1]).tolist()] for c in (a, b))


def test_a_lone_track_holds_out_its_end(tmp_path):
    coarse, fine = TRACKS["song-0"]
    corpus = prepare(write_folders(tmp_path / "codes", {"only": (coarse, fine)}), tmp_path / "out")
    assert stored_tracks(corpus, "val") == [[coarse[54:].tolist(), fine[108:].tolist()]]


COARSE, FINE = TRACKS["song-2"]


@pytest.mark.parametrize(
    ("streams", "said"),
    [
        ((COARSE.T, FINE), r"coarse stream of the track song-2 is int64 of shape \(2, 41\).*data.coarse"),
        ((COARSE, FINE.astype(float)), "fine stream of the track song-2 is float64"),
        ((COARSE, np.where(FINE == 9, 10, FINE)), r"track song-2 has the code 10 in frame \d+, codebook 2"),
        ((COARSE - 1, FINE), "track song-2 has the code -1"),
        ((COARSE, FINE[:-3]), "track song-2 has 41 coarse frames, which take 82 fine ones, not 79"),
        ((COARSE[:0], FINE[:0]), "track song-2 has no frames"),
        ((COARSE, np.array([{}])), r"song-2.npy is damaged, or is not an array"),
    ],
)
def test_a_bad_track_is_named(streams, said, tmp_path):
    with pytest.raises(UserError, match=said):
        prepare(write_folders(tmp_path / "codes", TRACKS | {"song-2": streams}), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("stream", ["coarse", "fine"])
def test_a_missing_partner_is_named(stream, tmp_path):
    (write_folders(tmp_path / "codes") / stream / "song-1.npy").unlink()
    with pytest.raises(
        UserError, match=f"the track song-1 has no {stream} stream; add .*{stream}/song-1.npy"
    ):
        prepare(tmp_path / "codes", tmp_path / "out")


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("song-2,41,82", "song-2,99,82", "coarse.npy ends before the end of the track song-2"),
        ("song-3,50,100", "song-3,50,90", "fine.npy ends after the last track, song-3"),
        ("60,120\nsong-1,3,6", "60,116\nsong-1,3,10", "track song-0 has 60 coarse frames"),
        ("song-1,3,6", "song-1,three,6", "line 3, is not a name and two counts"),
        ("track,", "name,", "give it the header track,coarse_frames,fine_frames"),
    ],
)
def test_a_bad_index_is_explained(old, new, said, tmp_path):
    index = write_indexed(tmp_path / "codes") / "tracks.csv"
    index.write_text(index.read_text().replace(old, new))
    with pytest.raises(UserError, match=said):
        prepare(index.parent, tmp_path / "out")


@pytest.mark.parametrize(("name", "said"), [("2,8", "takes CODEBOOKSxCODES"), ("mel", "is fitted on audio")])
def test_a_stream_is_a_shape_or_a_codec_that_needs_no_fitting(name, said, tmp_path):
    with pytest.raises(UserError, match=said):
        prepare(write_folders(tmp_path / "codes"), tmp_path / "out", coarse=name)


def test_the_command_knows_paired_folders_and_refuses_their_flags_for_other_data(tmp_path, capsys):
    codes = write_folders(tmp_path / "codes", {"only": (np.zeros((5, 12), int), np.zeros((20, 16), int))})
    command = ["prepare", str(codes), "--out", str(tmp_path / "out"), "--run.workers", "0"]
    assert raytrainer.main([*command, "--tokenizer", "mel", "--fine", "3x10"]) == 2
    assert raytrainer.main(command) == 0
    said = capsys.readouterr()
    assert "fine describes paired streams" in said.err
    assert "coarse 12x4096 (codec unknown), fine 16x1024" in said.out and "train fine-tiny" in said.out


def test_training_windows_start_once_at_every_frame_and_stop_at_their_track(tmp_path):
    corpus = prepare(write_folders(tmp_path / "codes"), tmp_path / "out")
    windows = PairedDataset.of(corpus, "train", PAIR, frames=4, everywhere=True)
    rows = windows.read(np.arange(len(windows)))
    read = [[codes[codes[:, 0] >= 0].tolist() for codes in pair] for pair in zip(*rows.values(), strict=True)]
    tracks = stored_tracks(corpus, "train")
    assert sorted(read) == sorted(
        [c[at : at + 4], f[2 * at : 2 * at + 8]] for c, f in tracks for at in range(len(c))
    )
    frames = [frame for coarse, _ in tracks for frame in coarse]
    assert read[2][0] + read[3][0] == frames[8:16], "neighbours in the order do not overlap"
