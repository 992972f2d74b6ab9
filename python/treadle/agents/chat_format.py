"""A model's way to chat: from messages to ids, and from sampled ids to a message."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from pydantic_core import from_json

from treadle.agents.call_formats import FORMATS, TAGGED_JSON, CallFormat, Calls, Schemas
from treadle.base.errors import InputError
from treadle.data.encode import APART, encode_after_answer, encode_prompt
from treadle.data.fields import all_text
from treadle.data.forms import Conversation, Message
from treadle.data.rendering import render_example
from treadle.model.digest import digest_of
from treadle.model.source import Source

_THOUGHTS = {"<think>": "</think>", "[THINK]": "[/THINK]", "<|channel>thought": "<channel|>"}
_HARMONY = "<|message|>"
# A tag that ordinary tokens have spelt out begins with one of these while it is parsed.
_DEFUSED = {"<": "\ufdd4", "[": "\ufdd5"}
_RESTORED = str.maketrans({mark: first for first, mark in _DEFUSED.items()})
_PROBE = {"x": "a b", "y": 2}
_PROBE_SCHEMA = {"x": {"type": "string"}, "y": {"type": "integer"}}


def tool_call(name: str, arguments: dict[str, Any], *told_apart_by: Any) -> dict[str, Any]:
    """Mistral's templates insist on an id of nine letters and digits."""
    function = {"name": name, "arguments": arguments}
    return {"id": digest_of([name, *told_apart_by])[:9], "type": "function", "function": function}


class ChatFormat:
    def __init__(self, source: Source) -> None:
        self._source, self._tokenizer = source, source.tokenizer
        added = self._tokenizer.added
        self._unspoken = [added[token] for token in source.unspoken if token in added]

    @cached_property
    def _written(self) -> CallFormat | None:
        """The format that reads back a call as the template writes it."""
        answer = Message("assistant", calls=[tool_call("probe", _PROBE)])
        with suppress(InputError):
            chat = Conversation([Message("user", "q"), answer], 2)
            text, (turn,), _ = render_example(chat, self._source)
            text = self._before_stop(text[turn.start :])
            for known in FORMATS:
                if _read(known, self._thought(text)[1], {"probe": _PROBE_SCHEMA})[1] == [
                    ("probe", _PROBE)
                ]:
                    return known
        return None

    @cached_property
    def _most_calls(self) -> int | None:
        """In one answer. Some templates have a place for only one."""
        answer = Message("assistant", calls=[tool_call(name, _PROBE) for name in ("f", "g")])
        try:
            render_example(
                self._writable(Conversation([Message("user", "q"), answer], 2)), self._source
            )
        except InputError:
            return 1
        return None

    def require_tools(self) -> CallFormat:
        """Some templates only ask for a format, and leave past calls to the messages' text."""
        if self._written or TAGGED_JSON.opener in self._source.template.text:
            return self._written or TAGGED_JSON
        raise InputError(
            "the chat template writes tool calls in no known form, or not at all; "
            "set data.chat_template to one that does"
        )

    def prompt(self, chat: Conversation, most: int) -> list[int]:
        """Where a template has no place for tools, as DeepSeek's, the chat may describe them."""
        if all(
            name in all_text(chat.messages) for name in _schemas(chat.variables.get("tools") or [])
        ):
            chat = self._without_unread_tools(chat)
        return encode_prompt(self._writable(chat), self._source, most)

    def _without_unread_tools(self, chat: Conversation) -> Conversation:
        is_read = re.search(r"\btools\b", self._source.template.text)
        return chat if is_read else replace(chat, variables=chat.variables | {"tools": None})

    def after(self, chat: Conversation, place: int, sampled: Sequence[int], most: int) -> list[int]:
        """The ids that lead from the answer at `place`, as it was sampled, to the next one."""
        calls = [
            c | {"function": c["function"] | {"arguments": {}}} for c in chat.messages[place].calls
        ]
        answer = Message("assistant", "" if calls else "a", calls=calls)
        short = [Message("user", "q"), answer, *chat.messages[place + 1 :]]
        outline = self._writable(self._without_unread_tools(replace(chat, messages=short)))
        has_stopped = sampled[-1] in self._source.stop_tokens
        return encode_after_answer(outline, self._source, most, has_stopped=has_stopped)

    def _as_text(self, message: Message) -> Message:
        """What a tool has read somewhere must not pass for the template's own tokens."""
        content = message.content
        for tag in self._tags if message.role == "tool" else ():
            content = content.replace(tag, f"{tag[0]}{APART}{tag[1:]}")
        return replace(message, content=content)

    @cached_property
    def _tags(self) -> list[str]:
        tokenizer, markup = self._tokenizer, self._source.template.markup
        return [x for n, x in tokenizer.added.items() if n in tokenizer.special_ids or x in markup]

    def _writable(self, chat: Conversation) -> Conversation:
        chat = replace(chat, messages=list(map(self._as_text, chat.messages)))
        if not any(message.calls for message in chat.messages) or self._written:
            return chat
        opener, closer, _ = self.require_tools()

        def inline(message: Message) -> Message:
            calls = (json.dumps(call["function"], ensure_ascii=False) for call in message.calls)
            parts = [message.content, *(f"{opener}\n{call}\n{closer}" for call in calls)]
            return replace(message, content="\n".join(filter(None, parts)), calls=[])

        return replace(chat, messages=list(map(inline, chat.messages)))

    def read(
        self, text: str, ids: Sequence[int], tools: Sequence[dict[str, Any]], *, is_whole: bool
    ) -> Message:
        """`text` is that of `ids`, after any tag with which the prompt has opened a thought.

        What does not parse as a call stays text, as does a call in an answer that was cut off.
        """
        known = self.require_tools() if tools and is_whole else None
        thought, answer = self._thought(self._defused(text, ids, known) if known else text)
        calls: Calls = []
        if known:
            answer, calls = _read(known, answer, _schemas(tools))
            calls = calls[: self._most_calls]
        made = [tool_call(name, given, list(ids), n) for n, (name, given) in enumerate(calls)]
        return Message("assistant", self._spoken(answer), thought and self._spoken(thought), made)

    def read_start(self, text: str, tools: Sequence[dict[str, Any]]) -> tuple[str, str]:
        """As much of the reasoning and the content as no later token can change."""
        opener = self.require_tools().opener if tools else None
        tags = [*_THOUGHTS, *_THOUGHTS.values(), *([opener] if opener else [])]
        thought, answer = self._thought(before_partial(text, tags))
        if opener:
            answer = answer.partition(opener)[0]
        elif tools and self._spoken(answer).lstrip()[:1] in ("{", "[", "<"):
            answer = ""
        return self._spoken(thought or ""), self._spoken(answer).rstrip()

    def _thought(self, text: str) -> tuple[str | None, str]:
        """The reasoning, if any, and the rest."""
        if _HARMONY in self._source.template.markup:
            return _channels(text)
        for opener, closer in _THOUGHTS.items():
            if text.lstrip().startswith(opener):
                thought, _, answer = text.lstrip().removeprefix(opener).partition(closer)
                return thought.strip(), answer.lstrip()
        return None, text

    def _defused(self, text: str, ids: Sequence[int], known: CallFormat) -> str:
        """A tag that has a token of its own counts only as that token."""
        tokenizer = self._tokenizer
        for tag in (known.opener, known.closer):
            token = tokenizer.token_id(tag)
            if token not in tokenizer.added or text.count(tag) <= list(ids).count(token):
                continue
            spelt = (
                tokenizer.decode(ids[: at + 1], special=True)
                for at, x in enumerate(ids)
                if x == token
            )
            real, (text, *rest) = {start.count(tag) for start in spelt}, text.split(tag)
            for number, piece in enumerate(rest, 1):
                text += (tag if number in real else _DEFUSED[tag[0]] + tag[1:]) + piece
        return text

    def _before_stop(self, text: str) -> str:
        for token in self._source.stop_tokens:
            text = text.partition(self._tokenizer.added.get(token, "\0"))[0]
        return text

    def _spoken(self, text: str) -> str:
        for tag in self._unspoken:
            text = text.replace(tag, "")
        return text.translate(_RESTORED)


