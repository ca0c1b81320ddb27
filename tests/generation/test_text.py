from hypothesis import given
from hypothesis import strategies as st

from raytrainer.generation.request import TextRequest
from raytrainer.generation.sampling import Sampler
from raytrainer.tasks.base import Prompt
from raytrainer.tokenizers.text import ByteTokenizer


def stream(content, stop=()):
    job, chunks = TextRequest(ByteTokenizer(), Prompt([0], 999), Sampler(), stop=stop), []
    for token in content:
        if not job.finish:
            job.append(token)
            chunks.append(job.take_text())
    job.end("length")
    return [chunk for chunk in [*chunks, job.take_text()] if chunk], job.finish


def test_no_character_is_cut_between_chunks():
    assert stream("aé€🎵".encode()) == (["a", "é", "€", "🎵"], "length")


def test_what_may_begin_a_stop_string_is_held_back_until_it_does_not():
    assert stream(b"a<b<e>c", ["<e>"]) == (["a", "<b"], "stop")
    assert stream(b"a<e", ["<e>"]) == (["a", "<e"], "length")


@given(st.binary(max_size=20))
def test_chunks_add_up_to_the_decoded_whole(content):
    assert "".join(stream(content)[0]) == content.decode(errors="replace")


@given(st.text("abé", max_size=20), st.text("abé", min_size=1, max_size=4))
def test_text_ends_before_the_first_stop(text, stop):
    chunks, finish = stream(text.encode(), [stop])
    assert ("".join(chunks), finish) == (text.split(stop)[0], "stop" if stop in text else "length")
