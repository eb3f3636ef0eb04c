"""The hash of a model as it runs."""

from sayso import Decider
from tests import samples


def test_the_hash_follows_the_precision_that_is_run_and_not_the_folder_or_the_caches(llama, copy_of):
    def hash_of(folder, **settings):
        with Decider(folder, engine="transformers", device="cpu", **settings) as decider:
            origin = decider.decide("A box.", {"q": samples.noul()}).origin
            assert (origin.model_sha256, origin.calibration_sha256) == (decider.provenance.model_sha256, None)
            return origin.model_sha256

    assert hash_of(llama) == hash_of(copy_of(llama), dtype="float32", cache_gib=1) != hash_of(llama, dtype="bfloat16")
