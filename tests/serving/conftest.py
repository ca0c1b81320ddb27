import pytest

from tests.generation.models import write_tiny
from tests.serving.servers import chat_tokenizer, serving


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("chat"), tokenizer=chat_tokenizer(), context=64, step=7)


@pytest.fixture(scope="module")
def server(chat_model):
    with serving(chat_model, max_body_bytes=20_000, max_tokens=100) as running:
        yield running
