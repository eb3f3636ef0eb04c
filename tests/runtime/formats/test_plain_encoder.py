"""An encoder that was only pretrained answers through learned fits, with all of its context."""

import pytest

from sayso import Decider, TooLongError, UnsupportedRequestError
from sayso.core.decision import Request
from tests import releases, samples
from tests.features import read_features
from tests.head_families import MODERNBERT


async def test_its_features_are_the_mean_of_the_hidden_states_and_no_question_is_guessed(release_of):
    from transformers import AutoModel, AutoTokenizer

    folder = release_of("plain-bert")
    model, tokenizer = AutoModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    async with Decider(folder) as decider:
        for state in ("My card was charged twice.", "late " * 510):
            expected = model(**tokenizer(state, return_tensors="pt")).last_hidden_state[0].mean(0)
            assert list(await read_features(decider, state)) == pytest.approx(expected.tolist(), abs=1e-4)
        with pytest.raises(UnsupportedRequestError, match=r"'q' has no learned fit.*sayso learn"):
            await decider.adecide("A box.", {"q": samples.choice(3)})


def test_modernbert_takes_a_state_as_long_as_its_context_and_cuts_none(open_checkpoint):
    checkpoint = open_checkpoint(releases.download(MODERNBERT))
    assert list(map(len, checkpoint.prompts(Request(" late" * 8190, (), operation="features")))) == [8192]
    with pytest.raises(TooLongError, match=r"needs 8193 tokens.* is 8192"):
        checkpoint.prompts(Request(" late" * 8191, (), operation="features"))
