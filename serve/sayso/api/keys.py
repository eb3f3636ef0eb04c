"""Bearer keys, from a file that may change while the server runs."""

import hashlib
import hmac
import time
from contextlib import suppress
from pathlib import Path

from sayso.errors import AuthenticationError, SettingsError, one_line

REREAD_SECONDS = 1.0


class Keys:
    def __init__(self, path: str) -> None:
        self._path = Path(path).expanduser()
        self._read_at = time.monotonic()
        try:
            self._digests = self._read()
        except OSError as error:
            raise SettingsError(f"Setting api_keys_file: cannot read it ({one_line(error)}).") from None
        if not self._digests:
            raise SettingsError(f"Setting api_keys_file: {path} has no key. Write one on each line.")

    def check(self, key: str | None) -> None:
        if time.monotonic() - self._read_at >= REREAD_SECONDS:
            self._read_at = time.monotonic()
            # A file that is being replaced may be missing for a moment.
            with suppress(OSError):
                self._digests = self._read()
        if not key:
            raise AuthenticationError("This server needs a key. Send it as 'Authorization: Bearer KEY'.")
        # Header values arrive decoded as Latin-1.
        digest = hashlib.sha256(key.encode("latin-1")).digest()
        if not sum(hmac.compare_digest(digest, known) for known in self._digests):
            raise AuthenticationError("The key is not one of this server's.")

    def _read(self) -> list[bytes]:
        lines = map(bytes.strip, self._path.read_bytes().removeprefix(b"\xef\xbb\xbf").splitlines())
        return [hashlib.sha256(line).digest() for line in lines if line and not line.startswith(b"#")]
