"""A real vLLM server and a real llama-server, each with a JADE-layout adapter over SmolLM2-135M."""

import asyncio
import copy
import json
import math
import os
import shutil
import sys
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sayso import Decider, EngineError, SettingsError, TooLongError, UnsupportedRequestError
from sayso.runtime.engines.base import Job
from sayso.runtime.engines.remote import llama_server, vllm_http
from sayso.runtime.engines.remote import server as remote
from sayso.runtime.engines.vllm import vllm_args
from tests import ggufs, pictures, samples, vllm_on_cpu
from tests.commands import listening
from tests.features import read_features
from tests.oracle import FLOAT32, assert_agrees, vector
from tests.relay import Relay, relaying
from tests.releases import edit_json
from tests.runtime.engines import mutations

# llama.cpp's float32 kernels approximate more than torch's do.
BOUNDS = {"vllm-http": FLOAT32, "llama-server": (1e-3, 1e-2)}
KEY = "the-servers-key"
HEAD_FLAG = "--enable-lora-embedding-modules"


@contextmanager
def vllm_server(base, adapter, *more, **variables):
    with mock.patch.dict(os.environ, variables):
        vllm_args.set_environment("cpu")
        env = dict(os.environ)
    flags = ["--model", base, "--host", "127.0.0.1", "--dtype", "float32", "--max-model-len", 2048, "--enforce-eager"]
    flags += ["--kv-cache-memory-bytes", 2**29, "--enable-prompt-tokens-details", "--api-key", KEY]
    flags += ["--enable-lora", "--max-lora-rank", 8, "--lora-modules", f"decision={adapter}", *more]
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", *flags]
    with listening(command, "Application startup complete", **env) as server:
        yield server


def llama_cpp_server(base, adapter, folder):
    files = ggufs.model(base, folder / "smol.gguf"), ggufs.adapter(adapter, base, folder / "decision.gguf")
    return ggufs.llama_server(files[0], "--lora", files[1], "--lora-init-without-apply", "--api-key", KEY)


@dataclass
class Remote:
    engine: str
    relay: Relay
    decider: Decider

    def open(self, model, **more):
        return Decider(model, engine=self.engine, engine_url=self.relay.url, repeat_cache_mib=0, **more)


@pytest.fixture(
    scope="module", params=[pytest.param("vllm-http", marks=[pytest.mark.vllm, pytest.mark.long]), "llama-server"]
)
def running(request, smol, jade_smol, tmp_path_factory):
    start, last = (
        (vllm_server, HEAD_FLAG)
        if request.param == "vllm-http"
        else (llama_cpp_server, tmp_path_factory.mktemp("gguf"))
    )
    with (
        start(smol, jade_smol / "vllm-adapter", last) as server,
        relaying(server.url) as relay,
        mock.patch.dict(os.environ, {remote.KEY_VARIABLE: KEY}),
    ):
        subject = Remote(request.param, relay, None)
        with subject.open(jade_smol) as subject.decider:
            yield subject


@pytest.fixture
def subject(running):
    running.relay.completions.clear()
    yield running
    running.relay.spoil = None


def test_every_type_and_150_options_match_the_oracle(subject, jade_smol, oracle_for):
    state, questions = "The box was wet. 😞", samples.mixed() | {"wide": samples.choice(150)}
    decision = subject.decider.decide(state, questions)
    assert decision.estimated_options == {}
    for name, question in questions.items():
        assert_agrees(
            decision.answers[name], oracle_for(jade_smol).probabilities(state, question), BOUNDS[subject.engine]
        )


async def test_vllm_gives_the_oracles_features_and_llama_server_gives_none(subject, jade_smol, oracle_for):
    is_refused = subject.engine == "llama-server"
    with pytest.raises(UnsupportedRequestError, match="cannot give the features") if is_refused else nullcontext():
        found = await read_features(subject.decider, "The box was wet.")
        assert abs(oracle_for(jade_smol).features("The box was wet.") - found).max() < FLOAT32[1]


def test_a_state_is_computed_once(subject):
    state = samples.words(300, "remote")
    usage = subject.decider.decide(state, samples.short_questions(3, 0)).usage
    # A vLLM server's block is 128 tokens on a CPU.
    assert usage.computed_tokens <= usage.input_tokens + 3 * (128 if subject.engine == "vllm-http" else 1)
    assert subject.decider.decide(state, {"q": samples.score()}).usage.cached_tokens >= 256


def test_the_servers_shorter_context_is_the_limit(subject):
    assert subject.decider.provenance.context_limit_tokens == 2048
    with pytest.raises(TooLongError, match="maximum context length is 2048"):
        subject.decider.decide(samples.words(2048, 0), {"q": samples.noul()})


