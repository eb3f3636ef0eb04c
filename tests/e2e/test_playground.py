"""The playground in Chromium, against a server with a key and two models."""

import json
import os
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from sayso.runtime.calibration.file import Threshold
from tests import pictures, samples
from tests.commands import program, serving
from tests.fitting.parts import file_for, fit_for

KEY = "a-key"
MARKUP = "<img src=x onerror=\"document.title='run'\"><b>$(echo 'run') \\ é"
AXE = "axe-core@4.11.0"


@pytest.fixture(scope="module")
def server(release_of, llama, open_checkpoint):
    always = Threshold(top=0, max_error=0.1, risk=0.1)
    fits = file_for(
        open_checkpoint(llama), fit_for("refund", samples.noul("The customer wants a refund."), threshold=always)
    )
    models = {"seeing": {"model": str(release_of("pplx"))}, "fitted": {"model": str(llama), "calibration": fits}}
    with serving("--models", json.dumps(models), "--no-cluster", SAYSO_API_KEYS=KEY) as server:
        yield server


def enter_key(page):
    page.get_by_label("Key").fill(KEY)
    page.get_by_label("Key").blur()
    expect(page.locator("#model option")).to_have_count(2)


@pytest.fixture
def page(browser, server):
    page, urls, faults = browser.new_page(), [], []
    page.route(f"{server.url}/**", lambda route: route.fulfill(response=route.fetch(timeout=60_000)))
    page.set_default_timeout(60_000)
    expect.set_options(timeout=30_000)
    page.on("request", lambda request: urls.append(request.url))
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
    page.goto(server.url)
    enter_key(page)
    yield page
    assert {url.removeprefix(server.url) for url in urls if not url.startswith("data:")} <= {
        "/",
        "/v1/systemone",
        "/v1/models",
    }
    assert (faults, page.title()) == ([], "Sayso playground")
    page.unroute_all(behavior="ignoreErrors")
    page.close()


def press_ask(page):
    with page.expect_response("**/v1/systemone") as asked:
        page.get_by_role("button", name="Ask", exact=True).click()
    expect(page.locator("#ask")).to_be_enabled()
    return asked.value


def test_each_example_shows_bars_the_replica_the_latency_and_the_cached_tokens(page):
    for example in page.locator("#example option:enabled").all_inner_texts():
        page.get_by_label("Example").select_option(example)
        response = press_ask(page)
        yes = next(iter(response.json()["answers"].values()))["noul"]
        assert page.locator(".share").first.inner_text() == f"{yes:.1%}"
        widths = [page.locator(name).first.bounding_box()["width"] for name in (".fill", ".track")]
        assert widths[0] / widths[1] == pytest.approx(yes, abs=0.01)
        facts = dict(zip(*(page.locator(tag).all_inner_texts() for tag in ("dt", "dd")), strict=True))
        assert (facts["Replica"], facts["Cached tokens"]) == ("local", response.headers["x-sayso-cached-tokens"])
        assert facts["Latency"].endswith(" ms")


def test_markup_stays_text_an_image_is_sent_and_the_copies_ask_the_same(page, tmp_path):
    page.get_by_label("State", exact=True).fill(f"{MARKUP}\nJSON\n")
    card = page.locator(".question").nth(1)
    card.get_by_label("Name").fill(MARKUP)
    card.get_by_label("Options").fill(f"{MARKUP}\n2: second\n1\n__proto__")
    pictures.shape().save(tmp_path / "shape.png")
    page.locator("#file").set_input_files(tmp_path / "shape.png")
    expect(page.locator("#images img")).to_have_count(1)
    response = press_ask(page)
    sent = json.loads(response.request.post_data)
    assert (sent["state"], len(sent["images"])) == (f"{MARKUP}\nJSON\n", 1)
    assert list(sent["questions"][MARKUP]["criteria"]) == [MARKUP, "2", "1", "__proto__"]
    assert set(page.locator(".answer").nth(1).locator(".label").all_inner_texts()) == {MARKUP, "2", "1", "__proto__"}

    for name, interpreter in (("curl", "bash"), ("Python", sys.executable)):
        page.get_by_role("button", name=f"Copy as {name}").click()
        snippet = page.locator("#snippet").text_content()
        env = os.environ | {"TYPESAFE_API_KEY": KEY, "no_proxy": "127.0.0.1"}
        done = subprocess.run([interpreter], input=snippet, env=env, capture_output=True, text=True)
        assert json.loads(done.stdout) == response.json() and KEY not in snippet
    assert page.locator("b, section img, pre img").count() == 0


def form_of(page):
    return page.evaluate(
        "[...document.querySelectorAll('form :is(input, textarea, select, img)')].map(e => e.value ?? e.src)"
    )


def test_work_survives_a_reload_an_example_and_a_removal(page, tmp_path):
    page.locator("#state").fill("My own ticket.")
    page.locator(".criteria").nth(1).fill("one\ntwo")
    page.get_by_label("Model").select_option("fitted")
    pictures.shape().save(tmp_path / "shape.png")
    page.locator("#file").set_input_files(tmp_path / "shape.png")
    expect(page.locator("#images img")).to_have_count(1)
    mine = form_of(page)
    page.reload()
    assert form_of(page) == mine and KEY not in page.evaluate("JSON.stringify([sessionStorage, localStorage])")
    assert page.evaluate("JSON.parse(writeBody(readQuestions())).model") == "fitted"
    enter_key(page)
    expect(page.get_by_label("Model")).to_have_value("fitted")

    for example in (2, 3):
        page.get_by_label("Example").select_option(index=example)
    page.locator("#state").fill("A second try.")
    second = form_of(page)
    page.reload()
    page.get_by_role("button", name="Remove").click()
    for earlier in (second, mine):
        page.get_by_role("button", name="Bring back").click()
        assert form_of(page) == earlier


