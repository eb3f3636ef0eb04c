"""Prompts as token ids: the state is tokenized once, and users' text stays text."""

import copy
import hashlib
import itertools
import json
import re
import secrets
import string
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tokenizers import AddedToken, Tokenizer

from sayso.core.decision import MAX_OPTIONS, MAX_TOKENS
from sayso.errors import TooLongError, UnsupportedRequestError, one_line
from sayso.runtime.checkpoint.notes import Note
from sayso.runtime.checkpoint.source import Source, is_commit
from sayso.runtime.formats.prompts.encoder import Encode, Encoder, RememberingEncoder
from sayso.runtime.prompts import Images, Prefix

# The tokens that close a JSON state, and that change when it gains an element.
JSON_CLOSING_TOKENS = 2
_CODES = [*string.ascii_uppercase, *map("".join, itertools.product(string.ascii_uppercase, repeat=2))]
# Text of more bytes than this for each token of the context seldom fits, so it is first counted in slices.
_BYTES_PER_TOKEN = 6
_SLICE_CHARACTERS = 4096
# A cut between two slices can add a few tokens, so only this share of the count is certain.
_CERTAIN_SHARE = 0.9
# This much text is tokenized quickly. So it is always counted exactly, and a request is read in batches of this size.
QUICK_CHARACTERS = 2**16
# The tokens of a longer text are estimated from samples that are spread evenly over it.
_SAMPLES, _SAMPLE_CHARACTERS = 48, 256

# A prompt, as the prefix that it shares and a suffix of its own.
Part = tuple[Prefix, list[int]]


@dataclass(frozen=True, slots=True)
class Cut:
    """A prompt is opening + state + joint + after_joint + question.

    It is cut after the joint, because no user wrote the text on either side of that point.
    """

    opening: str
    joint: str
    after_joint: str


# For a format whose texts are each tokenized alone.
_NO_CUT = Cut("", "", "")