@pytest.mark.only("llama-server")
async def test_the_servers_own_refusal_of_a_long_prompt_has_its_figures(subject):
    """Only the server knows how many tokens its images take."""
    server = remote.Server(subject.relay.url)
    with pytest.raises(TooLongError, match=r"needs 3000 tokens.* is 2048"):
        await server.post("/completion", {"prompt": [100] * 3000, "n_predict": 1})
    server.close()


@pytest.mark.parametrize(("unit", "is_warned"), [("64", True), ("None", False)])
def test_a_hybrid_server_with_a_unit_is_warned_of(open_checkpoint, hybrid, caplog, unit, is_warned):
    cache = {"block_size": "832", "num_gpu_blocks": "100", "prefix_match_unit": unit}
    vllm_http.VllmHttpEngine(None, "m", open_checkpoint(hybrid).weights, cache)
    assert ("--prefix-match-unit" in caplog.text) == is_warned


def test_a_server_with_another_tokenizer_or_name_or_key_is_refused(subject, smol, jade_smol, tmp_path, monkeypatch):
    other = shutil.copytree(smol, tmp_path / "other", ignore=shutil.ignore_patterns("*.safetensors"))
    model = json.loads((other / "tokenizer.json").read_text())["model"]
    model["vocab"] |= {"AB": model["vocab"]["AC"], "AC": model["vocab"]["AB"]}
    edit_json(other / "tokenizer.json", model=model)
    with pytest.raises(EngineError, match="tokenizer is not that of"):
        subject.open(other)
    with pytest.raises(SettingsError, match=r"the server has .*decision"):
        subject.open(jade_smol, engine_model="nothing")
    monkeypatch.delenv(remote.KEY_VARIABLE)
    with pytest.raises(EngineError, match=f"401.*{remote.KEY_VARIABLE}"):
        subject.open(jade_smol)


def test_every_broken_reply_is_refused_with_its_reason(subject, make_request):
    replica = subject.decider._replica
    [prompt] = replica.checkpoint.prompts(make_request("A box.", {"q": samples.choice(4)}))
    subject.decider.decide("A box.", {"q": samples.choice(4)})
    _, real = subject.relay.completions[-1]
    ways = mutations.of_vllm if subject.engine == "vllm-http" else mutations.of_llama

    def read(text):
        with mock.patch.object(replica.engine._server, "_send", mock.AsyncMock(return_value=text.encode())):
            return asyncio.run(replica.engine.run(Job([prompt]))).outputs[0]

    @settings(max_examples=500)
    @given(st.data())
    def check(data):
        reply = copy.deepcopy(real)
        container, key, value, reason = data.draw(ways(reply, prompt.labels, 49152))
        container[key] = value
        with pytest.raises(EngineError, match=reason):
            read(json.dumps(reply))

    check()
    text = json.dumps(real)
    assert len(read(text).logprobs) == 4
    for broken, reason in ((text[:-9], "not JSON"), (text.replace("{", '{"a": 1, "a": 2, ', 1), "one key twice")):
        with pytest.raises(EngineError, match=reason):
            read(broken)


def test_a_poisoned_reply_is_asked_for_again_past_the_cache(subject):
    state, question = samples.words(200, "poison"), {"q": samples.noul()}
    good = subject.decider.decide(state, question)
    subject.relay.spoil = lambda *pair: (
        len(subject.relay.completions) == 1 and pair[1].update(choices=[], truncated=True)
    )
    subject.relay.completions.clear()
    again = subject.decider.decide(state, question)
    assert again.usage.cached_tokens == 0
    assert_agrees(again.answers["q"], vector(good.answers["q"]), BOUNDS[subject.engine])


@pytest.mark.only("llama-server")
def test_the_adapter_is_on_in_every_request_and_off_for_its_base(subject, smol, oracle_for):
    question = samples.choice(3)
    with subject.open(smol) as plain:
        answer = plain.decide("A box.", {"q": question}).answers["q"]
    assert_agrees(answer, oracle_for(smol).probabilities("A box.", question), BOUNDS[subject.engine])

    subject.relay.completions.clear()
    # As for a hybrid model, which gets prefix requests.
    with mock.patch.object(subject.decider._replica.engine, "snapshot_unit", 1):
        usage = subject.decider.decide(samples.words(200, "prefix"), {"q": question}).usage
    prefix, whole = (request for request, _ in subject.relay.completions)
    assert prefix["lora"] == whole["lora"] == [{"id": 0, "scale": 1}]
    assert whole["prompt"][: len(prefix["prompt"])] == prefix["prompt"] and usage.computed_tokens <= usage.input_tokens


@pytest.mark.only("llama-server")
def test_a_reply_without_probabilities_is_asked_for_once_more(subject):
    question = {"q": samples.choice(3)}
    good = subject.decider.decide("A box.", question)
    subject.relay.completions.clear()
    subject.relay.spoil = lambda request, reply: "logit_bias" in request or reply.pop("completion_probabilities")
    assert_agrees(subject.decider.decide("A box.", question).answers["q"], vector(good.answers["q"]), FLOAT32)
    assert len(subject.relay.completions) == 2


