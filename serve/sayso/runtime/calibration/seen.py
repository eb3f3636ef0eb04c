"""Tells a later fit which states an earlier one cannot have learned from, and holds none of them."""

import base64
from collections.abc import Collection, Iterable
from typing import Self

import numpy
from numpy.typing import NDArray
from pydantic import Field, model_validator

from sayso.core import documents

# About a fifth of the slots are then set, so a set one is no proof that a guessed state was among the rows.
_SLOTS_PER_STATE = 4
_MOST_BITS = 2**16


def _slots(hashes: Iterable[str], count: int) -> NDArray[numpy.intp]:
    return numpy.array([int(digest, 16) % count for digest in hashes], numpy.intp)


class SeenStates(documents.Record):
    """A Bloom filter with one hash. It may take a new state for a seen one, and never the other way round.

    Only the first slots are stored, and the others count as set. So a large suite still leaves a random sample of
    the new states to compare on, and the filter stays within 8 KiB.
    """

    slots: int = Field(ge=1, lt=2**63)
    # A bit for each stored slot, in base64.
    bits: str = Field(repr=False)

    @classmethod
    def holding(cls, hashes: Collection[str]) -> Self:
        """Each of `hashes` is a row's `state_sha256`."""
        bits = numpy.zeros(count := _SLOTS_PER_STATE * len(hashes), bool)
        bits[_slots(hashes, count)] = True
        return cls(slots=count, bits=base64.b64encode(numpy.packbits(bits[:_MOST_BITS]).tobytes()).decode())

    def lacks(self, hashes: Iterable[str]) -> NDArray[numpy.bool]:
        """Says for each state whether it was certainly not seen."""
        return numpy.isin(_slots(hashes, self.slots), self._empty_slots())

    def _empty_slots(self) -> NDArray[numpy.intp]:
        stored = numpy.frombuffer(base64.b64decode(self.bits, validate=True), numpy.uint8)
        return numpy.flatnonzero(numpy.unpackbits(stored) == 0)

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        self._empty_slots()
        return self