def test_an_edit_marks_the_answers_and_the_copy_and_the_next_answer_shows_its_move(page):
    before = press_ask(page).json()["answers"]["refund"]["noul"]
    page.get_by_role("button", name="Copy as curl").click()
    expect(page.locator("#stale")).to_be_hidden()
    page.locator(".instructions").first.fill("Is it raining?")
    expect(page.locator("#stale")).to_be_visible()
    expect(page.locator("#copied")).to_have_text("The copy is out of date.")
    after = press_ask(page).json()["answers"]["refund"]["noul"]
    expect(page.locator("#stale")).to_be_hidden()
    moves = [card.locator(".move").first.inner_text() for card in page.locator(".answer").all()]
    assert float(moves[0].replace("\u2212", "-")) == pytest.approx(100 * (after - before), abs=0.051)
    assert moves[1:] == ["same", "same"]


def test_a_wide_choice_folds_away_and_a_score_is_explained(page):
    page.locator(".criteria").nth(1).fill("\n".join(samples.choice(40)["criteria"]))
    answers = press_ask(page).json()["answers"]
    p, card = answers["topic"]["probabilities"], page.locator(".answer").nth(1)
    assert card.locator(".label:visible").all_inner_texts() == sorted(p, key=p.get, reverse=True)[:5]
    card.get_by_text("35 more options").click()
    expect(card.locator(".label:visible")).to_have_count(40)
    meaning = (
        f"{answers['mood']['score']:.2f} is the average level, weighted by probability, on a scale from 0 (happy) to 2"
    )
    expect(page.locator(".answer").nth(2)).to_contain_text(meaning)


def test_another_model_can_be_picked_and_its_fit_is_shown(page):
    page.get_by_label("Model").select_option("fitted")
    assert press_ask(page).json()["model"] == "fitted"
    expect(page.locator(".answer").first).to_contain_text(
        "The fit question:refund gave this answer. It may be acted on."
    )
    expect(page.locator(".answer").last).to_contain_text("No fit applies")


@pytest.mark.parametrize(
    ("field", "text", "words"),
    [
        (".criteria >> nth=1", "", "Write the options, one on each line."),
        (".criteria >> nth=1", "a\na: again", "The option “a” is listed twice."),
        (".criteria >> nth=1", "\n".join(map(str, range(256))), "There can be 1 to 255 options per choice"),
        (".criteria >> nth=2", "only", "Write 2 to 10 levels"),
        (".name >> nth=2", "refund", "An earlier question has this name."),
        (".instructions >> nth=0", "Reworded.", "was fitted with other instructions"),
        ("#state", "word " * 20_000, "maximum context length"),
        (".instructions >> nth=1", "word " * 20_000, "maximum context length"),
        ("#key", "", "This server needs a key."),
        ("#key", "wrong", "The server refused this key."),
    ],
    ids=lambda value: value[:24],
)
def test_on_a_phone_a_mistake_stands_at_its_field_and_takes_the_focus(page, field, text, words):
    page.set_viewport_size({"width": 360, "height": 640})
    page.get_by_label("Model").select_option("fitted")
    page.locator(field).fill(text)
    page.locator("#ask").click()
    expect(page.get_by_role("alert")).to_contain_text(words)
    expect(page.get_by_role("alert")).to_be_in_viewport()
    expect(page.locator(field)).to_be_focused()
    expect(page.locator(field)).to_be_in_viewport()
    expect(page.locator(field)).to_have_accessible_description(page.get_by_role("alert").inner_text())


def test_the_keyboard_alone_asks_and_cancels(page):
    held = []
    page.route("**/v1/systemone", lambda route: held.append(route), times=2)
    while not page.evaluate("document.activeElement.id == 'ask'"):
        page.keyboard.press("Tab")
    for key in ("Enter", "Escape"):
        page.keyboard.press("Enter")
        expect(page.get_by_role("button", name="Cancel")).to_be_focused()
        with page.expect_event("requestfailed"):
            page.keyboard.press(key)
        expect(page.locator("#progress")).to_have_text("Cancelled.")
        expect(page.locator("#ask")).to_be_focused()
    page.locator("#state").press("Control+Enter")
    expect(page.locator(".answer")).to_have_count(3)


def test_axe_finds_no_fault_at_any_width_in_either_scheme(page, tmp_path):
    install = [
        program("npm"),
        "install",
        "--silent",
        "--no-audit",
        "--no-fund",
        "--ignore-scripts",
        "--prefix",
        tmp_path,
    ]
    subprocess.run([*install, AXE], check=True)
    page.evaluate((tmp_path / "node_modules/axe-core/axe.min.js").read_text())
    page.locator(".criteria").nth(1).fill("\n".join([*samples.choice(12)["criteria"], "w" * 90]))
    press_ask(page), press_ask(page)
    page.locator("#state").fill("{")
    page.get_by_role("button", name="Copy as curl").click()
    page.get_by_label("JSON").check()
    page.locator("#ask").click()
    expect(page.get_by_role("alert")).to_contain_text("The state is not valid JSON")
    for width, scheme in ((1280, "light"), (320, "dark")):
        page.set_viewport_size({"width": width, "height": 700})
        page.emulate_media(color_scheme=scheme)
        found = page.evaluate("axe.run()")
        assert [(each["id"], each["nodes"][0]["html"]) for each in found["violations"]] == [] and found["passes"]
        assert page.evaluate("document.documentElement.scrollWidth") <= width
