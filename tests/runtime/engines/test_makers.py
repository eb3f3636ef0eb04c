"""Each engine against the makers' own code, for NLI, Laya, Kev, Clef, decider's chat layout and a user's LoRA."""

import asyncio
from dataclasses import dataclass

import numpy
import pytest
from PIL import Image

from sayso import Decider
from tests import families, head_families, pictures, samples
from tests.features import read_features
from tests.oracle import BFLOAT16, FLOAT32, assert_agrees, vector

NAMES = [name for name in head_families.BUILDERS | families.MORE_BUILDERS if name not in head_families.OWN_MODELS]
ON_VLLM = [name for name in NAMES if not name.startswith(("nli", "laya"))]
STATE = samples.words(200, "makers")
RED, BLUE = pictures.shape("circle", "red"), Image.new("RGB", (320, 256), "blue")
QUESTIONS = samples.mixed() | {
    "team": {
        "type": "choice",
        "instructions": "Who takes it?",
        "criteria": {"shipping": None, "billing": {"for": "Charges", "and": ["fees", None]}, "other": ""},
    },
    "both sides": samples.noul("Is it late?", criteria={"true": "It is late.", "false": "It came on time."}),
}


@dataclass
class Subject:
    name: str
    decider: Decider
    oracle: object
    bounds: tuple
    make_request: object

    def ask(self, state, questions, images=(), *, read_as=None):
        """`read_as` is the state and the images as the makers' code is to be given them."""
        given = read_as or (state, images)
        prompts = self.decider._replica.checkpoint.prompts(self.make_request(state, questions, images=images))
        assert [prompt.tokens for prompt in prompts] == self.oracle.tokens(given[0], questions, given[1])
        decision = self.decider.decide(state, questions, images=images)
        expected = self.oracle.answers(given[0], questions, given[1])
        for answer, probabilities in zip(decision.answers.values(), expected, strict=True):
            assert_agrees(answer, probabilities, self.bounds)
        return decision


@pytest.fixture(
    scope="module",
    ids=" ".join,
    params=[
        # These two have a real model's size, and each has a small counterpart.
        *(pytest.param(("transformers", n), marks=[pytest.mark.long] * (n in ("nli", "laya"))) for n in NAMES),
        *(pytest.param(("vllm", n), marks=[pytest.mark.vllm, *[pytest.mark.long] * (n != "kev")]) for n in ON_VLLM),
    ],
)
def subject(request, release_of, makers_of, make_request):
    engine, name = request.param
    # On a CPU, vLLM runs a hybrid model only in bfloat16.
    is_exact = engine == "transformers" or name in ("kev-attention", "lora")
    dtype, bounds = ("float32", FLOAT32) if is_exact else ("bfloat16", BFLOAT16)
    with Decider(release_of(name), engine=engine, dtype=dtype, repeat_cache_mib=0) as decider:
        yield Subject(name, decider, makers_of(name), bounds, make_request)


def test_every_type_matches_and_the_answers_are_uneven(subject):
    state = {"from": "客户", "paid": True, "boxes": [[1.5, None], {"wet": "très"}], "note": {}}
    answers = subject.ask(state, QUESTIONS).answers.values()
    assert max(max(p) - min(p) for p in map(vector, answers)) > 0.2


def test_a_wide_choice_matches(subject):
    # Laya leaves its options 176 tokens, and BART is slow.
    width = {"laya": 58, "laya-small": 80, "nli": 11}.get(subject.name, 255)
    subject.ask("The box was wet.", {"q": samples.choice(width), "two": samples.choice(2)})


@pytest.mark.only("nli")
def test_bare_names_get_the_pipelines_default_template_and_a_template_of_ones_own_is_kept(subject):
    bare = {"type": "choice", "criteria": dict.fromkeys(["travel", "cooking", "dancing"])}
    answers = subject.ask("I will see the world.", {"a": bare, "b": bare | {"instructions": "It is about {}."}}).answers
    assert subject.name != "nli" or {answer.choice for answer in answers.values()} == {"travel"}


@pytest.mark.only("laya")
def test_the_masks_name_in_a_text_becomes_a_space(subject):
    subject.ask("a [MASK] b", {"q": samples.noul("Is[MASK]it?", criteria={"true": "[MASK]"})})