class PromptTokenizer:
    """`before` and `after` are a chat template's text around the prompt.

    With `tags_are_text`, an added token such as `<table>` is a control token only if it is marked special.
    `template` and `sentinels` are for `protect`.
    """

    def __init__(
        self,
        original: Any,
        cut: Cut = _NO_CUT,
        before: str = "",
        after: str = "",
        *,
        tags_are_text: bool = False,
        template: str = "",
        sentinels: Sequence[str] = (),
    ) -> None:
        self._cut, self._after = cut, after
        # The checkpoint lowers this to its model's, which is known only once the weights' files have been read.
        self.context_limit = MAX_TOKENS
        self._folder = Path(original.name_or_path)
        self._whole = Tokenizer.from_str(original.backend_tokenizer.to_str())
        self._whole.no_truncation()
        self._whole.no_padding()
        self._whole.encode_special_tokens = False

        added = self._whole.get_added_tokens_decoder()
        templates = template + str(original.chat_template or "")
        controls = {
            i: t for i, t in added.items() if t.special or (not tags_are_text and _is_tag(t.content, templates))
        }
        self._controls = frozenset(controls) - {original.unk_token_id}
        self._text = _reading_as_text(self._whole, controls)
        vocabulary = self._whole.get_vocab()
        self.size, self._longest_token = len(vocabulary), max(map(len, vocabulary))

        # The template's own control tokens are tokenized here, once. Between the last one before the
        # message and the first one after it lies text, which is tokenized together with the message.
        self._opening, self._lead = self._frame(before, controls, last=True)
        self._closing, self._trail = self._frame(after, controls, last=False)
        # A sentinel has a negative id, since the model never reads it.
        written = template + "".join(map(str, original.special_tokens_map.values())) if template else ""
        protected = {i: token for i, token in controls.items() if token.content in written}
        protected = {i: token for i, token in protected.items() if token.content not in sentinels}
        protected |= {-1 - at: AddedToken(name, normalized=False) for at, name in enumerate(sentinels)}
        self._secret_names = {token.content: self._stand_in(token) for token in protected.values()}
        self._true_ids = {self._text.token_to_id(self._secret_names[t.content]): i for i, t in protected.items()}
        frames = [(self._lead + cut.opening, cut.joint), (cut.joint + cut.after_joint, self._trail)]
        self._encoder: Encode = Encoder(self._text, frames)
        self._joint = self.encode_user_text([cut.joint])[0]
        self._can_cut = type(self._whole.model).__name__ == "BPE"

    @property
    def revision(self) -> str:
        """Returns the hub's commit, or the hash of a local folder's tokenizer."""
        if is_commit(self._folder.name):
            return self._folder.name
        file = self._folder / "tokenizer.json"
        content = file.read_bytes() if file.exists() else self._whole.to_str().encode()
        return f"sha256:{hashlib.sha256(content).hexdigest()}"

    @contextmanager
    def remembering(self) -> Iterator[Self]:
        """Yields a copy. The texts that it reads within the block cost it nothing afterwards."""
        twin = copy.copy(self)
        twin._encoder = encoder = RememberingEncoder(self._encoder)
        yield twin
        encoder.is_recording = False

    def _frame(self, text: str, controls: dict[int, AddedToken], *, last: bool) -> tuple[list[int], str]:
        """Splits template text at its `last` or first control token, into ids and the text that is left.

        A stand-in with an unguessable name takes the control token's place beside that text, because
        tokenizers treat the start of a string, and spaces beside an added token, in ways of their own.
        """
        ids = self.encode_trusted(text)
        positions = [index for index, token in enumerate(ids) if token in controls]
        if not positions:
            return [], text
        index = positions[-1] if last else positions[0]
        name = self._stand_in(control := controls[ids[index]])
        if last:
            return ids[: index + 1], name + text.rpartition(control.content)[2]
        return ids[index:], text.partition(control.content)[0] + name

    def _stand_in(self, control: AddedToken) -> str:
        name = f"<{secrets.token_hex(16)}>"
        self._text.add_tokens(
            [AddedToken(name, lstrip=control.lstrip, rstrip=control.rstrip, normalized=control.normalized)]
        )
        return name

    def protect(self, trusted: str) -> str:
        """Gives the sentinels and the template's control tokens their secret names, which no user can write."""
        names = "|".join(map(re.escape, sorted(self._secret_names, key=len, reverse=True)))
        return re.sub(names, lambda match: self._secret_names[match[0]], trusted)

    def encode_protected(self, texts: list[str]) -> list[list[int]]:
        """Returns the ids of texts in which only the secret names are control tokens."""
        return [[self._true_ids.get(token, token) for token in ids] for ids in self.encode_user_text(texts)]

    def encode_trusted(self, text: str) -> list[int]:
        """Returns the ids of text that no user wrote, control tokens and all."""
        return list(self._whole.encode(text, add_special_tokens=False).ids)

    def decode(self, tokens: list[int]) -> str:
        return str(self._whole.decode(tokens, skip_special_tokens=False))

    def encode_user_text(self, texts: list[str]) -> list[list[int]]:
        """Returns the ids of each text by itself, with no control token among them."""
        encoded: list[list[int]] = []
        total = 0
        for batch in _batches(texts):
            check_total(int(_CERTAIN_SHARE * total))
            for text in batch:
                self._check_fits(text)
            encoded += self._encoder(batch)
            total += sum(map(len, encoded[-len(batch) :]))
        if not all(map(self._controls.isdisjoint, encoded)):
            raise UnsupportedRequestError("This model's tokenizer cannot read a control token's name as text.")
        return encoded

    def _check_fits(self, text: str) -> None:
        """Refuses text that is far too long, after reading little more of it than the context holds."""
        plausible = max(_BYTES_PER_TOKEN * self.context_limit, QUICK_CHARACTERS)
        if len(text[:plausible].encode()) < plausible:
            return
        counted = 0
        for start in range(0, len(text), _SLICE_CHARACTERS):
            counted += len(self._encoder([text[start : start + _SLICE_CHARACTERS]])[0])
            if (least := int(_CERTAIN_SHARE * counted)) > self.context_limit:
                raise TooLongError(
                    f"The state or a question needs about {max(least, self.estimate_tokens(text))} tokens, but this "
                    f"model's maximum context length is {self.context_limit}. Shorten it."
                )

    def estimate_tokens(self, text: str) -> int:
        """Returns about how many tokens a text has, in a time that does not grow with its length."""
        if len(text) <= _SAMPLES * _SAMPLE_CHARACTERS:
            return len(self._encoder([text])[0])
        starts = (len(text) * at // _SAMPLES for at in range(_SAMPLES))
        samples = self._encoder([text[start : start + _SAMPLE_CHARACTERS] for start in starts])
        return sum(map(len, samples)) * len(text) // (_SAMPLES * _SAMPLE_CHARACTERS)

    def _opened(self, ids: list[int]) -> list[int]:
        return self._opening + ids[1:] if self._opening else ids

    def _closed(self, ids: list[int]) -> list[int]:
        return ids[:-1] + self._closing if self._closing else ids

    def encode(
        self, state: str, questions: Sequence[str], *, is_json: bool = False, opening: str | None = None
    ) -> list[Part]:
        """Returns each question's prompt, with the ids that it would have if it were tokenized whole."""
        joint = self._cut.joint
        head_text = self._lead + (self._cut.opening if opening is None else opening) + state + joint
        tail_texts = [self._cut.after_joint + question + self._trail for question in questions]
        head, *tails = self.encode_user_text([head_text, *(joint + text for text in tail_texts)])
        head = self._opened(head)
        # The prefix stops where the state does, so that it is also a prefix of the state's next turn.
        shared = max(0, len(head) - len(self._joint) - (JSON_CLOSING_TOKENS if is_json else 0))
        prefix, rest, cut = Prefix(head[:shared]), head[shared:], len(self._joint)

        parts, uncut = [], 0
        for tail, text in zip(tails, tail_texts, strict=True):
            # Two BPE sequences join into the tokenization of their joined text if the two tokens at
            # the seam stay apart. Tokenizing each tail behind the joint shows whether they do.
            if self._can_cut and tail[:cut] == self._joint and head[-1] == self._joint[-1]:
                parts.append((prefix, rest + self._closed(tail[cut:])))
                continue
            whole = self._closed(self._opened(self.encode_user_text([head_text + text])[0]))
            check_total(uncut := uncut + len(whole))
            parts.append((prefix, whole[shared:]) if whole[:shared] == prefix.tokens else (Prefix([]), whole))
        return parts

    def fewest_tokens(self, characters: int) -> int:
        return characters // self._longest_token

    def labels(self, words: Sequence[str]) -> list[int | None]:
        """Returns the token that each word is when it directly follows a prompt; None if it is not one token."""
        texts = [self._after + word for word in ("", *words)]
        prompt, *answered = (e.ids for e in self._whole.encode_batch_fast(texts, add_special_tokens=False))
        return [ids[-1] if ids and ids[:-1] == prompt else None for ids in answered]

    def codes(self) -> dict[int, str]:
        """Returns the first 255 codes of A...Z, AA...ZZ that are single tokens, keyed by their token."""
        found: dict[int, str] = {}
        for code, label in zip(_CODES, self.labels(_CODES), strict=True):
            if label is not None and len(found) < MAX_OPTIONS:
                found.setdefault(label, code)
        return found


def _batches(texts: list[str]) -> Iterator[list[str]]:
    start = characters = 0
    for end, text in enumerate(texts, 1):
        characters += len(text)
        if characters >= QUICK_CHARACTERS or end == len(texts):
            yield texts[start:end]
            start, characters = end, 0


class OverTotalError(Exception):
    """Stops the writing of a request's prompts. The planner then works out what to tell the user."""

    def __init__(self, counted: int) -> None:
        self.counted, self.limit = counted, MAX_TOKENS


def check_total(tokens: int) -> None:
    if tokens > MAX_TOKENS:
        raise OverTotalError(tokens)


def prepend_images(images: Images, parts: Sequence[Part], replaced: Sequence[int] = ()) -> list[Part]:
    """Returns the prompts with the images' tokens at their start, in place of `replaced`."""
    prefixes: dict[Prefix, Prefix] = {}
    result, cut = [], len(replaced)
    for prefix, suffix in parts:
        if (missing := cut - len(prefix.tokens)) > 0:
            prefix, suffix = Prefix(prefix.tokens + suffix[:missing]), suffix[missing:]
        if prefix not in prefixes:
            if prefix.tokens[:cut] != list(replaced):
                raise UnsupportedRequestError("This model's tokenizer cannot keep this state apart from an image.")
            prefixes[prefix] = Prefix(images.tokens + prefix.tokens[cut:], images)
        result.append((prefixes[prefix], suffix))
    return result


def load_tokenizer(source: Source) -> Any:
    import transformers

    note = Note(source, "the tokenizer's class")
    try:
        loader = getattr(transformers, note.read() or "AutoTokenizer")
        tokenizer = loader.from_pretrained(source.folder, trust_remote_code=False)
    except Exception as error:
        raise source.refuse("tokenizer.json", f"the tokenizer cannot be loaded ({one_line(error)})") from error
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise source.refuse("tokenizer.json", "the file is missing")
    # Given no vocabulary, transformers builds a tokenizer that has little but its special tokens.
    if tokenizer.vocab_size <= 2 * len(tokenizer.all_special_ids):
        names = sorted(set(tokenizer.vocab_files_names.values()) - {"tokenizer.json"})
        raise source.refuse(
            "tokenizer.json", f"the model has no vocabulary. Add this file, or {' and '.join(names) or 'its like'}"
        )
    note.write(type(tokenizer).__name__)
    return tokenizer


def _is_tag(name: str, template: str) -> bool:
    """Not every control token is marked special (Qwen's `<think>`), and some added tokens are just words."""
    return bool(re.fullmatch(r"<\|.+\|>", name)) or (name[:1] in "<[" and (not template or name in template))


def _reading_as_text(tokenizer: Tokenizer, controls: dict[int, AddedToken]) -> Tokenizer:
    """Returns a copy that spells out the names of control tokens, as it would any other text."""
    description = json.loads(tokenizer.to_str())
    # It would only add special tokens, and fastokens does not know every kind.
    description["post_processor"] = None
    for token in description["added_tokens"]:
        token["special"] = token["id"] in controls
    if (model := description["model"])["type"] == "Unigram":
        # Such a vocabulary has the control tokens among its pieces, and would find them in any text.
        hidden = {i for i in controls if i < len(model["vocab"]) and i != model["unk_id"]}
        for i in hidden:
            model["vocab"][i][0] = secrets.token_hex(16)
        description["added_tokens"] = [token for token in description["added_tokens"] if token["id"] not in hidden]
    spelling = Tokenizer.from_str(json.dumps(description))
    spelling.encode_special_tokens = True
    return spelling
