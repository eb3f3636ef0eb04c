"""Chat prompts as token ids: the state is tokenized once, and users' text stays text."""

import json
import re
import secrets
from collections.abc import Sequence
from datetime import date
from typing import Any

from tokenizers import AddedToken, Tokenizer

from sayso.checkpoint.source import Source
from sayso.engines.protocol import Prefix
from sayso.errors import UnsupportedRequestError, one_line
from sayso.formats.encoder import Encoder

# The user message is OPENING + state + JOINT + AFTER_JOINT + question. It is cut after JOINT, where
# the text on both sides is ours.
OPENING = "State:\n"
JOINT = "\n\nQuestion"
AFTER_JOINT = ":\n"
# The tokens that close a JSON state, and that change when it gains an element.
_JSON_CLOSING_TOKENS = 2
# Some templates print today's date, which would make replicas disagree.
_TEMPLATE_DATE = date(2026, 1, 1)
_PROBE = ("A probe.", "Is it one?")


class ChatTokenizer:
    """With `exact`, the template must take a system message; else it may open the user message."""

    def __init__(self, source: Source, system: str, *, exact: bool) -> None:
        original = _load(source)
        self._whole = Tokenizer.from_str(original.backend_tokenizer.to_str())
        self._whole.no_truncation()
        self._whole.no_padding()
        self._whole.encode_special_tokens = False

        slot = f"{OPENING}{secrets.token_hex(16)}."
        before, found, after = _render(source, original, system, slot, exact).partition(slot)
        if not found or slot in after:
            raise source.refuse("chat template", "does not write the user's message once, unchanged")
        self._after = after

        added = self._whole.get_added_tokens_decoder()
        controls = {i: token for i, token in added.items() if _is_control(token, str(original.chat_template))}
        self._controls = frozenset(controls) - {original.unk_token_id}
        self._text = _reading_as_text(self._whole, controls)
        self._longest_token = max(map(len, self._whole.get_vocab()))

        # The template's own control tokens are tokenized here, once. Between the last one before the
        # message and the first one after it lies text, which is tokenized together with the message.
        self._opening, self._lead = self._frame(before, controls, last=True)
        self._closing, self._trail = self._frame(after, controls, last=False)
        self._encoder = Encoder(self._text, [(self._lead + OPENING, JOINT), (JOINT + AFTER_JOINT, self._trail)])
        self._joint = self._encode([JOINT])[0]
        self._can_cut = type(self._whole.model).__name__ == "BPE"

        state, question = _PROBE
        text = _render(source, original, system, OPENING + state + JOINT + AFTER_JOINT + question, exact)
        [(prefix, suffix)] = self.encode(state, [question])
        if prefix.tokens + suffix != self._whole.encode(text, add_special_tokens=False).ids:
            raise source.refuse("chat template", "cannot be tokenized with the user's text kept apart from it")

    def _frame(self, text: str, controls: dict[int, AddedToken], *, last: bool) -> tuple[list[int], str]:
        """Splits template text at its `last` or first control token, into ids and the text that is left.

        A stand-in with an unguessable name takes the control token's place beside that text, because
        tokenizers treat the start of a string, and spaces beside an added token, in ways of their own.
        """
        encoding = self._whole.encode(text, add_special_tokens=False)
        positions = [index for index, token in enumerate(encoding.ids) if token in controls]
        if not positions:
            return [], text
        index = positions[-1] if last else positions[0]
        control, name = controls[encoding.ids[index]], f"<{secrets.token_hex(16)}>"
        self._text.add_tokens(
            [AddedToken(name, lstrip=control.lstrip, rstrip=control.rstrip, normalized=control.normalized)]
        )
        if last:
            return encoding.ids[: index + 1], name + text.rpartition(control.content)[2]
        return encoding.ids[index:], text.partition(control.content)[0] + name

    def _encode(self, texts: list[str]) -> list[list[int]]:
        encoded = self._encoder(texts)
        if not all(map(self._controls.isdisjoint, encoded)):
            raise UnsupportedRequestError("This model's tokenizer cannot read a control token's name as text.")
        return encoded

    def _opened(self, ids: list[int]) -> list[int]:
        return self._opening + ids[1:] if self._opening else ids

    def _closed(self, ids: list[int]) -> list[int]:
        return ids[:-1] + self._closing if self._closing else ids

    def encode(self, state: str, questions: Sequence[str], *, is_json: bool = False) -> list[tuple[Prefix, list[int]]]:
        """Each question's prompt, as the prefix that they share and a suffix of its own."""
        head_text = self._lead + OPENING + state + JOINT
        tail_texts = [AFTER_JOINT + question + self._trail for question in questions]
        head, *tails = self._encode([head_text, *(JOINT + text for text in tail_texts)])
        head = self._opened(head)
        # The prefix stops where the state does, so that it is also a prefix of the state's next turn.
        shared = max(0, len(head) - len(self._joint) - (_JSON_CLOSING_TOKENS if is_json else 0))
        prefix, rest, cut = Prefix(head[:shared]), head[shared:], len(self._joint)

        parts = []
        for tail, text in zip(tails, tail_texts, strict=True):
            # Two BPE sequences join into the tokenization of their joined text if the two tokens at
            # the seam stay apart. Tokenizing each tail behind the joint shows whether they do.
            if self._can_cut and tail[:cut] == self._joint and head[-1] == self._joint[-1]:
                parts.append((prefix, rest + self._closed(tail[cut:])))
                continue
            whole = self._closed(self._opened(self._encode([head_text + text])[0]))
            parts.append((prefix, whole[shared:]) if whole[:shared] == prefix.tokens else (Prefix([]), whole))
        return parts

    def fewest_tokens(self, characters: int) -> int:
        return characters // self._longest_token

    def labels(self, words: Sequence[str]) -> list[int | None]:
        """The token that each word is when it directly follows a prompt; None if it is not one token."""
        texts = [self._after + word for word in ("", *words)]
        prompt, *answered = (e.ids for e in self._whole.encode_batch_fast(texts, add_special_tokens=False))
        return [ids[-1] if ids and ids[:-1] == prompt else None for ids in answered]


