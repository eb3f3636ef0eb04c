"""Checkpoint formats. A checkpoint's files decide its format, and one that only partly matches is refused."""

import dataclasses

from sayso.calibration.fits import Fits
from sayso.calibration.source import open_fits
from sayso.checkpoint import manifest
from sayso.checkpoint.source import resolve
from sayso.errors import SettingsError
from sayso.formats.families import bonsai, decider, instruct, jade, jev, readout, sentence_encoder
from sayso.formats.planner import NO_FEATURES, Checkpoint
from sayso.settings import ModelSettings

# The first family whose file is present reads the checkpoint, with its `read(source, settings)`.
_FORMATS = {
    jade.ADAPTER: jade,
    readout.READOUT: readout,
    jev.ADAPTER: jev,
    bonsai.CONFIG: bonsai,
    decider.CONFIG: decider,
    sentence_encoder.MODULES: sentence_encoder,
}
# Checkpoints with these files resemble a family above, but would answer wrongly.
_LOOKALIKES = {
    "joint_config.json": "a joint decision checkpoint",
    "joint_head_config.json": "a joint decision checkpoint",
    "vllm_readout.json": "a JEV v1.1 checkpoint",
}
# These files are parts of an incomplete checkpoint, which would otherwise be taken for a chat model.
_FRAGMENTS = {
    "decision_config.json": f"a decision checkpoint with neither {jade.ADAPTER} nor {readout.READOUT}",
    "judge_config.json": f"a JEV checkpoint without {jev.ADAPTER}",
    bonsai.ADAPTER: f"a Bonsai checkpoint without {bonsai.CONFIG}",
    bonsai.HEAD: "a checkpoint with a trained head, and without the file that describes it",
    "adapter_config.json": "a bare adapter",
}


def open_checkpoint(settings: ModelSettings) -> Checkpoint:
    """Pins, verifies and describes a checkpoint. It loads no weights."""
    source = resolve(settings.model, settings.revision)
    family = next((module for file, module in _FORMATS.items() if (source.folder / file).exists()), instruct)
    for file, what in (_LOOKALIKES | (_FRAGMENTS if family is instruct else {})).items():
        if (source.folder / file).exists():
            raise source.refuse(file, f"this marks {what}, which Sayso cannot run")
    release_id = manifest.verify(source)
    checkpoint: Checkpoint = family.read(source, settings)
    if settings.rotations > 1 and (checkpoint.calibrated or checkpoint.weights.pooling):
        raise SettingsError(f"Setting rotations is for a chat model, and this is a {checkpoint.format} checkpoint.")
    if settings.prompt_layout != checkpoint.prompt_layout:
        raise SettingsError(
            f"Setting prompt_layout is for a chat model. A {checkpoint.format} checkpoint was trained with the state "
            "first, and would answer wrongly."
        )
    checkpoint = dataclasses.replace(
        checkpoint, release_id=release_id, rotations=settings.rotations, has_features=settings.engine != "llama-server"
    )
    return _with_fits(checkpoint, open_fits(settings.calibration), settings) if settings.calibration else checkpoint


def _with_fits(checkpoint: Checkpoint, fits: Fits, settings: ModelSettings) -> Checkpoint:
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
