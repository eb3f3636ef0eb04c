"""The transformers engine on chat models whose caches differ from Llama's."""

import pytest

from sayso import Decider
from tests import releases, samples
from tests.oracle import FLOAT32, Oracle, assert_agrees

SMALL = {"vocab_size": 49152, "hidden_size": 64, "num_hidden_layers": 2, "initializer_range": 0.15}
ATTENTION = SMALL | {"intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
ARCHITECTURES = {
    "Llama": (ATTENTION, "packed"),
    "Gemma3Text": (ATTENTION | {"head_dim": 16, "sliding_window": 80}, "rows"),
    "Lfm2": (ATTENTION | {"layer_types": ["conv", "full_attention"]}, "rows"),
    "Phi3": (
        ATTENTION | {"pad_token_id": 0, "original_max_position_embeddings": 110, "rope_parameters": LONGROPE},
        "packed",
    ),
    "FalconMamba": (SMALL, "whole"),
}


def build(name, folder):
    import torch
    import transformers

    torch.manual_seed(0)
    config = getattr(transformers, f"{name}Config")(**ARCHITECTURES[name][0])
    return releases.save(transformers.AutoModelForCausalLM.from_config(config), folder)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_growing_state_matches_the_oracle_in_the_cheapest_exact_layout(name, tmp_path):
    oracle = Oracle(build(name, tmp_path))
    questions = {"a": samples.noul(), "b": samples.noul("Is it very, very wet?"), "c": samples.choice(4)}
    with Decider(tmp_path, engine="transformers", dtype="float32", context_limit=1024) as decider:
        assert decider._replica.engine._reader.layout == ARCHITECTURES[name][1]
        for state in (samples.words(length, 0) for length in (30, 110)):
            for key, answer in decider.decide(state, questions).answers.items():
                assert_agrees(answer, oracle.probabilities(state, questions[key]), FLOAT32)


def test_a_longrope_model_stays_within_its_short_context_unless_told_otherwise(open_checkpoint, tmp_path):
    assert open_checkpoint(build("Phi3", tmp_path)).weights.context_limit == 110


def test_a_model_that_ignores_its_cache_is_read_whole(llama, oracle_for, monkeypatch):
    from transformers import LlamaForCausalLM

    forward = LlamaForCausalLM.forward

    def forgetful(self, *args, past_key_values=None, **more):
        return forward(self, *args, **more)

    expected = oracle_for(llama).probabilities("A box.", samples.choice(4))
    monkeypatch.setattr(LlamaForCausalLM, "forward", forgetful)
    with Decider(llama, engine="transformers", dtype="float32") as decider:
        assert_agrees(decider.decide("A box.", {"q": samples.choice(4)}).answers["q"], expected, FLOAT32)