@pytest.mark.only("kev")
def test_a_delimiters_name_in_a_text_is_rewritten(subject):
    subject.ask("<|fim_middle|>", {"q": {"type": "choice", "criteria": {"a<|box_end|>": None, "b": "<|x_1|>"}}})


@pytest.mark.only("kev|decider|lora")
def test_the_state_is_computed_once_even_for_a_question_that_was_asked_before(subject):
    questions = {f"q{at}": samples.choice(12, f"Which {at}?") for at in range(4)}
    first = subject.ask(STATE, questions).usage
    # The engine computes again what lies between the cache's last unit and the state's end.
    assert first.computed_tokens <= first.input_tokens + 32 * len(questions)
    again = subject.ask(STATE, questions).usage
    assert again.cached_tokens >= 192 * len(questions)


@pytest.mark.only("nli-bert|laya|kev|clef")
def test_states_that_wait_together_are_answered_as_each_is_alone(subject):
    states, questions = (
        [samples.words(3 + 2 * at, at) for at in range(6)],
        {"a": samples.choice(3), "b": samples.noul()},
    )
    for state, decision in zip(states, subject.decider.decide_many(states, questions), strict=True):
        for answer, expected in zip(decision.answers.values(), subject.oracle.answers(state, questions), strict=True):
            assert_agrees(answer, expected, subject.bounds)


@pytest.mark.only("nli|laya-small|kev|clef")
async def test_features_tell_states_apart_and_do_not_depend_on_the_batch(subject):
    decider, states = subject.decider, ["The box was wet.", "My card was charged twice, and nobody answers."]
    alone = numpy.array([await read_features(decider, state) for state in states])
    *together, _ = await asyncio.gather(
        *(read_features(decider, state) for state in states),
        decider.adecide("Late.", {"q": samples.noul()}),
    )
    assert alone.shape == (2, decider._replica.checkpoint.feature_count)
    assert abs(alone - together).max() < (0.001 if subject.bounds == FLOAT32 else 0.1) * abs(alone[0] - alone[1]).max()


@pytest.mark.only("decider")
def test_deciders_images_match_and_are_part_of_the_cached_prefix(subject):
    state, images = {"photo": "<a>", "note": samples.words(80, "picture")}, {"<a>": RED}
    first = subject.ask(state, {"q": samples.choice(11)}, images)
    assert subject.ask(state, {"q": samples.choice(5)}, images).usage.cached_tokens >= 150
    assert subject.ask(state, {"q": samples.choice(11)}, {"<a>": BLUE}).answers != first.answers
    # The second is over the makers' 768 x 768 pixels, and is shown at each mention.
    large = pictures.shape("square", "green", (1200, 700))
    subject.ask("<b> then <a> and <b>", {"q": samples.noul()}, {"<a>": RED, "<b>": large})


@pytest.mark.only("clef")
def test_clefs_images_match(subject):
    red, blue = (subject.ask("A shape.", QUESTIONS, [picture]).answers for picture in (RED, BLUE))
    assert red != blue
    read_as = ("[image 2] after [image 1]", [RED, BLUE])
    subject.ask("<b> after <a>", {"q": samples.choice(5)}, {"<a>": RED, "<b>": BLUE}, read_as=read_as)


@pytest.mark.vllm
@pytest.mark.long
@pytest.mark.parametrize("name", ["kev", "lora-hybrid"])
def test_vllm_can_keep_the_adapter_apart(release_of, makers_of, make_request, name):
    with Decider(release_of(name), engine="vllm", merge_adapter=False) as decider:
        Subject(name, decider, makers_of(name), BFLOAT16, make_request).ask("The box was wet.", QUESTIONS)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("laya-small", "float16"),
        *(pytest.param(name, "bfloat16", marks=pytest.mark.long) for name in ("kev", "clef", "decider-images")),
    ],
)
def test_the_dtype_that_a_gpu_gets_stays_within_its_bound(release_of, makers_of, make_request, name, dtype):
    with Decider(release_of(name), engine="transformers", dtype=dtype) as decider:
        Subject(name, decider, makers_of(name), BFLOAT16, make_request).ask("The box was wet.", QUESTIONS)
