"""An encoder's graph gives what the PyTorch network gives, at shapes that the trace never saw."""

import asyncio
import logging
import subprocess
import sys

import numpy
import pytest
import torch
import transformers
from huggingface_hub import constants

from sayso import Decider
from sayso.errors import CheckpointError
from sayso.runtime.engines import hardware
from sayso.runtime.engines.transformers import graph, preparation
from sayso.runtime.engines.transformers.encoders import eager
from tests import head_families, samples
from tests.commands import ROOT, environment
from tests.features import read_features

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
# Each has the setting that its real checkpoints have, and that a trace could get wrong.
CONFIGS = {
    "Bart": {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "eos_token_id": 102, "init_std": 0.3}
    | {"encoder_ffn_dim": 48, "decoder_ffn_dim": 48, "decoder_start_token_id": 102},
    "Bert": SIZES,
    "DebertaV2": SIZES
    | {"relative_attention": True, "position_buckets": 64, "pos_att_type": ["p2c", "c2p"], "share_att_key": True}
    | {"norm_rel_ebd": "layer_norm", "position_biased_input": False, "pooler_hidden_size": 32},
    "DistilBert": {"dim": 32, "n_layers": 2, "n_heads": 2, "hidden_dim": 48},
    "Electra": SIZES | {"embedding_size": 16},
    "ModernBert": SIZES | {"local_attention": 32, "cls_token_id": 101, "sep_token_id": 102, "bos_token_id": 101},
    "MPNet": SIZES,
    "Roberta": SIZES,
    "XLMRoberta": SIZES,
}
# Alone and in company, at a fixed shape, padded and not, and within and beyond a window or a bucket of positions.
SHAPES = [(6,), (16,), (7, 7), (33,), (400,), (300, 8, 130, 70), (9, 10, 11, 12, 13, 14, 15)]
STATES = ["Where is my card?", "ok", "The parcel came late, and the box was broken. " * 12]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", tmp_path / "assets")
    return tmp_path / "assets/sayso/graphs"


@pytest.fixture(scope="module")
def classifier_of(minilm, tmp_path_factory):
    def build(name):
        torch.manual_seed(0)
        folder = tmp_path_factory.mktemp(name)
        settings = {"vocab_size": 30522, "pad_token_id": 0, "initializer_range": 0.3, **CONFIGS.get(name, SIZES)}
        config = getattr(transformers, f"{name}Config")(id2label={0: "entailment", 1: "other"}, **settings)
        config.label2id = {"entailment": 0, "other": 1}
        getattr(transformers, f"{name}ForSequenceClassification")(config).save_pretrained(folder)
        inputs = ["input_ids", "attention_mask", *(["token_type_ids"] if name in ("Bert", "Electra") else [])]
        transformers.AutoTokenizer.from_pretrained(minilm, model_input_names=inputs).save_pretrained(folder)
        return folder

    return build


@pytest.fixture(scope="module")
def bert(classifier_of):
    return classifier_of("Bert")


def traced(weights):
    network = weights.encoder.load(weights.backbone, "float32", "cpu")
    model = graph.trace(network, preparation.sample(weights, (16, 12)), "float32")
    return graph.Graph(model, "float32", longest=16)


def assert_same_at_every_shape(weights):
    ways = traced(weights).run, eager(weights, "float32", "cpu")
    for lengths in SHAPES:
        batch = preparation.sample(weights, lengths)
        whole = batch._replace(positions_read=numpy.array(max(lengths), numpy.int32))
        (features, scores), expected = (way(whole) for way in ways)
        numpy.testing.assert_allclose(features, expected[0], atol=2e-4)
        numpy.testing.assert_allclose(scores, expected[1], atol=2e-4)
        for way in ways:
            _, scores = way(batch._replace(positions_read=numpy.array(1, numpy.int32)))
            numpy.testing.assert_allclose(scores, expected[1], atol=2e-4)


@pytest.mark.parametrize("name", preparation.ARCHITECTURES)
def test_a_classifiers_graph_is_right_at_every_shape(classifier_of, open_checkpoint, name):
    assert_same_at_every_shape(open_checkpoint(classifier_of(name)).weights)


@pytest.mark.model
def test_layas_graph_is_right_at_every_shape(tmp_path, open_checkpoint):
    sizes = SIZES | {"hidden_size": 128, "local_attention": 32, "initializer_range": 0.1}
    assert_same_at_every_shape(open_checkpoint(head_families.laya(tmp_path, sizes)).weights)


async def features_of(folder, dtype, states=STATES, copies=16):
    async with Decider(folder, dtype=dtype, repeat_cache_mib=0) as decider:
        alone = [await read_features(decider, state) for state in states]
        together = await asyncio.gather(*(read_features(decider, state) for state in states * copies))
        return numpy.array(alone), numpy.array(together[: len(states)])


@pytest.mark.parametrize(
    ("dtype", "is_native", "bound"), [("bfloat16", True, 0.02), ("bfloat16", False, 0.02), ("int8", False, 0.25)]
)
async def test_a_real_models_features_are_near_float32s_whatever_they_are_batched_with(
    minilm, cache, monkeypatch, dtype, is_native, bound
):
    monkeypatch.setattr(hardware, "cpu_has_bfloat16", lambda: is_native and hardware.onednn_takes_bfloat16())
    # With two threads, batches run in two lanes.
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    (exact, _), (alone, together) = await features_of(minilm, "float32"), await features_of(minilm, dtype)
    assert len(list(cache.iterdir())) == 1
    errors = numpy.linalg.norm(alone - exact, axis=1)
    assert errors.min() > 1e-4 and errors.max() < bound
    assert numpy.linalg.norm(together - alone, axis=1).max() < errors.max()


