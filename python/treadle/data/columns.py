"""A row's columns under treadle's names, from other spellings, data.columns, ShareGPT or Alpaca."""

import ast
import re
import warnings
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from treadle.data.records import as_bytes, parse, serialize
from treadle.errors import InputError, brief, suggest

Columns = dict[str, Any]
IGNORE = -100  # The label of a token that is no target.
_FORMS = ("input_ids", "messages", "prompt", "text")  # A row's own, which need no conversion.
IDS = ("input_ids", "labels", "attention_mask")
_STRUCTURED = ("messages", "tools", *IDS, "chat_template_kwargs")
COLUMNS = ("text", "prompt", "completion", *_STRUCTURED)
_STARTS = (*_FORMS, "conversations", "user", "instruction")
_QUESTIONS = ("prompt", "user", "instruction")
_ANSWERS = ("completion", "assistant", "output")
_PARTS = ("conversations", "system", "user", "assistant", "instruction", "input", "output")
READ = (*COLUMNS, *_PARTS, "history")  # Any other column is for reward functions alone.
_CHAT_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")
_MAX_LITERAL = 1 << 20  # Python's parser takes hundreds of bytes for each that it reads.


def fold(name: str) -> str:
    """The same for every way to type a column's name."""
    return "_".join(name.lower().split())


@dataclass(frozen=True)
class _Plan:
    """How to read the rows that have one list of keys."""

    keys: dict[str, str]
    """By column."""
    structured: list[str]
    parts: dict[str, str]
    """The columns from which a chat can be made, by their folded names."""


class Naming:
    """`mapping` is data.columns: by the name that treadle or a reward reads, the file's."""

    def __init__(self, mapping: Mapping[str, str]) -> None:
        self._mapping = dict(mapping)
        self._answers = self._mapping.keys() & _ANSWERS
        self._plan = lru_cache(1024)(self._make_plan)
        self.headers = {*_STARTS, "completion", *map(fold, mapping.values())}
        self.seen: dict[str, None] = {}
        """The columns of all the rows so far, in order."""

    def _make_plan(self, given: tuple[str, ...]) -> _Plan:
        keys: dict[str, str] = {}
        by_fold = {fold(key): key for key in given}
        outranked = self._outranked(by_fold)
        for key in given:
            name = fold(key) if fold(key) in COLUMNS and fold(key) not in given else key
            if fold(key) not in outranked:
                keys[name] = key
        for name, wanted in self._mapping.items():
            keys.pop(name, None)
            if found := (wanted if wanted in given else by_fold.get(fold(wanted))):
                keys[name] = found
        self.seen |= dict.fromkeys(keys)
        parts = {fold(name): name for name in keys if fold(name) in (*_PARTS, "history")}
        if self._answers:
            parts = {
                p: name for p, name in parts.items() if p in self._answers or p not in _ANSWERS
            }
        return _Plan(keys, [name for name in _STRUCTURED if name in keys], parts)

    def _outranked(self, own: Iterable[str]) -> Collection[str]:
        """The columns of a row that would be read in place of the mapped ones."""
        if any(name in self._mapping for name in _STARTS):
            return _STARTS
        if self._answers - {"output"} and any(name in _QUESTIONS for name in own):
            return {*_STARTS} - {*_QUESTIONS}
        return ()

    def read_from(self, given: tuple[str, ...]) -> list[tuple[str, str]]:
        """For a row with these keys, each name of READ that it has, with its key."""
        plan = self._plan(given)
        own = [(name, key) for name, key in plan.keys.items() if name in COLUMNS]
        return own + [(part, plan.keys[name]) for part, name in plan.parts.items()]

    def columns(self, value: Any) -> Columns:
        """Without those that are null, or NaN as pandas writes it."""
        if not isinstance(value, dict):
            raise InputError(f"a row is a JSON object, not {brief(value)}")
        plan = self._plan(tuple(value))
        row = {
            name: item
            for name, key in plan.keys.items()
            if (item := value[key]) is not None and item == item
        }
        for name in plan.structured:
            if type(text := row.get(name)) is str:
                row[name] = embedded(text)
                if row[name] is None:
                    del row[name]
        if isinstance(prompt := row.get("prompt"), str) and _CHAT_AS_TEXT.match(prompt):
            _read_chats(row)
        if plan.parts:
            parts = {part: row[name] for part, name in plan.parts.items() if name in row}
            if row.keys().isdisjoint(_FORMS):
                row |= _chat_from(parts)
            else:
                self._add_mapped(row, parts)
        return row

    def _add_mapped(self, row: Columns, parts: Columns) -> None:
        """To a row that has a form of its own."""
        if "assistant" in self._mapping and "assistant" in parts:
            row["completion"] = _said(parts, "assistant")
        if "system" in self._mapping and "system" in parts:
            if not any(isinstance(row.get(name), list) for name in ("messages", "prompt")):
                raise InputError(
                    "data.columns.system needs a chat, and this row is none; "
                    "name its question too, as in data.columns={system: rules, user: prompt}"
                )
            _add_system(row, parts)

    def check_used(self, available: Iterable[str]) -> None:
        """Refuses a mapping from a column that no row has."""
        for name, wanted in self._mapping.items():
            if name not in self.seen:
                hint = suggest(wanted, available)
                raise InputError(f"data.columns.{name}: no row has a column {wanted}{hint}")


