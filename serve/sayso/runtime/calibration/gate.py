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
# So many rows are compared with the means at once.
_ROWS_AT_ONCE = 1024


def unit(vectors: NDArray[numpy.floating]) -> Matrix:
    """Scales each vector to a length of 1. One of length 0 stays as it is."""
    scaled: Matrix = vectors / numpy.maximum(numpy.sqrt(numpy.vecdot(vectors, vectors)), 1e-30)[..., None]
    return scaled


@dataclass(frozen=True, slots=True, eq=False)
class _Decoded:
    """Pydantic compares what a model has cached, and cannot compare arrays."""

    means: Matrix


class Gate(documents.Record):
    """A state is familiar if its features have a cosine of at least `cut` to one of the `means`.

    The features are not centred first. What all rows have in common is their topic, which an unfamiliar state lacks.
    """

    # Each is of several rows, so that it gives none of them away. They are little-endian 16-bit floats in base64.
    means: str = Field(min_length=1, repr=False)
    feature_count: int = Field(ge=1)
    cut: float = Field(ge=-1, le=1)

    @classmethod
    def around(cls, means: Matrix, cut: float) -> Self:
        stored = base64.b64encode(unit(means).astype(_STORED_FLOAT).tobytes()).decode()
        return cls(means=stored, feature_count=means.shape[1], cut=cut)

    @cached_property
    def _decoded(self) -> _Decoded:
        stored = numpy.frombuffer(base64.b64decode(self.means, validate=True), _STORED_FLOAT)
        if not numpy.isfinite(stored).all():
            raise ValueError("the means should be finite")
        # A language model's cosines are all near 1, where a length that is off by its rounding would decide.
        return _Decoded(unit(stored.astype(numpy.float32).reshape(-1, self.feature_count)))

    def likeness(self, matrix: NDArray[numpy.floating], rows: NDArray[numpy.intp]) -> Matrix:
        """Returns the cosine to the nearest mean, for these rows of a matrix of features."""
        pieces = (matrix[piece] for piece in numpy.array_split(rows, len(rows) // _ROWS_AT_ONCE + 1))
        return numpy.concatenate([(unit(piece) @ self._decoded.means.T).max(axis=1) for piece in pieces])

    def is_familiar(self, features: ArrayLike) -> bool:
        # A matrix product could start BLAS's threads, which then spin against the engine's.
        return bool(numpy.vecdot(self._decoded.means, unit(numpy.asarray(features, numpy.float32))).max() >= self.cut)

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if not len(self._decoded.means):
            raise ValueError("a gate needs a mean")
        return self
