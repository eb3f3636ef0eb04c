"""The gate of a learned fit, which tells whether a state is like the rows that the fit learned from."""

import base64
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy
from numpy.typing import ArrayLike, NDArray
from pydantic import Field, model_validator

from sayso.core import documents

Matrix = NDArray[numpy.float32]
_STORED_FLOAT = numpy.dtype("<f2")


def encoded(matrix: Matrix) -> str:
    """Returns the rows as little-endian 16-bit floats in base64."""
    return base64.b64encode(matrix.astype(_STORED_FLOAT).tobytes()).decode()


def decoded(text: str) -> Matrix:
    """Returns what `encoded` was given, rounded and flat."""
    return numpy.frombuffer(base64.b64decode(text, validate=True), _STORED_FLOAT).astype(numpy.float32)


def unit(vectors: Matrix) -> Matrix:
    """Scales each vector to a length of 1. One of length 0 stays as it is."""
    scaled: Matrix = vectors / numpy.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=1e-30)
    return scaled


@dataclass(frozen=True, slots=True, eq=False)
class _Arrays:
    centre: Matrix
    means: Matrix


class Gate(documents.Record):
    """A state is familiar if its features, less `centre`, have a cosine of at least `cut` to one of the `means`."""

    centre: list[float] = Field(min_length=1, repr=False)
    # Each has a length of 1, and is made from several rows, so that it gives none of them away. They are `encoded`.
    means: str = Field(min_length=1, repr=False)
    cut: float = Field(ge=-1, le=1)

    @cached_property
    def _arrays(self) -> _Arrays:
        return _Arrays(numpy.array(self.centre, numpy.float32), decoded(self.means).reshape(-1, len(self.centre)))

    @property
    def feature_count(self) -> int:
        return len(self.centre)

    def likeness(self, features: ArrayLike) -> Matrix:
        """Returns the cosine to the nearest mean, for one state's features or for each row of a matrix."""
        directions = unit(numpy.asarray(features, numpy.float32) - self._arrays.centre)
        nearest: Matrix = (directions @ self._arrays.means.T).max(axis=-1)
        return nearest

    def is_familiar(self, features: ArrayLike) -> bool:
        return bool(self.likeness(features) >= self.cut)

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if not numpy.isfinite(self._arrays.means).all():
            raise ValueError("the means should be finite")
        return self
