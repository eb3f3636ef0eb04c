"""The playground in Chromium, against a server with a key, and against a cluster with a cascade."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager

import numpy
import pytest
from playwright.sync_api import expect

from sayso.runtime.calibration.file import Threshold
from sayso.runtime.calibration.gate import Gate
from tests import pictures, samples
from tests.commands import program, serving
from tests.fitting.parts import file_for, fit_for

KEY = "a-key"
MARKUP = "<img src=x onerror=\"document.title='run'\"><b>$(echo 'run') \\ é"
AXE = "axe-core@4.11.0"
REFUND = samples.noul("The customer wants a refund.")
TEAM = {"type": "choice", "instructions": MARKUP, "criteria": dict.fromkeys(["Bills: due date", MARKUP, "2", "1"])}
STARS = {"type": "score", "instructions": {"rate": "the review"}, "criteria": ["1 star", "2 stars", "3 stars"]}
ALWAYS, NEVER = (Threshold(top=top, max_error=0.1, risk=0.1) for top in (0, 1))
# The tiny Llama's states have so many features.
FEATURES = 256


@pytest.fixture(scope="module")
def fits(llama, open_checkpoint):
    """The first is acted on, the second is never sure enough, and the third finds every state unfamiliar."""
    shut = Gate.around(numpy.eye(1, FEATURES), cut=1)
    return file_for(
        open_checkpoint(llama),
        fit_for("refund", REFUND, threshold=ALWAYS),
        fit_for("stars", STARS, threshold=NEVER),
        fit_for("team", TEAM, FEATURES, threshold=ALWAYS, gate=shut),
    )


@pytest.fixture(scope="module")
def server(release_of, llama, fits, tmp_path_factory):
    models = {"seeing": {"model": str(release_of("pplx"))}, "fitted": {"model": str(llama), "calibration": fits}}
    (keys := tmp_path_factory.mktemp("keys") / "keys").write_text(f"{KEY}\nnarrow models=fitted\n")
    with serving("--models", json.dumps(models), "--no-cluster", "--api-keys-file", keys) as server:
        server.key = KEY
        yield server


def enter_key(page):
    with page.expect_response("**/v1/questions?*"):
        page.get_by_label("Key").fill(KEY)
        page.get_by_label("Key").blur()
    expect(page.locator("#model option")).to_have_count(2)


@contextmanager
def opened(browser, server):
    page, urls, faults = browser.new_page(), [], []
    page.route(f"{server.url}/**", lambda route: route.fulfill(response=route.fetch(timeout=60_000)))
    page.set_default_timeout(60_000)
    expect.set_options(timeout=30_000)
    page.on("request", lambda request: urls.append(request.url))
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
    page.goto(server.url)
    yield page
    assert {url.removeprefix(server.url).partition("?")[0] for url in urls if not url.startswith("data:")} <= {
        "/",
        "/v1/systemone",
        "/v1/models",
        "/v1/questions",
    }
    assert (faults, page.title()) == ([], "Sayso playground")
    page.unroute_all(behavior="ignoreErrors")
    page.close()


@pytest.fixture
def page(browser, server):
    with opened(browser, server) as page:
        enter_key(page)
        yield page


def requests_to_decide(page):
    """Returns a list that grows by each request's body."""
    bodies = []
    page.on("request", lambda request: request.method == "POST" and bodies.append(request.post_data_json))
    return bodies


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
    card.get_by_label("Options").fill(f"{MARKUP}\n2\n\nBills: due date\n1\n__proto__")
    card.get_by_label("Descriptions").fill("\nsecond: of two\n\n\nfirst")
    pictures.shape().save(tmp_path / "shape.png")
    page.locator("#file").set_input_files(tmp_path / "shape.png")
    expect(page.locator("#images img")).to_have_count(1)
    response = press_ask(page)
    sent = json.loads(response.request.post_data)
    assert (sent["state"], len(sent["images"])) == (f"{MARKUP}\nJSON\n", 1)
    options = {MARKUP: None, "2": "second: of two", "Bills: due date": None, "1": "first", "__proto__": None}
    assert list(sent["questions"][MARKUP]["criteria"].items()) == list(options.items())
    assert set(page.locator(".answer").nth(1).locator(".label").all_inner_texts()) == set(options)

    for name, interpreter in (("curl", "bash"), ("Python", sys.executable)):
        page.get_by_role("button", name=f"Copy as {name}").click()
        snippet = page.locator("#snippet").text_content()
        env = os.environ | {"TYPESAFE_API_KEY": KEY, "no_proxy": "127.0.0.1"}
        done = subprocess.run([interpreter], input=snippet, env=env, capture_output=True, text=True)
        assert json.loads(done.stdout) == response.json() and KEY not in snippet
    assert page.locator("b, section img, pre img").count() == 0


