import base64
import io

import numpy as np
import pytest

import raytrainer
from raytrainer.audio.io import Upload, audio_bytes, probe
from tests.music import melody, music_run, write_song
from tests.serving.servers import serving
from tests.support import wait_for

ROUTE = "/v1/audio/generations"


@pytest.fixture(scope="module")
def music():
    limits = {
        "max_body_bytes": 1000,
        "max_upload_bytes": 100_000,
        "max_prompt_seconds": 2,
        "max_seconds": 0.25,
    }
    with serving(music_run(), **limits) as running:
        yield running


def post(server, upload=None, **fields):
    return server.http.post(ROUTE, data=fields, files=upload and {"prompt_audio": ("song", upload)})


@pytest.mark.slow
def test_the_route_gives_what_the_library_gives(music, tmp_path):
    song = write_song(tmp_path / "song.wav", 1)
    expected = raytrainer.load(music_run()).generate_sound(song, seconds=0.2, seed=3, top_k=50)
    for kind, media_type in {
        "wav": "audio/wav",
        "mp3": "audio/mpeg",
        "npy": "application/octet-stream",
    }.items():
        response = post(music, song.read_bytes(), seconds=0.2, seed=3, top_k=50, response_format=kind)
        assert (response.status_code, response.headers["content-type"]) == (200, media_type)
        assert response.content == expected.file(f"sound.{kind}")


def test_with_no_length_given_the_limit_still_holds(music):
    reply = post(music, response_format="json").raise_for_status().json()
    assert reply["seconds"] == probe(Upload(base64.b64decode(reply["wav"]))).seconds == 0.25
    assert base64.b64decode(reply["spectrogram"]).startswith(b"\x89PNG")
    assert music.http.post(ROUTE).content.startswith(b"RIFF")
    wait_for(lambda: music.metric("running_sequences") == 0)


def codes_file(groups):
    content = io.BytesIO()
    np.save(content, np.zeros((groups, 7), np.int16))
    return content.getvalue()


@pytest.mark.parametrize(
    ("upload", "fields", "status", "message"),
    [
        (None, {"seconds": 0.3}, 400, "above this server's limit of 0.25"),
        (None, {"seconds": "nan"}, 400, "seconds"),
        (None, {"response_format": "aiff"}, 400, "response_format"),
        (None, {"prompt": "la"}, 400, "prompt is not supported"),
        (None, {"model": "other"}, 404, "not 'other'"),
        (lambda: b"not a song", {}, 400, "prompt_audio is damaged"),
        (lambda: audio_bytes(np.zeros(240_000), 24_000, "a.flac"), {}, 400, "longer than 2 seconds"),
        (lambda: codes_file(30), {}, 400, "longer than 2 seconds"),
        (lambda: audio_bytes(melody(2.2), 24_000), {}, 413, "limit of 100000 bytes"),
    ],
)
def test_refusals_say_why(music, upload, fields, status, message):
    response = post(music, upload and upload(), **fields)
    assert response.status_code == status
    assert message in response.json()["error"]["message"]


@pytest.mark.slow
def test_each_kind_of_request_is_sent_to_its_own_route(music, server):
    assert "use /v1/completions" in post(server).json()["error"]["message"]
    assert "use /v1/audio/generations" in music.complete(prompt="la").json()["error"]["message"]
    assert "form fields" in music.http.post(ROUTE, json={"seconds": 0.1}).json()["error"]["message"]
    assert music.complete(prompt="la" * 1000).status_code == 413


def test_a_model_without_tags_refuses_them(music):
    for field, value in {"tags": "rock", "guidance": 2, "match_guidance": 2}.items():
        assert post(music, **{field: value}).json()["error"]["param"] == field
