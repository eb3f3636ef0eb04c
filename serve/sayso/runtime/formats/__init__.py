"""Checkpoint formats. A checkpoint's files decide its format, and one that only partly matches is refused."""

import dataclasses
import pkgutil

from sayso.errors import SettingsError
from sayso.operation.settings import ModelSettings
from sayso.runtime.calibration.source import open_fits
from sayso.runtime.checkpoint import manifest
from sayso.runtime.checkpoint.source import resolve
from sayso.runtime.formats.family import Family
from sayso.runtime.formats.planner import NO_FEATURES, Checkpoint
from sayso.runtime.formats.table import family_of


def open_checkpoint(settings: ModelSettings) -> Checkpoint:
    """Pins, verifies and describes a checkpoint. It loads no weights."""
    source = resolve(settings.model, settings.revision)
    # Only the family that is needed is imported, because some of them import torch.
    family_class = pkgutil.resolve_name(f"{__name__}.families.{family_of(source)}")
    release_id = manifest.verify(source)
    family: Family = family_class(source, settings)
    # Embeddings are padded by a few percent at most, so a tokenizer that lacks half of them is damaged or another's.
    if 2 * (tokens := family.tokenizer.size) < (embeddings := family.weights.backbone.vocabulary):
        raise source.refuse(
            "tokenizer.json",
            f"the tokenizer has {tokens} tokens, and the model has embeddings for {embeddings}, so text would be "
            "misread. Add the tokenizer's files that the model was trained with",
        )
    if family.weights.encoder and settings.engine not in ("auto", "transformers"):
        raise SettingsError(f"{source.name} is an encoder, which only the transformers engine runs.")
    if family.weights.scorer and settings.is_remote:
        raise SettingsError(f"{source.name} has a head that reads hidden states. Use the engine vllm or transformers.")
    if settings.rotations > 1 and (family.calibrated or family.answers_jointly or family.weights.encoder):
        raise SettingsError(f"Setting rotations is for a chat model, and this is a {family.format} checkpoint.")
    if settings.prompt_layout != family.prompt_layout:
        raise SettingsError(
            f"Setting prompt_layout is for a chat model. A {family.format} checkpoint was trained with its own "
            "order, and would answer wrongly."
        )
    return with_fits(Checkpoint(family, family.weights, release_id), settings)


def with_fits(checkpoint: Checkpoint, settings: ModelSettings) -> Checkpoint:
    """Returns the checkpoint with the fits of the setting `calibration`, or refuses them if they are not for it."""
    if not settings.calibration:
        return dataclasses.replace(checkpoint, calibration=None)
    fits = open_fits(settings.calibration)
    weights = checkpoint.weights.hashed() if fits.file.weights_sha256 else checkpoint.weights
    checkpoint = dataclasses.replace(checkpoint, weights=weights, calibration=fits)
    weights_follow = bool(fits.file.weights_sha256) and not weights.sha256 and not settings.is_remote
    fits.file.check(checkpoint.provenance(settings.engine), weights_follow=weights_follow)
    if fits.feature_counts and not checkpoint.has_features:
        raise SettingsError(f"The calibration has a learned fit. {NO_FEATURES}")
    if other := fits.feature_counts - {checkpoint.feature_count}:
        raise SettingsError(
            f"The calibration has a head that reads {min(other)} features, and this model gives "
            f"{checkpoint.feature_count}. Run sayso learn again."
        )
    return checkpoint
