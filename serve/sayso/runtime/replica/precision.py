"""A fit is served in the precision that it was made in, because its threshold holds only for those numbers."""

from sayso.errors import SettingsError
from sayso.operation.settings import ModelSettings
from sayso.runtime.calibration.file import Calibration
from sayso.runtime.checkpoint import Weights
from sayso.runtime.engines.base import Engine
from sayso.runtime.engines.placement import Placement, place
from sayso.runtime.formats.planner import Checkpoint

_PRECISIONS = ("float32", "bfloat16", "float16", "int8")


def precision_of(engine: Engine) -> str | None:
    """A remote server does not say which it has."""
    name = engine.precision.removeprefix("torch.")
    return name if name in _PRECISIONS else None


def for_checkpoint(settings: ModelSettings, checkpoint: Checkpoint) -> ModelSettings:
    """Returns the settings to load the model with, or refuses a `dtype` that conflicts with its fits."""
    return for_file(settings, checkpoint.weights, checkpoint.calibration.file if checkpoint.calibration else None)


def for_file(settings: ModelSettings, weights: Weights, file: Calibration | None) -> ModelSettings:
    dtype = dtype_of(file, settings, weights) if file else settings.dtype
    if dtype != "int8":
        return settings.model_copy(update={"dtype": dtype})
    if not weights.encoder:
        raise SettingsError("Setting dtype is int8, which is only for encoders. Leave it out.")
    if settings.device not in ("auto", "cpu"):
        raise SettingsError(
            f"int8 runs only on a CPU, and the device is set to {settings.device}. Set it to cpu, or use another "
            "dtype, with fits that were made in that."
        )
    return settings.model_copy(update={"dtype": dtype, "device": "cpu"})


def dtype_of(file: Calibration, settings: ModelSettings, weights: Weights | None = None) -> str:
    """Returns the setting `dtype` that serves the file."""
    if settings.is_remote:
        return settings.dtype
    if file.precision not in (None, *_PRECISIONS):
        raise SettingsError(f"The calibration's precision is {file.precision!r}, which this release cannot run.")
    if settings.dtype == "auto":
        # A file that records none is from when a CPU ran float32 unless it was told otherwise.
        is_older = not file.precision and place(settings, weights) == Placement("transformers", "cpu")
        return "float32" if is_older else file.precision or "auto"
    if settings.dtype != file.precision and (file.precision or settings.dtype == "int8"):
        raise SettingsError(
            f"Setting dtype is {settings.dtype}, and the calibration was fitted in "
            f"{file.precision or 'floating point'}. "
            f"Leave dtype out, or fit into a new file with --dtype {settings.dtype}."
        )
    return settings.dtype


def check_running(settings: ModelSettings, checkpoint: Checkpoint, engine: Engine) -> None:
    """Refuses new fits unless a start with them would choose the precision that the engine has."""
    if not (checkpoint.calibration and (running := precision_of(engine))):
        return
    file = checkpoint.calibration.file
    if (needed := file.precision or dtype_of(file, settings, checkpoint.weights)) not in ("auto", running):
        raise SettingsError(
            f"The new calibration is served in {needed}, and the model is running in {running}. Restart the server, "
            f"or fit into a new file with --dtype {running}."
        )