def any_embedded(name: str, texts: Iterable[str]) -> bool:
    """Whether `Naming.columns` would parse one of these texts in the column `name`."""
    if name == "prompt":
        return any(map(_CHAT_AS_TEXT.match, texts))
    return name in (*_STRUCTURED, "conversations", "history")


def embedded(text: str) -> Any:
    """A list or object in a cell, as JSON or as pandas prints it. Other text is left as it is."""
    try:
        return parse(as_bytes(text)) if text.strip() else None
    except InputError:
        if len(text) > _MAX_LITERAL or not text.lstrip().startswith(("[", "{")):
            return text
    try:
        with warnings.catch_warnings(action="ignore"):
            return parse(serialize(ast.literal_eval(text.strip())))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text


def _read_chats(row: Columns) -> None:
    for name in ("prompt", "completion"):
        if isinstance(text := row.get(name), str) and _CHAT_AS_TEXT.match(text):
            row[name] = embedded(text)
            if isinstance(row[name], str):
                raise InputError(f"{name} starts as a list of messages, but is not valid JSON")


def _said(parts: Columns, name: str) -> str:
    value = parts[name]
    if type(value) not in (str, int, float):
        raise InputError(f"{name} should be a string, not {brief(value)}")
    return str(value)


def _listed(value: Any) -> Any:
    return embedded(value) if isinstance(value, str) else value


def _chat_from(parts: Columns) -> Columns:
    made: Columns = {}
    if "conversations" in parts:
        made["messages"] = _listed(parts["conversations"])
    elif "user" in parts and "instruction" in parts:
        raise InputError(
            "both user and instruction could be the question; "
            "choose one, as in data.columns={instruction: instruction}"
        )
    elif "user" in parts or "instruction" in parts:
        question = _said(parts, "user" if "user" in parts else "instruction")
        if "input" in parts and "user" not in parts and (given := _said(parts, "input")).strip():
            question += f"\n\n{given}"
        earlier = _history(parts) if "history" in parts else []
        made["prompt"] = [*earlier, {"role": "user", "content": question}]
        if (answer := "assistant" if "assistant" in parts else "output") in parts:
            made["completion"] = [{"role": "assistant", "content": _said(parts, answer)}]
    if "system" in parts:
        _add_system(made, parts)
    return made


def _history(parts: Columns) -> list[Columns]:
    pairs = _listed(parts["history"]) or []
    if not isinstance(pairs, list) or any(not isinstance(p, list) or len(p) != 2 for p in pairs):
        raise InputError(f"history should be a list of [question, answer], not {brief(pairs)}")
    return [
        {"role": role, "content": content}
        for pair in pairs
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]


def _add_system(row: Columns, parts: Columns) -> None:
    for name in ("messages", "prompt"):
        if isinstance(chat := row.get(name), list) and (system := _said(parts, "system")):
            first = chat[0] if chat and isinstance(chat[0], dict) else {}
            if "system" not in (first.get("role"), first.get("from")):
                row[name] = [{"role": "system", "content": system}, *chat]