def _load(source: Source) -> Any:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(source.folder, trust_remote_code=False)
    except Exception as error:
        raise source.refuse("tokenizer.json", f"the tokenizer cannot be loaded ({one_line(error)})") from error
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise source.refuse("tokenizer.json", "the file is missing")
    if not tokenizer.chat_template:
        raise source.refuse("tokenizer_config.json", "there is no chat_template, so this is not a chat model")
    return tokenizer


def _render(source: Source, tokenizer: Any, system: str, user: str, exact: bool) -> str:
    forms = [[{"role": "system", "content": system}, {"role": "user", "content": user}]]
    if not exact:
        forms.append([{"role": "user", "content": f"{system}\n\n{user}"}])
    reason = "it leaves the system message out"
    for messages in forms:
        try:
            text: str = tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=True,
                enable_thinking=False,
                strftime_now=_TEMPLATE_DATE.strftime,
            )
        except Exception as error:
            reason = one_line(error)
            continue
        if system in text:
            return text
    raise source.refuse("chat template", f"cannot be rendered ({reason})")


def _is_control(token: AddedToken, template: str) -> bool:
    """Not every control token is marked special (Qwen's `<think>`), and some added tokens are just words."""
    name = token.content
    return bool(token.special or re.fullmatch(r"<\|.+\|>", name) or (name[:1] in "<[" and name in template))


def _reading_as_text(tokenizer: Tokenizer, controls: dict[int, AddedToken]) -> Tokenizer:
    """A copy that spells out the names of control tokens, as it would any other text."""
    description = json.loads(tokenizer.to_str())
    for token in description["added_tokens"]:
        token["special"] = token["id"] in controls
    copy = Tokenizer.from_str(json.dumps(description))
    copy.encode_special_tokens = True
    return copy
