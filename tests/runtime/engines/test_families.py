"""Both engines against the oracle, on a release of each family beyond JADE."""

from dataclasses import dataclass

import pytest
from PIL import Image

from sayso import Decider
from tests import families, pictures, samples
from tests.family_oracles import QWEN_IMAGE, Readout, VisionChat
from tests.oracle import BFLOAT16, FLOAT32, agrees, assert_agrees, distance

LONG = [pytest.mark.long]
WITH_IMAGES = pytest.mark.only("jev|pplx|d3")
STATE = samples.words(200, "family")
RED, BLUE = pictures.shape("circle", "red"), Image.new("RGB", (320, 256), "blue")


@dataclass
class Subject:
    name: str
    decider: Decider
    oracle: object
    bounds: tuple

    def ask(self, state, questions, images=(), *, read_as=None):
        """`read_as` is the state and the pictures as the model should see them."""
        decision = self.decider.decide(state, questions, images=images)
        state, images = read_as or (state, images)
        for name, question in questions.items():
            assert_agrees(decision.answers[name], self.oracle.probabilities(state, question, images), self.bounds)
        return decision.usage


@pytest.fixture(
    scope="module",
    ids=" ".join,
    params=[
        pytest.param((engine, name), marks=[pytest.mark.vllm, *LONG] * (engine == "vllm"))
        for engine in ("transformers", "vllm")
        for name in families.BUILDERS
    ],
)
def subject(request, release_of, oracle_of):
    engine, name = request.param
    folder = release_of(name)
    settings = families.settings(name, folder) | {"dtype": "bfloat16" if engine == "vllm" else "float32"}
    with Decider(folder, engine=engine, repeat_cache_mib=0, **settings) as decider:
        yield Subject(name, decider, oracle_of(name), BFLOAT16 if engine == "vllm" else FLOAT32)


def test_every_type_matches(subject):
    questions = samples.mixed() | {"six levels": samples.score(samples.WORDS[:6]), "eleven": samples.choice(11)}
    questions["team"]["instructions"] = "Who takes it?"
    subject.ask({"from": "客户", "boxes": list(range(9))}, questions)


def test_the_widest_choice_matches(subject):
    subject.ask("The box was wet.", {"q": samples.choice(subject.decider.provenance.max_options)})


def test_a_second_question_rides_the_cached_state_if_attention_is_causal(subject):
    subject.ask(STATE, {"q": samples.noul()})
    cached = subject.ask(STATE, {"q": samples.noul("Is it wet?")}).cached_tokens
    assert cached == 0 if subject.name in ("d3", "pplx-noncausal") else cached >= 192


@WITH_IMAGES
def test_a_picture_matches_and_is_part_of_the_cached_prefix(subject):
    state, questions = samples.words(80, "picture"), {"a": samples.choice(5), "b": samples.choice(3, "What is it?")}
    subject.ask(state, questions, [RED])
    again = subject.ask(state, {"q": samples.choice(16)}, [RED])
    # The same size, and so the same tokens.
    other = subject.ask(state, {"q": samples.choice(16)}, [BLUE])
    assert other.cached_tokens < 64
    assert again.cached_tokens >= 150 or not subject.decider.provenance.shares_prefixes
    # Nothing of a picture's positions stays behind.
    subject.ask(STATE, {"q": samples.choice(4)})


@WITH_IMAGES
def test_two_placed_pictures_match_and_a_large_one_is_resized(subject):
    large = pictures.shape("square", "green", (700, 500))
    names = [QWEN_IMAGE] * 2 if subject.name == "jev" else ["[image 1]", "[image 2]"]
    read_as = ({"before": names[0], "after": names[1]}, [large, RED])
    state = {"before": "<b>", "after": "<a>"}
    subject.ask(state, {"q": samples.choice(5)}, {"<a>": RED, "<b>": large}, read_as=read_as)


@pytest.mark.parametrize("name", ["d3", "pplx-noncausal"])
def test_causal_attention_would_give_another_answer(release_of, oracle_of, name):
    question = samples.choice(255)
    causal = Readout(release_of(name), causal=True).probabilities("The box was wet.", question)
    assert not agrees(causal, oracle_of(name).probabilities("The box was wet.", question), BFLOAT16)


@pytest.mark.vllm
@pytest.mark.long
def test_vllm_can_keep_apart_an_adapter_that_has_a_head_of_its_own(release_of, oracle_of):
    folder = release_of("bonsai")
    with Decider(folder, engine="vllm", merge_adapter=False, **families.settings("bonsai", folder)) as decider:
        Subject("bonsai", decider, oracle_of("bonsai"), BFLOAT16).ask("The box was wet.", {"q": samples.choice(11)})


@pytest.mark.parametrize("name", ["jev", "pplx", "d3"])
def test_another_picture_would_give_another_answer(oracle_of, name):
    state, question = samples.words(80, "picture"), samples.choice(16)
    red, blue = (oracle_of(name).probabilities(state, question, [picture]) for picture in (RED, BLUE))
    assert not agrees(red, blue, BFLOAT16), distance(red, blue)


@pytest.mark.parametrize("engine", ["transformers", pytest.param("vllm", marks=pytest.mark.vllm)])
@pytest.mark.long
def test_a_vision_chat_model_matches_the_oracle(smolvlm, engine):
    # One tile, where its default is seventeen.
    image_args = {"size": {"longest_edge": 512}}
    oracle, picture = VisionChat(smolvlm, **image_args), pictures.shape("square", "blue", (400, 150))
    colours = {"type": "choice", "instructions": "What colour is it?", "criteria": dict.fromkeys(["red", "blue"])}
    with Decider(smolvlm, engine=engine, dtype="float32", image_args=image_args) as decider:
        subject = Subject("smolvlm", decider, oracle, FLOAT32)
        subject.ask("A shape.", {"q": colours}, [picture])
        assert subject.ask("A shape.", {"q": samples.choice(3)}, [picture]).cached_tokens >= 96
        subject.ask("No picture.", {"q": colours})
