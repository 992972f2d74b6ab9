"""Tokens that a model's tokenizer gains."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from treadle.base.errors import InputError, brief
from treadle.base.files import parse_object
from treadle.model.folders import TOKENIZER_CONFIG
from treadle.model.tokenizer import Tokenizer

NewRows = list[tuple[int, list[int]]]
"""Each token's id, with the ids that spelt it before."""
_FILE, _LIST = "tokenizer.json", "added_tokens.json"
_FLAGS = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)


def add_tokens(files: dict[str, bytes], tokenizer: Tokenizer, tokens: Sequence[str]) -> NewRows:
    """Writes those that `tokenizer` lacks into the `files` that it was made from."""
    fresh = [token for token in dict.fromkeys(tokens) if tokenizer.token_id(token) is None]
    spellings = [tokenizer.split(token)[0] for token in fresh]
    for token, spelling in zip(fresh, spellings, strict=True):
        if len(spelling) == 1 and tokenizer.decode(spelling, special=True) == token:
            raise InputError(f"{brief(token)} is one token already")
    if not fresh:
        return []
    added = dict(enumerate(fresh, max(tokenizer.vocabulary()) + 1))
    content = {
        name: parse_object(files.get(name, b"{}"), name)
        for name in (_FILE, TOKENIZER_CONFIG, _LIST)
    }
    entries = {number: {"content": token, **_FLAGS} for number, token in added.items()}
    if _FILE in files:
        listed = tokenizer.added_entries() + [{"id": n, **entry} for n, entry in entries.items()]
        files[_FILE] = _encoded(content[_FILE] | {"added_tokens": listed})
    if "added_tokens_decoder" in content[TOKENIZER_CONFIG]:
        content[TOKENIZER_CONFIG]["added_tokens_decoder"] |= entries
        files[TOKENIZER_CONFIG] = _encoded(content[TOKENIZER_CONFIG])
    if _FILE not in files or files.keys() & {_LIST, "tokenizer.model"}:
        files[_LIST] = _encoded(content[_LIST] | {token: n for n, token in added.items()})
    return list(zip(added, spellings, strict=True))


def gained_tokens(files: Mapping[str, bytes], base: Tokenizer) -> list[str]:
    """Those that an adapter's tokenizer has beyond its base's, in order."""
    own = Tokenizer(files).added if _FILE in files else {}
    return [token for _, token in sorted(own.items()) if base.token_id(token) is None]


def _encoded(content: dict[str, Any]) -> bytes:
    return json.dumps(content, ensure_ascii=False, indent=2).encode()