@pytest.mark.only("llama-server")
def test_a_label_is_estimated_only_if_a_larger_top_lacks_it_too(subject, monkeypatch):
    question = {"q": samples.choice(40)}
    exact = subject.decider.decide("A box.", question)
    monkeypatch.setattr(llama_server, "_FEWEST_TOP", 2)
    monkeypatch.setattr(llama_server, "TOP_PER_LABEL", 0)
    assert_agrees(subject.decider.decide("A box.", question).answers["q"], vector(exact.answers["q"]), FLOAT32)

    monkeypatch.setattr(llama_server, "LARGER_TOP", 100)
    subject.relay.completions.clear()
    decision = subject.decider.decide("A box.", question)
    assert [request["n_probs"] for request, _ in subject.relay.completions] == [2, 100]
    top = {
        e["id"]: e["logprob"] for e in subject.relay.completions[1][1]["completion_probabilities"][0]["top_logprobs"]
    }
    labels = subject.decider._replica.checkpoint.weights.labels
    missing = [name for name, label in zip(question["q"]["criteria"], labels, strict=False) if label not in top]
    assert missing and decision.estimated_options == {"q": missing}
    p, best = decision.answers["q"].probabilities, max(top.get(label, -99) for label in labels[:40])
    expected = (min(top.values()) - 1 - best) / subject.decider.provenance.temperature
    assert p[missing[0]] / max(p.values()) == pytest.approx(math.exp(expected))


@pytest.mark.vllm
@pytest.mark.long
def test_a_server_that_would_leave_the_head_out_is_refused_with_the_flag(llama, jade_llama, monkeypatch):
    monkeypatch.setenv(remote.KEY_VARIABLE, KEY)
    with vllm_server(llama, jade_llama / "vllm-adapter") as server:
        with pytest.raises(SettingsError, match=f"without the adapter's lm_head.*{HEAD_FLAG}"):
            Decider(jade_llama, engine="vllm-http", engine_url=server.url)
        # Its base has no adapter to lose.
        Decider(llama, engine="vllm-http", engine_url=server.url).close()


@pytest.mark.parametrize(
    ("version", "is_probed"),
    [
        *((old, False) for old in ("0.32.0", "0.34.1", "0.33.1.dev7+g1a2b")),
        *((new, True) for new in ("0.35.0rc1", "0.35.0+cpu", "1.0", "0.34.1.dev7+g1a2b", "0.1.dev1", "dev")),
    ],
)
async def test_only_a_server_that_is_surely_older_need_not_show_that_it_applies_the_head(version, is_probed):
    server = mock.AsyncMock(**{"get.return_value": {"version": version}})
    with pytest.raises(SettingsError, match=HEAD_FLAG) if is_probed else nullcontext():
        await vllm_http._check_head_is_applied(server, "decision", 1)
    assert server.post.called == is_probed


@pytest.mark.vllm
@pytest.mark.long
def test_an_older_server_applies_the_head_without_a_flag(smol, jade_smol, oracle_for, monkeypatch):
    monkeypatch.setenv(remote.KEY_VARIABLE, KEY)
    question = samples.choice(150)
    with (
        vllm_server(smol, jade_smol / "vllm-adapter", **{vllm_on_cpu.OLDER_BUILD: "1"}) as server,
        Decider(jade_smol, engine="vllm-http", engine_url=server.url) as decider,
    ):
        assert server.get("/version").json()["version"].startswith("0.32.")
        answer = decider.decide("A box.", {"q": question}).answers["q"]
    assert_agrees(answer, oracle_for(jade_smol).probabilities("A box.", question), FLOAT32)


@pytest.mark.long
def test_llama_server_sees_images_at_its_media_marker(smolvlm, tmp_path):
    files = ggufs.model(smolvlm, tmp_path / "text.gguf"), ggufs.vision_encoder(smolvlm, tmp_path / "vision.gguf")
    colours = {colour: samples.noul(f"Is the shape {colour}?") for colour in ("red", "blue", "green")}
    with (
        ggufs.llama_server(files[0], "--mmproj", files[1]) as server,
        Decider(smolvlm, engine="llama-server", engine_url=server.url) as decider,
    ):
        picture = pictures.file(pictures.shape("square", "green", (256, 256)), "WEBP")
        answers = decider.decide("A shape.", colours, images=[picture]).answers
        assert [name for name, answer in answers.items() if answer.noul > 0.5] == ["green"]
        assert decider.decide("A shape.", {"q": samples.noul()}, images=[picture]).usage.computed_tokens < 64
        with pytest.raises(UnsupportedRequestError, match="control token"):
            decider.decide("<end_of_utterance>", colours, images=[picture])
