"""The states of a replica's health. docs/reliability.md says how a replica moves between them."""

from enum import StrEnum


class HealthState(StrEnum):
    # It takes new requests.
    READY = "ready"
    # It is being removed. It finishes the requests that it has, and gets no new ones.
    DRAINING = "draining"
    # It may be stuck. It gets no new requests, and those that it has move to a replica that is ready.
    SUSPECT = "suspect"
    # It has failed, and gets no new requests.
    OUT = "out"
