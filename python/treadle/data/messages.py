"""One message, from any dialect: OpenAI's, ShareGPT's, ms-swift's, axolotl's or Bedrock's."""

import json
import re
from dataclasses import dataclass, field, replace
from typing import Any

from treadle.base.errors import InputError, brief
from treadle.data.cells import as_flag, unpacked
from treadle.data.forms import Message
from treadle.data.tools import read_calls
from treadle.recipe.columns import MEDIA

_Object = dict[str, Any]
_CALLERS = ("function_call", "tool_call")
_ALIASES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai", *_CALLERS), "assistant"),
    **dict.fromkeys(
        ("function", "function_response", "tool_response", "observation", "ipython"), "tool"
    ),
    "developer": "system",
}
_OWN_ROLES = ("developer", "observation", "ipython")
_REASONING = ("reasoning_content", "thinking", "reasoning")
_SWITCHES, _WEIGHTS = ("train", "training"), ("weight", "loss_weight", "loss", "loss_scale")
_SPANS = ("train_detail", "training_detail")
# Bedrock's parts have no type, but one of these keys.
_BEDROCK = ("toolUse", "toolResult", "reasoningContent", "json", "image", "video", "document")
_MEDIA_TYPES = ("image", "image_url", "video", "document")
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)


def read_messages(value: Any, column: str) -> list[Message]:
    listed = unpacked(value, column)
    if not isinstance(listed, list) or not listed:
        raise InputError(f"{column} should be a list of messages, not {brief(value)}")
    messages: list[Message] = []
    for number, given in enumerate(listed, 1):
        try:
            _append(messages, unpacked(given))
        except InputError as error:
            raise InputError(f"message {number} of {column} {error}: {brief(given)}") from None
    return messages


def _append(messages: list[Message], given: Any) -> None:
    fields = {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else {}
    if fields.keys() == {"human", "assistant"}:  # ms-swift's pairs.
        _append(messages, {"role": "user", "content": fields["human"]})
        return _append(messages, {"role": "assistant", "content": fields["assistant"]})
    speaker = fields.pop("role", None) or fields.pop("from", None)
    if not isinstance(speaker, str):
        raise InputError("needs a role and text as content")
    speaker = speaker.strip().lower()
    read = _read(speaker, fields)
    last = messages[-1] if messages else None
    if (
        speaker == "tool_call"
        and last
        and last.role == "assistant"
        and last.learned == read[0].learned
    ):
        # ms-swift gives each call a message of its own.
        messages[-1] = replace(last, calls=last.calls + read[0].calls)
    else:
        messages += read


@dataclass
class _Content:
    text: str = ""
    reasoning: str | None = None
    calls: list[_Object] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)
    unlearned: list[range] = field(default_factory=list)


def _read(speaker: str, fields: _Object) -> list[Message]:
    """Tools' results within a user's message become messages before it."""
    role = _ALIASES.get(speaker, speaker)
    if media := next((name for name in MEDIA if fields.get(name)), None):
        raise InputError(f"has {media}, and only text can be learned")
    keys: list[str] = [key for key in ("content", "value", "refusal") if key in fields]
    key = next(filter(fields.get, keys), keys[0] if keys else "")
    given = {each: fields.pop(each) for each in keys}.get(key)
    calls = read_calls(fields.pop("tool_calls", None) or fields.pop("function_call", None))
    thoughts = [fields.pop(name) for name in _REASONING if name in fields]
    if not all(isinstance(thought, str) for thought in thoughts):
        raise InputError("has reasoning that is not text")
    if given is None and not (calls or any(thoughts)):
        raise InputError("needs a role and text as content")
    content = _calling(given) if speaker in _CALLERS and not calls else _content(given, role)
    if (calls := calls + content.calls) and role != "assistant":
        raise InputError("has tool calls, and is not the assistant's")
    learned = _is_learned(fields, role)
    unlearned = (*content.unlearned, *_unlearned_spans(fields, len(content.text)))
    reasoning = next(
        filter(None, [*thoughts, content.reasoning]), thoughts[0] if thoughts else None
    )
    own_role = speaker if speaker in _OWN_ROLES else None
    message = Message(role, content.text, reasoning, calls, learned, unlearned, own_role, fields)
    return [*content.results, message] if content.text or not content.results else content.results


