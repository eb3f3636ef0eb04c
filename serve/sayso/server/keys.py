"""Bearer keys, from the environment and from a file that may change while the server runs."""

import hashlib
import hmac
import logging
import math
import os
import re
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from sayso.errors import AuthenticationError, RateLimitError, SettingsError, one_line
from sayso.operation import metrics
from sayso.operation.reloading import Reloader
from sayso.operation.settings import NAME_PATTERN, Settings
from sayso.server.key_lines import KeyLines, entry_of
from sayso.server.rates import Rates

VARIABLE = "SAYSO_API_KEYS"
_OPTIONS = {
    "tenant": r"[\w.@-]{1,64}",
    "rate": r"(?=.*[1-9])[0-9]{1,9}(\.[0-9]{1,6})?",
    "priority": "low|normal",
    "models": f"{NAME_PATTERN}(,{NAME_PATTERN})*",
}


@dataclass(frozen=True, slots=True)
class Key:
    """A key's digest and options. The secret itself is not kept."""

    digest: bytes
    # The caches are salted with this.
    tenant: str
    name: str | None
    rate: float | None
    low_priority: bool
    # The models and routes that it may ask. With none, it may ask them all.
    models: frozenset[str] = frozenset()

    def may_ask(self, name: str) -> bool:
        return not self.models or name in self.models


def _parse(entry: bytes) -> Key:
    """Parses a key and its options. An error quotes nothing, since any word may be a key."""
    secret, *words = entry.split()
    options = dict(word.decode("latin-1").partition("=")[::2] for word in words)
    if len(options) < len(words) or not all(re.fullmatch(_OPTIONS.get(k, "(?!)"), v) for k, v in options.items()):
        raise ValueError(
            "after the key come only tenant=NAME, rate=REQUESTS_A_SECOND, priority=low and models=NAME,NAME, each once"
        )
    if secret.decode("latin-1").partition("=")[0] in _OPTIONS:
        raise ValueError("the key comes before its options")
    digest, name, rate = hashlib.sha256(secret).digest(), options.get("tenant"), options.get("rate")
    tenant = hashlib.sha256(b"name " + name.encode() if name else b"key " + digest).hexdigest()[:32]
    models = frozenset(options["models"].split(",") if "models" in options else ())
    return Key(digest, tenant, name, float(rate) if rate else None, options.get("priority") == "low", models)


def _parse_all(entries: Iterable[bytes], where: str) -> tuple[list[Key], list[str]]:
    keys: dict[bytes, Key] = {}
    problems = []
    for number, entry in enumerate(entries, 1):
        if entry := entry_of(entry):
            try:
                key = _parse(entry)
                if keys.setdefault(key.digest, key) != key:
                    raise ValueError("this key is listed before, with other options")
            except ValueError as error:
                problems.append(f"{where} {number}: {error}.")
    return list(keys.values()), problems


def from_environment() -> list[Key]:
    keys, problems = _parse_all(re.split(rb"[,\n]", os.environb.get(VARIABLE.encode(), b"")), f"{VARIABLE}, entry")
    if problems or (VARIABLE in os.environ and not keys):
        raise SettingsError(problems[0] if problems else f"{VARIABLE} is set, and has no key.")
    if any(key.models for key in keys):
        raise SettingsError(f"A key with models= belongs in api_keys_file, because in {VARIABLE} a comma starts a key.")
    return keys


def check_features_route(settings: Settings, *, has_keys: bool) -> None:
    if settings.features_route and not has_keys:
        raise SettingsError(
            f"Setting features_route needs keys, because features say more about the model than answers do. Set "
            f"{VARIABLE} or api_keys_file."
        )


class Keys:
    """The keys that a server accepts, and their rate limits."""

    def __init__(
        self,
        path: str | None,
        fixed: Sequence[Key] = (),
        record: metrics.Recorder = metrics.discard,
        *,
        strict: bool = True,
    ) -> None:
        """With `strict`, a broken line is an error. Without, its key is left out, as in a running server."""
        self._fixed, file = fixed, Path(path).expanduser() if path else None
        self._inode: int | None = None
        self._lines, self._keys = KeyLines(), list(fixed)
        self.rates = Rates()
        self.reloader = Reloader("keys", self._reload, record, file)
        problems = self._read(file) if file else []
        if strict and (problems or not self._keys):
            problem = problems[0] if problems else f"{path} has no key. Write one on each line."
            raise SettingsError(f"Setting api_keys_file: {problem}")

    def check(self, given: str | None) -> Key:
        if not given:
            raise AuthenticationError("This server needs a key. Send it as 'Authorization: Bearer KEY'.")
        # Header values arrive decoded as Latin-1.
        digest = hashlib.sha256(given.encode("latin-1")).digest()
        if not (found := [key for key in self._keys if hmac.compare_digest(digest, key.digest)]):
            raise AuthenticationError("The key is not one of this server's.")
        return found[0]

    @property
    def has_rates(self) -> bool:
        return any(key.rate for key in self._keys)

    def spend(self, key: Key) -> None:
        if refusal := self.refusal(key, is_first=True):
            raise refusal

    def refusal(self, key: Key, *, is_first: bool = False) -> RateLimitError | None:
        """Counts one state of a request, or returns its error. A tenant's keys with one rate share a bucket."""
        if key.rate and (wait := self.rates.take((key.tenant, key.rate), time.monotonic(), is_first=is_first)):
            return RateLimitError(f"This key may send {key.rate:g} requests a second.", math.ceil(wait))
        return None

    async def _reload(self, file: Path) -> None:
        for problem in self._read(file):
            logging.getLogger("sayso").warning("A line of the keys' file is refused. %s", problem)

    def _read(self, path: Path) -> list[str]:
        """Takes the file's keys, and returns what is wrong with the lines that it leaves out."""
        try:
            with path.open("rb") as file:
                text, earlier_inode, self._inode = file.read(), self._inode, os.fstat(file.fileno()).st_ino
        except OSError as error:
            raise SettingsError(f"Setting api_keys_file: cannot read it ({one_line(error)}).") from None
        entries, refusal = self._lines.update(text, in_place=self._inode == earlier_inode)
        keys, problems = _parse_all(entries, f"{path}, line")
        if refusal:
            problems.append(f"{path}, {refusal}. If it is whole, end it with a newline.")
        self._keys = [*self._fixed, *keys]
        return problems
