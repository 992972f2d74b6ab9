"""The secret that a run's processes prove to each other under a launcher. It is never sent.

Each process derives it from a key that the user has on every host, and from a public ticket.
"""

import hmac
import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from treadle.base.errors import InputError, naming

_VARIABLE, _FILE = "TREADLE_SECRET", "~/.treadle/secret"
_SHORTEST = 16


def new_ticket() -> str:
    nonce = secrets.token_hex()
    return f"{nonce}:{_derive('check', nonce)}"


def secret_of(ticket: str) -> str:
    """Empty for the empty ticket of processes that share a host and a parent."""
    if not ticket:
        return ""
    nonce, _, check = ticket.partition(":")
    if check != _derive("check", nonce):
        raise InputError(
            f"this host's secret is not that of rank 0's; give every host the same {_FILE}, "
            f"or set {_VARIABLE} to the same text on all"
        )
    return _derive("secret", nonce)


def _derive(purpose: str, nonce: str) -> str:
    return hmac.new(_key(), f"{purpose}/{nonce}".encode(), "sha256").hexdigest()


def _key() -> bytes:
    if key := os.environb.get(_VARIABLE.encode()):
        name = _VARIABLE
    else:
        with naming(f"{_FILE} cannot be kept, so set {_VARIABLE} on every host"):
            key, name = _stored_key(Path(_FILE).expanduser()), _FILE
    if len(key) < _SHORTEST:
        raise InputError(f"{name} should hold at least {_SHORTEST} characters")
    return key


def _stored_key(file: Path) -> bytes:
    if not file.exists():
        file.parent.mkdir(mode=0o700, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=file.parent) as new:
            print(secrets.token_hex(), file=new, flush=True)
            with suppress(FileExistsError):  # Another process was quicker.
                os.link(new.name, file)
    return file.read_bytes().strip()
