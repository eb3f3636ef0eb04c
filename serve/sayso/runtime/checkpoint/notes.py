"""What transformers has worked out about a checkpoint, kept for later starts.

Its `Auto` classes import its code for models, which takes seconds and 200 MB. A prepared graph needs none of that.
"""

import importlib.metadata
import json
import logging
from pathlib import Path
from typing import Any

from sayso.core import documents
from sayso.errors import DataError
from sayso.runtime.checkpoint.source import Source

# A note's file is named after so many digits of its key. So there are at most 4,096, and a new one may replace another.
_DIGITS = 3


class Note:
    """One JSON value about `topic`. It is forgotten if the checkpoint's configs change, or transformers does."""

    def __init__(self, source: Source, *topic: object) -> None:
        from huggingface_hub import constants

        names = sorted(file.name for file in source.folder.glob("*.json"))
        configs = [source.optional_json(name) for name in ("config.json", "tokenizer_config.json")]
        version = importlib.metadata.version("transformers")
        self._key = documents.digest(repr([topic, source.folder, names, configs, version]))
        self._file = Path(constants.HF_ASSETS_CACHE, "sayso", "notes", f"{self._key[:_DIGITS]}.json")

    def read(self) -> Any:
        """Returns None if there is no such note, or if it is not as it was written."""
        try:
            seal, value = json.loads(self._file.read_bytes())
            return value if seal == self._seal(value) else None
        except (OSError, ValueError, TypeError):
            return None

    def write(self, value: object) -> None:
        try:
            if value != self.read():
                documents.write(self._file, [documents.line([self._seal(value), value])], mode=0o644)
        except DataError as error:
            logging.getLogger("sayso").debug("Later starts will be no faster than this one: %s", error)

    def _seal(self, value: object) -> str:
        return documents.digest([self._key, value])
