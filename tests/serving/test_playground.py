import base64

import pytest
from playwright.sync_api import expect

import raytrainer
from raytrainer import load
from raytrainer.tokenizers.subword import SubwordTokenizer
from raytrainer.tokenizers.text import CharTokenizer
from tests.generation.models import write_tiny
from tests.music import music_run, tagged_run, write_song
from tests.serving.servers import serving
from tests.support import wait_for

MARKUP = "<img src=x onerror=alert(1)>"


def generate(page):
    page.get_by_role("button", name="Generate").click()
    expect(page.get_by_role("button", name="Stop")).to_be_disabled()
    return page.locator("#written").text_content()


@pytest.mark.slow
def test_it_streams_the_models_text_as_text_with_no_outside_assets(page, tmp_path):
    backend = SubwordTokenizer.train([], 257).backend
    backend.add_tokens([f"{MARKUP}{number}" for number in range(300)])
    model = write_tiny(tmp_path, tokenizer=SubwordTokenizer({"tokenizer.json": backend.to_str().encode()}))
    fetched, problems = [], []
    page.on("request", lambda request: fetched.append(request.url))
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    with serving(model) as server:
        page.goto(server.url)
        expect(page.locator("#temperature")).to_have_value("0.8")
        for field, value in {"prompt": "<b>Hi</b>", "max_tokens": "20", "top_k": "9", "seed": "5"}.items():
            page.locator(f"#{field}").fill(value)
        written = generate(page)
    assert written == raytrainer.load(model).generate("<b>Hi</b>", max_tokens=20, top_k=9, seed=5)
    assert MARKUP in written and page.locator("#output img, #output b").count() == 0
    assert page.locator("#status").text_content().startswith("20 tokens · ")
    assert "tokens/s" in page.locator("#status").text_content()
    assert all(url.startswith(server.url) for url in fetched) and not problems


@pytest.mark.slow
def test_it_asks_for_the_key_holds_a_conversation_and_shows_a_refusal(page, chat_model):
    def say(text):
        page.get_by_label("Message").fill(text)
        page.get_by_label("Message").press("Enter")
        expect(page.get_by_role("button", name="Stop")).to_be_disabled()
        return page.locator("article > p").all_text_contents()

    model, turns = raytrainer.load(chat_model), [{"role": "system", "content": "there"}]
    for text in ("hello", "<b>"):
        turns.append({"role": "user", "content": text})
        turns.append({"role": "assistant", "content": model.chat(turns, max_tokens=4, temperature=0)})
    with serving(chat_model, key="secret") as server:
        page.goto(server.url)
        expect(page.get_by_role("alert")).to_contain_text("needs its API key")
        page.get_by_label("API key").fill("secret")
        page.get_by_label("API key").blur()
        page.get_by_label("System prompt").fill("there")
        page.locator("#max_tokens").fill("4")
        page.locator("#temperature").fill("0")
        say("hello")
        assert say("<b>") == say("long " * 99) == [turn["content"] for turn in turns[1:]]
        expect(page.get_by_role("alert")).to_contain_text("limit is 64")
        expect(page.get_by_label("Message")).to_have_value("long " * 99)
        page.get_by_role("button", name="New chat").click()
        assert say("hello") == [turn["content"] for turn in turns[1:3]]
        page.get_by_text("Text", exact=True).click()
        page.get_by_label("Prompt", exact=True).fill("hello")
        assert generate(page) == model.generate("hello", max_tokens=4, temperature=0)

        fetched = []
        page.on("request", lambda request: fetched.append(request.url))
        page.get_by_role("link", name="API").click()
        expect(page.get_by_text("/v1/chat/completions").first).to_be_visible()
        assert all(url.startswith(server.url) for url in fetched)


@pytest.mark.slow
def test_stop_frees_the_slot(page, tmp_path):
    sample = {"max_tokens": 10**6, "temperature": 0}
    model = write_tiny(tmp_path, tokenizer=CharTokenizer(map(chr, range(32, 500))), sample=sample)
    with serving(model, max_tokens=10**6) as server:
        page.goto(server.url)
        page.get_by_role("button", name="Generate").click()
        expect(page.locator("#written")).not_to_be_empty()
        page.get_by_role("button", name="Stop").click()
        wait_for(lambda: server.metric("sequences_total", finish="cancelled") == 1)
        expect(page.get_by_role("alert")).to_be_hidden()


@pytest.mark.slow
def test_a_sound_model_gets_an_upload_a_player_and_a_spectrogram(page, tmp_path):
    problems = []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    with serving(music_run()) as server:
        page.goto(server.url)
        expect(page.locator("#seconds")).to_have_attribute("max", "120")
        page.get_by_label("Audio prompt").set_input_files(write_song(tmp_path / "song.flac", 1))
        page.locator("#seconds").fill("0.5")
        page.get_by_role("button", name="Generate").click()
        expect(page.locator("#player")).to_have_js_property("duration", 1.5)
        expect(page.locator("#spectrogram")).to_have_js_property("naturalHeight", 256)
        page.get_by_role("button", name="Remove").click()
        page.get_by_role("button", name="Generate").click()
        expect(page.locator("#player")).to_have_js_property("duration", 0.5)
    assert not problems


@pytest.mark.slow
def test_tags_steer_alike_in_the_page_over_http_and_in_python(page):
    options = {"seconds": 0.5, "seed": 1, "guidance": 9, "match_guidance": 2}
    other, steered = (
        load(tagged_run()).generate_sound(tags=tags, **options) for tags in (["slow jazz"], ["<b>rock</b>"])
    )
    assert other.codes.tolist() != steered.codes.tolist()
    with serving(tagged_run()) as server:
        page.goto(server.url)
        with page.expect_response("**/generations") as untagged:
            page.locator("#seconds").fill("0.5")
            page.get_by_role("button", name="Generate").click()
        assert untagged.value.ok
        page.get_by_label("<b>rock</b>").check()
        for name, value in options.items():
            page.locator(f"#{name}").fill(str(value))
        with page.expect_response("**/generations") as answer:
            page.get_by_role("button", name="Generate").click()
        assert base64.b64decode(answer.value.json()["wav"]) == steered.file("sound.wav")
        error = server.http.post("/v1/audio/generations", data={"tags": "slow jazz,pop"}).json()["error"]
        assert (error["param"], "no tag 'pop'" in error["message"]) == ("tags", True)