async def test_in_int8_a_real_models_features_are_the_same_alone_and_in_any_batch(minilm, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    # These reach each fixed shape, and lengths beyond those.
    alone, together = await features_of(minilm, "int8", [samples.words(n, n) for n in range(1, 140)], 1)
    numpy.testing.assert_allclose(together, alone, atol=1e-6)


def test_in_int8_a_prompts_neighbours_change_none_of_its_bits(bert, open_checkpoint):
    weights = open_checkpoint(bert).weights.hashed()
    compiled, batch = preparation.graph_of(weights, "int8"), preparation.sample(weights, (20, 20, 20))
    others = batch._replace(tokens=numpy.vstack([batch.tokens[:1], numpy.full((2, 20), 102, numpy.int32)]))
    (features, _), (again, _) = compiled.run(batch), compiled.run(others)
    assert (features[0] == again[0]).all() and (features[1] != again[1]).any()


@pytest.mark.long
def test_int8_gives_the_same_answer_on_a_cpu_without_vnni(bert, cache):
    script = f"from tests.runtime.engines.test_graphs import answer; print(answer({str(bert)!r}))"
    older = environment(ONEDNN_MAX_CPU_ISA="AVX2", HF_ASSETS_CACHE=cache)
    done = subprocess.run(
        [sys.executable, "-c", script], env=older, cwd=ROOT, capture_output=True, text=True, check=True
    )
    assert float(done.stdout) == pytest.approx(answer(bert), abs=1e-4)


def answer(folder, dtype="int8"):
    with Decider(folder, dtype=dtype) as decider:
        return decider.decide(STATES[0], {"q": {"type": "noul", "instructions": "It is late."}}).answers["q"].noul


def test_a_later_start_reads_the_cache_and_mends_a_damaged_one(bert, cache, monkeypatch):
    first = answer(bert)
    with monkeypatch.context() as patch:
        patch.delattr(graph, "trace")
        assert answer(bert) == first
    [folder] = cache.iterdir()
    whole = (weights := folder / "graph.bin").read_bytes()
    for name, damaged in (("graph.bin", b"cut short"), ("graph.bin", bytes(len(whole))), ("graph.xml", None)):
        (folder / name).unlink()
        if damaged:
            (folder / name).write_bytes(damaged)
        assert answer(bert) == first
        assert weights.read_bytes() == whole and (folder / "graph.xml").exists()


def test_a_cache_that_cannot_be_written_still_serves(bert, cache, caplog):
    cache.parent.mkdir(parents=True)
    cache.write_text("A file is in the folder's place.")
    assert answer(bert) == pytest.approx(answer(bert, "float32"), abs=0.1)
    assert "cannot be cached" in caplog.text


def test_the_cache_keeps_only_the_graphs_that_were_used_last(bert, classifier_of, cache, monkeypatch):
    monkeypatch.setattr(preparation, "CACHED_GRAPHS", 1)
    answer(bert)
    [first] = cache.iterdir()
    answer(classifier_of("Roberta"))
    [second] = cache.iterdir()
    assert second != first


@pytest.mark.parametrize(("small", "medium"), [(2**24, 2**26), (0, 2**26), (0, 0)])
def test_an_answer_is_the_same_from_a_fixed_shape_from_one_lane_and_from_two(bert, monkeypatch, small, medium):
    monkeypatch.setattr(graph, "_SMALL_MODEL", small)
    monkeypatch.setattr(graph, "_MEDIUM_MODEL", medium)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(preparation, "FEWEST_PARAMETERS", 0)
    monkeypatch.setattr(hardware, "cpu_has_bfloat16", lambda: False)
    questions = [(f"q{at}", {"type": "noul", "instructions": f"It is {at} days late."}) for at in range(40)]
    found = []
    for dtype in ("float32", "bfloat16"):
        with Decider(bert, dtype=dtype, repeat_cache_mib=0) as decider:
            decisions = [decider.decide(STATES[0], dict(questions[:count])) for count in (1, 2, 31, 40)]
        found.append([each.noul for decision in decisions for each in decision.answers.values()])
    numpy.testing.assert_allclose(*found, atol=0.02)


def test_a_toy_is_not_prepared(bert, cache):
    assert answer(bert, "bfloat16") == pytest.approx(answer(bert, "float32"), abs=0.05)
    assert not cache.exists()


def test_a_wrong_graph_is_neither_served_nor_cached(bert, cache, monkeypatch, caplog):
    expected = answer(bert, "bfloat16")
    monkeypatch.setattr(preparation, "FEWEST_PARAMETERS", 0)
    right = graph._product
    monkeypatch.setattr(graph, "_product", lambda hidden, weights, dtype: right(hidden, -weights, dtype))
    with caplog.at_level(logging.WARNING):
        assert answer(bert, "bfloat16") == expected
    assert "runs in PyTorch" in caplog.text
    with pytest.raises(CheckpointError, match=r"cannot run in int8.*differ from the model's"):
        answer(bert)
    assert not list(cache.iterdir())


def test_int8_is_refused_for_an_architecture_whose_graph_is_not_tested(classifier_of):
    with pytest.raises(CheckpointError, match=r"cannot run in int8, which is for Bart, Bert"):
        answer(classifier_of("Albert"))


@pytest.mark.long
def test_openvino_is_imported_without_its_usage_reports():
    script = f"import sys, {graph.__name__}; print(sys.modules['openvino.tools.ovc.telemetry_utils'].tm.__name__)"
    done = subprocess.run([sys.executable, "-c", script], env=environment(), capture_output=True, text=True, check=True)
    assert done.stdout.strip().endswith("telemetry_stub")