def test_a_set_shows_each_options_own_probability(page):
    card = page.locator(".question").nth(1)
    card.locator(".type").select_option("set")
    card.get_by_label("Options").fill("\n".join(options := [MARKUP, *"abcdefghijk"]))
    answer, shown = list(press_ask(page).json()["answers"].values())[1], page.locator(".answer").nth(1)
    assert (answer["type"], list(answer["probabilities"])) == ("set", options)
    assert shown.locator(".verdict").text_content() == (", ".join(answer["set"]) or "(none)")
    bars = zip(*(shown.locator(name).all_text_contents() for name in (".label", ".share")), strict=True)
    assert dict(bars) == {option: f"{p:.1%}" for option, p in answer["probabilities"].items()}


def form_of(page):
    return page.evaluate(
        "[...document.querySelectorAll('form :is(input, textarea, .type, img)')].map(e => e.value ?? e.src)"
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
    page.get_by_role("button", name="Remove damaged").click()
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


def test_a_wide_choice_folds_away_and_answers_have_their_questions_text_and_their_levels_names(page):
    page.locator(".criteria").nth(1).fill("\n".join(samples.choice(40)["criteria"]))
    answers = press_ask(page).json()["answers"]
    p, card = answers["topic"]["probabilities"], page.locator(".answer").nth(1)
    assert card.locator(".label:visible").all_inner_texts() == sorted(p, key=p.get, reverse=True)[:5]
    card.get_by_text("35 more options").click()
    expect(card.locator(".label:visible")).to_have_count(40)
    mood, levels = page.locator(".answer").nth(2), ["happy", "calm", "angry"]
    assert mood.locator(".label").all_inner_texts() == levels
    expect(mood.locator(".verdict")).to_have_text(levels[numpy.argmax(list(answers["mood"]["probabilities"].values()))])
    expect(mood).to_contain_text(f"The score is {answers['mood']['score']:.2f}: the average level")
    assert page.get_by_role("heading", level=3).all_inner_texts() == [REFUND["instructions"], "topic", "mood"]


def test_another_model_can_be_picked_and_its_fit_is_shown(page):
    page.get_by_label("Model").select_option("fitted")
    result = press_ask(page).json()
    assert result["model"] == "fitted"
    origin = f"The fit question:refund ({result['answers']['refund']['x_fit_id']}) gave this answer."
    expect(page.locator(".answer").first).to_contain_text(f"It may be acted on.{origin}")
    expect(page.locator(".answer").last).to_contain_text("No fit applies")


def test_saved_questions_are_picked_and_asked_by_name_and_a_referral_says_why(page):
    expect(page.get_by_label("Saved questions")).to_be_hidden()
    page.get_by_label("Model").select_option("fitted")
    for name in ("team", "stars", "refund"):
        page.get_by_label("Saved questions").select_option(name)
        page.get_by_role("button", name="Add this saved question").click()
    card = page.get_by_role("group", name="Question team")
    card.get_by_text("4 options").click()
    assert sorted(card.get_by_role("listitem").all_inner_texts()) == sorted(TEAM["criteria"])
    page.reload()
    enter_key(page)
    response = press_ask(page)
    by_name = list(response.request.post_data_json["questions"].items())[3:]
    assert by_name == [("team", "team"), ("stars", "stars"), ("refund 2", "refund")]
    team, stars, refund = page.locator(".answer").all()[3:]
    expect(team.get_by_role("heading")).to_have_text(MARKUP)
    expect(team.locator(".verdict")).to_have_text(response.json()["answers"]["team"]["choice"])
    expect(team).to_contain_text("Refer it to a person: the state is unfamiliar.")
    assert stars.locator(".label").all_inner_texts() == STARS["criteria"]
    expect(stars).to_contain_text("Refer it to a person: the model is unsure.")
    expect(refund).to_contain_text("It may be acted on.")
    assert page.locator("b, main img").count() == 0

    page.get_by_label("Model").select_option("seeing")
    assert press_ask(page).status == 422
    expect(card.get_by_label("Name")).to_be_focused()


def test_enter_in_the_key_field_asks_once_and_an_untouched_form_takes_the_saved_questions(browser, server):
    with opened(browser, server) as page:
        sent = requests_to_decide(page)
        page.get_by_label("Key").fill("narrow")
        page.keyboard.press("Enter")
        expect(page.locator(".answer")).to_have_count(3)
        [body] = sent
        assert (body["model"], body["questions"]) == ("fitted", {name: name for name in ("refund", "stars", "team")})


def test_the_answer_about_an_image_is_the_servers_and_a_model_that_cannot_see_says_so(page, server):
    page.get_by_label("Example").select_option("A picture (add one)")
    blind = press_ask(page)
    picture = pictures.shape()
    page.locator("#file").set_input_files({"name": "a.png", "mimeType": "image/png", "buffer": pictures.file(picture)})
    expect(page.locator("#stale")).to_be_visible()
    seen = press_ask(page).json()["answers"]["damaged"]["noul"]
    direct = server.post("/v1/systemone", **blind.request.post_data_json, images=[pictures.data_url(picture)])
    assert seen == pytest.approx(direct.json()["answers"]["damaged"]["noul"], abs=1e-5)
    assert seen != pytest.approx(blind.json()["answers"]["damaged"]["noul"], abs=1e-4)
    expect(page.locator(".share").first).to_have_text(f"{seen:.1%}")
    page.get_by_label("Model").select_option("fitted")
    assert press_ask(page).status == 400
    expect(page.locator("#add-image")).to_have_accessible_description(page.get_by_role("alert").inner_text())


def test_a_new_question_has_no_history_from_a_removed_one_of_its_name(page):
    press_ask(page)
    page.get_by_role("button", name="Remove refund").click()
    page.get_by_role("button", name="Add a question").click()
    page.keyboard.insert_text("It is raining.")
    page.locator(".name").last.fill("refund")
    press_ask(page)
    assert [card.locator(".move, .was").count() for card in page.locator(".answer").all()] == [3, 3, 0]


@pytest.mark.parametrize("size", [{"width": 1280, "height": 900}, {"width": 360, "height": 500}], ids=["wide", "phone"])
def test_a_double_press_on_remove_removes_one_question_and_adds_none(page, size):
    page.set_viewport_size(size)
    names = "[...document.querySelectorAll('.name')].map(field => field.value)"
    page.get_by_role("button", name="Remove refund").dblclick()
    assert page.evaluate(names) == ["topic", "mood"]
    page.get_by_role("button", name="Remove mood").dblclick()
    assert page.evaluate(names) == ["topic"]
    page.get_by_role("button", name="Remove topic").press("Space")
    page.keyboard.press("Space")
    assert page.evaluate(names) == []


@pytest.mark.parametrize(
    ("field", "text", "words"),
    [
        (".criteria >> nth=1", "", "Write the options, one on each line."),
        (".criteria >> nth=1", "a\n a", "“a” is listed twice."),
        (".descriptions >> nth=1", "\n\n\nstray", "“stray” describes no option."),
        (".instructions >> nth=0", " ", "What should be decided?"),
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


def test_the_keyboard_alone_asks_once_and_cancels(page):
    sent = requests_to_decide(page)
    page.route("**/v1/systemone", lambda route: None, times=2)
    while not page.evaluate("document.activeElement.id == 'ask'"):
        page.keyboard.press("Tab")
    for count, keys in enumerate((["Tab", "Enter"], ["Escape"]), 1):
        with page.expect_request("**/v1/systemone"):
            for key in ("Shift", "Enter", "Enter", "Space"):
                page.keyboard.press(key)
        expect(page.locator("#ask")).to_be_focused()
        expect(page.locator("#progress")).to_have_text("Deciding…")
        with page.expect_event("requestfailed"):
            for key in keys:
                page.keyboard.press(key)
        expect(page.locator("#progress")).to_have_text("Cancelled.")
        expect(page.locator("#ask")).to_be_focused()
        assert len(sent) == count
    page.locator("#state").press("Control+Enter")
    expect(page.locator(".answer")).to_have_count(3)


def test_a_double_press_on_ask_asks_once_even_if_the_answer_comes_between_its_halves(page):
    sent, keyboard, now = requests_to_decide(page), page.context.new_cdp_session(page), time.time()

    def enter(after):
        key = {"key": "Enter", "text": "\r", "windowsVirtualKeyCode": 13, "timestamp": now + after}
        keyboard.send("Input.dispatchKeyEvent", {"type": "keyDown", **key})
        expect(page.locator("#ask")).to_be_enabled()

    press_ask(page)
    page.mouse.down(click_count=2), page.mouse.up(click_count=2)
    for after, count in ((0, 2), (0.2, 2), (2, 3)):
        enter(after)
        assert len(sent) == count


def test_an_answer_from_a_newer_fit_has_that_fits_text(page):
    def as_it_was(route):
        old = [each | {"fit_id": "old", "instructions": "Old text."} for each in route.fetch().json()["questions"]]
        route.fulfill(json={"questions": old})

    page.route("**/v1/questions?*", as_it_was, times=1)
    page.get_by_label("Model").select_option("fitted")
    page.get_by_label("Example").select_option("The saved questions")
    expect(page.get_by_text("Old text.")).to_have_count(3)
    press_ask(page)
    expect(page.get_by_text(REFUND["instructions"])).to_have_count(2)
    expect(page.get_by_text("Old text.")).to_have_count(0)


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
    page.get_by_label("Model").select_option("fitted")
    page.get_by_label("Saved questions").select_option("team")
    page.get_by_role("button", name="Add this saved question").click()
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


@pytest.mark.long
def test_on_a_cluster_a_cascade_names_who_answered_and_a_model_that_is_down_says_so(browser, llama, fits, tmp_path):
    models = {"small": {"model": str(llama), "calibration": fits}, "large": {"model": str(llama)}}
    models["broken"] = {"model": "./nowhere"}
    (routes := tmp_path / "routes.yaml").write_text("steps: {cascade: [small, large]}")
    flags = "--models", json.dumps(models), "--routes-file", routes, "--engine", "transformers", "--cluster"
    with serving(*flags) as server, opened(browser, server) as page:
        expect(page.get_by_label("Example")).to_have_value("The saved questions")
        page.get_by_label("Model").select_option("steps")
        answers = press_ask(page).json()["answers"]
        assert {name: answer["x_model"] for name, answer in answers.items()} == {
            "refund": "small",
            "stars": "large",
            "team": "large",
        }
        for card, answer in zip(page.locator(".answer").all(), answers.values(), strict=True):
            expect(card).to_contain_text(f"The model {answer['x_model']} answered.")

        page.get_by_label("Model").select_option(label="broken (unavailable)")
        refused = press_ask(page)
        assert refused.status == 503
        expect(page.get_by_role("alert")).to_have_text(refused.json()["detail"]["message"])
        expect(page.locator("#stale")).to_be_visible()

        page.get_by_label("Model").select_option("small")
        replica = press_ask(page).headers["x-sayso-replica"]
        assert replica != "local" and replica in page.locator("dd").all_inner_texts()
        expect(page.get_by_role("alert")).to_have_count(0)