def _calling(given: Any) -> _Content:
    """The content of a message that is nothing but calls, and perhaps reasoning before them."""
    if isinstance(given, str) and (thought := _THOUGHT.match(given)):
        return _Content(reasoning=thought[1].strip(), calls=read_calls(given[thought.end() :]))
    return _Content(calls=read_calls(given))


def _content(given: Any, role: str) -> _Content:
    if given is None or isinstance(given, str):
        return _Content(given or "")
    parts = given if isinstance(given, list) else [given]
    if role == "tool" and not all(
        isinstance(part, dict) and _type_of(part) in ("text", "json", *_MEDIA_TYPES)
        for part in parts
    ):
        return _Content(json.dumps(given, ensure_ascii=False))  # What the tool returned.
    if not isinstance(given, list | dict):
        raise InputError("needs a role and text as content")
    content = _Content()
    for part in parts:
        _add_part(content, part if isinstance(part, dict) else {"text": part}, role)
    return content


def _type_of(part: _Object) -> Any:
    keyed = (key for key in (*_BEDROCK, "text", "value") if part.get(key) is not None)
    kind = part.get("type") or next(keyed, None)
    return "text" if kind in ("value", "input_text", "output_text", "refusal") else kind


def _add_part(content: _Content, part: _Object, role: str) -> None:
    kind = _type_of(part)
    if kind == "text":
        text, start = _text_of(part, "text", "value", "refusal"), len(content.text)
        content.text += text
        if not _is_learned(dict(part), role):
            content.unlearned.append(range(start, start + len(text)))
    elif kind == "json":
        content.text += json.dumps(part.get("json"), ensure_ascii=False)
    elif kind in ("reasoning", "thinking", "reasoningContent"):
        inner = part.get("reasoningContent")
        inner = inner.get("reasoningText") if isinstance(inner, dict) else part
        text = _text_of(inner, "text", "value", "thinking", "reasoning")
        content.reasoning = (content.reasoning or "") + text
    elif kind in ("tool_call", "tool_use", "toolUse"):
        content.calls += read_calls(part.get("toolUse") or part.get("value") or part)
    elif kind in ("tool_result", "toolResult"):
        result = part.get("toolResult") or part
        if not isinstance(result, dict):
            raise InputError("has a tool's result that is no object")
        number = result.get("toolUseId") or result.get("tool_use_id")
        text = _content(result.get("content"), "tool").text
        extra = {"tool_call_id": number} if number else {}
        content.results.append(Message("tool", text, extra=extra))
    else:
        raise InputError(f"has a part of type {brief(kind)}, and only text can be learned")


def _text_of(part: Any, *keys: str) -> str:
    found = (part[key] for key in keys if isinstance(part, dict) and part.get(key) is not None)
    if not isinstance(text := next(found, None), str):
        raise InputError("has a part without text")
    return text


def _is_learned(fields: _Object, role: str) -> bool:
    """Takes the marks out of `fields`."""
    marks = {key: fields.pop(key) for key in (*_SWITCHES, *_WEIGHTS) if fields.get(key) is not None}
    if role != "assistant":
        if key := next((key for key in _SWITCHES if as_flag(marks.get(key))), None):
            raise InputError(
                f"is marked {key}, and only the assistant's turns can be; remove the mark, "
                "and set data.assistant_only_loss=false to learn every turn"
            )
        return True
    for key, value in marks.items():
        if as_flag(value) is None:
            raise InputError(f"has a {key} of {brief(value)}, and only 0 or 1 can be honoured")
    return all(map(as_flag, marks.values()))


def _unlearned_spans(fields: _Object, length: int) -> list[range]:
    """axolotl lists spans by their first and last character, and learns only those marked train."""
    if not (spans := next(filter(None, [fields.pop(key, None) for key in _SPANS]), None)):
        return []
    try:
        learned = sorted((s["begin_offset"] + 0, s["end_offset"] + 1) for s in spans if s["train"])
        edges = [0, *(edge for span in learned for edge in span), length]
        return list(filter(None, map(range, edges[::2], edges[1::2])))
    except (KeyError, TypeError):
        raise InputError("has spans without begin_offset, end_offset and train") from None
