"""A request that is known to be good."""

import dataclasses
import io

from PIL import Image

from sayso.core import images
from sayso.core.decision import Question, Request
from sayso.errors import SettingsError, TooLongError
from sayso.runtime.formats.planner import Checkpoint

_STATE = "The lamp is on."
_QUESTION = Question("", "noul", "Is it on?", {"false": None, "true": None})


def of_text(checkpoint: Checkpoint) -> Request:
    """A model that answers no noul is asked for its features."""
    is_asked = checkpoint.family.supports(_QUESTION)
    return Request(_STATE, (_QUESTION,)) if is_asked else Request(_STATE, (), operation="features")


def for_start(checkpoint: Checkpoint) -> Request:
    """It has an image if the model takes any."""
    probe = of_text(checkpoint)
    if checkpoint.max_images:
        Image.new("RGB", (64, 64)).save(file := io.BytesIO(), "PNG")
        probe = dataclasses.replace(probe, images=images.identify([("probe", None, file.getvalue())]))
    try:
        checkpoint.plans(probe)
    except TooLongError:
        limit, what = checkpoint.weights.context_limit, "an image" if probe.images else "a state"
        raise SettingsError(f"Setting context_limit is {limit}, which leaves no room for {what}.") from None
    return probe
