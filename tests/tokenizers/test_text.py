import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raytrainer import UserError
from raytrainer.tokenizers.registry import pack_tokenizer, unpack_tokenizer
from raytrainer.tokenizers.subword import END_OF_TEXT, SubwordTokenizer
from raytrainer.tokenizers.text import ByteTokenizer, CharTokenizer
from tests.support import made_up_text

BPE = SubwordTokenizer.train([made_up_text(5000)], 300)


@given(st.text(min_size=1))
def test_any_text_survives_each_tokenizer_and_its_storage(text):
    for made in (ByteTokenizer(), CharTokenizer(text), BPE):
        entry, files = pack_tokenizer(made)
        tokenizer = unpack_tokenizer(entry, files.__getitem__)
        assert tokenizer.fingerprint() == made.fingerprint()
        assert tokenizer.decode(made.encode(text)) == text


def test_bpe_shortens_the_text_it_learned_from():
    text = made_up_text(1000, seed=1)
    assert BPE.vocab_size == 300
    assert len(BPE.encode(text)) < 0.6 * len(text)


def test_text_that_spells_the_end_token_stays_text_also_in_another_process():
    assert BPE.end_of_text not in pickle.loads(pickle.dumps(BPE)).encode(f"a{END_OF_TEXT}b")


def test_an_unknown_character_is_named():
    with pytest.raises(UserError, match="no id for 'z'"):
        CharTokenizer("abc").encode("az")


def test_a_stored_kind_cannot_name_code():
    with pytest.raises(UserError, match="is unknown"):
        unpack_tokenizer({"kind": "os:system", "files": []}, bytes)