def before_partial(text: str, tags: Sequence[str]) -> str:
    """Without an end that may yet become one of the tags."""
    end = len(text)
    for tag in tags:
        at = text.find(tag[0], max(0, len(text) - len(tag) + 1), end)
        while at >= 0 and not tag.startswith(text[at:]):
            at = text.find(tag[0], at + 1, end)
        end = end if at < 0 else at
    return text[:end]


def _channels(text: str) -> tuple[str | None, str]:
    """gpt-oss writes several messages, each with a header that says whom it is for."""
    thought, answer = "", ""
    for message in text.split("<|end|>"):
        header, found, body = message.partition(_HARMONY)
        if "to=functions." in header:
            answer += message[message.index("to=functions.") :]
        elif "analysis" in header and found:
            thought += body
        elif found or not re.match(r"\s*(<\||to=|to?$|$)", header):
            answer += body if found else header
    return thought.strip() or None, answer


def _schemas(tools: Sequence[dict[str, Any]]) -> Schemas:
    found: dict[str, dict[str, Any]] = {}
    for tool in tools:
        with suppress(KeyError, TypeError, ValueError):
            name = str(tool["function"]["name"])
            found[name] = {}
            found[name] |= tool["function"]["parameters"]["properties"]
    return found


def _read(known: CallFormat, text: str, schemas: Schemas) -> tuple[str, Calls]:
    """The text around the calls, and those."""
    content, *blocks = text.split(known.opener) if known.opener else ("", text)
    calls: Calls = []
    for block in blocks:
        body, _, after = block.partition(known.closer) if known.closer else (block, "", "")
        try:
            found = known.read(body.translate(_RESTORED), schemas)
            from_json(json.dumps(found), allow_inf_nan=False)  # It also refuses deep nesting.
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return text, []
        if not found or not all(isinstance(n, str) and n and isinstance(a, dict) for n, a in found):
            return text, []
        content, calls = content + after, calls + found
    return content.rstrip() if calls else text, calls
