"""Turns text into ids. It uses fastokens where that is shown to match the checkpoint's own tokenizer."""

import logging
import random
import re
from collections.abc import Callable, Sequence

import fastokens
from tokenizers import Tokenizer

from sayso.errors import one_line

Encode = Callable[[list[str]], list[list[int]]]

_LOG = logging.getLogger("sayso")
# Latin letters and common punctuation. The two libraries may know different versions of Unicode, or normalise
# differently, so the faster one reads only characters that are compared at start.
_COMPARED = "".join(map(chr, (9, 10, 13, *range(0x20, 0x7F), *range(0xA0, 0x180), *range(0x2010, 0x2027), 0x20AC)))
_OTHER = re.compile(f"[^{re.escape(_COMPARED)}]")
_ASCII = _COMPARED.encode("ascii", "ignore")
_PIECES = (" ", "   ", "\n", "\n\n", "\r\n", "\t", "'s", "'LL", "7", "12345", "box", "Box", "...", '":', "/")


class Encoder:
    """`frames` are the pairs of template text that may stand before and after a user's text."""

    def __init__(self, reference: Tokenizer, frames: Sequence[tuple[str, str]]) -> None:
        self._reference = reference
        self._fast: fastokens.Tokenizer | None = None
        # fastokens reads neither kind of vocabulary. They are mostly those of small encoders, so nothing is logged.
        if type(reference.model).__name__ in ("WordPiece", "Unigram"):
            return
        # fastokens has no error class of its own, and takes only some kinds of tokenizer.
        try:
            fast = fastokens.Tokenizer.from_json_str(reference.to_str())
            probes = [before + text + after for text in _probes(reference) for before, after in frames]
            if [fast.encode(probe, split_special_tokens=True).ids for probe in probes] != self._slowly(probes):
                raise ValueError("it gives other ids than the checkpoint's tokenizer")
            self._fast = fast
        except Exception as error:
            _LOG.warning("Prompts are tokenized more slowly, because fastokens cannot be used: %s", one_line(error))

    def __call__(self, texts: list[str]) -> list[list[int]]:
        if self._fast and _is_compared("".join(texts)):
            try:
                return [self._fast.encode(text, split_special_tokens=True).ids for text in texts]
            except ValueError:
                # Its message may quote the text.
                _LOG.info("fastokens refused a text, so the checkpoint's tokenizer reads it.")
        return self._slowly(texts)

    def _slowly(self, texts: list[str]) -> list[list[int]]:
        # Unlike `encode`, this releases the GIL.
        return [encoding.ids for encoding in self._reference.encode_batch_fast(texts, add_special_tokens=False)]


class RememberingEncoder:
    """Keeps the ids of what it reads while `is_recording`, and never reads those texts again."""

    def __init__(self, encode: Encode) -> None:
        self._encode, self.is_recording = encode, True
        self._known: dict[str, list[int]] = {}

    def __call__(self, texts: list[str]) -> list[list[int]]:
        new = [text for text in texts if text not in self._known]
        found = dict(zip(new, self._encode(new), strict=True))
        if self.is_recording:
            self._known |= found
        return [found[text] if text in found else self._known[text].copy() for text in texts]


def _is_compared(text: str) -> bool:
    # The pattern alone would give the same answer, several times more slowly.
    return not (text.encode().translate(None, _ASCII) if text.isascii() else _OTHER.search(text))


def _probes(reference: Tokenizer) -> list[str]:
    """Returns test texts: each character and added token beside spaces, letters and digits, and random mixtures."""
    names = [token.content for token in reference.get_added_tokens_decoder().values()]
    units, draw = [*_COMPARED, *(name for name in names if _is_compared(name))], random.Random(0)
    alone = [f"{unit} {unit}{unit}a{unit}1{unit}  {unit}\n{unit}" for unit in units]
    mixed = ["".join(draw.choice(draw.choice((_PIECES, _PIECES, units))) for _ in range(12)) for _ in range(500)]
    return [*alone, *mixed, " ".join(mixed)]
