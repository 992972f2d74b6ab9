"""Chat templates, rendered in Jinja's sandbox as transformers renders them."""

import bisect
import itertools
import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser

from treadle.base.errors import InputError
from treadle.base.files import decode, parse_object
from treadle.model import sandbox
from treadle.model.excerpts import Excerpt, excerpts

Message = dict[str, Any]
# Unicode sets these code points aside for a program's internal use.
_OPEN, _CLOSE, _PROBE = "\ufdd0", "\ufdd1", "\ufdd2\ufdd3"
_MARKING = "_mark_generations"
_MARKUP = re.compile(r"<[^<>\s'\"]{1,40}>|\[/?[A-Z_]{2,40}\]|/(?:no_?)?think")


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    variables: dict[str, Any] = field(default_factory=dict)
    """`tools`, and any others that the template reads."""

    def having(self, messages: list[Message]) -> "Chat":
        return replace(self, messages=messages)


@dataclass(frozen=True)
class Turn:
    """Where an assistant's text lies in a rendered chat."""

    start: int
    end: int
    closer_end: int
    """The end of what the template closes the turn with."""


class _Generation(jinja2.ext.Extension):
    """{% generation %} ... {% endgeneration %} encloses what the assistant writes."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        call = self.call_method("_enclose", [jinja2.nodes.ContextReference()])
        return jinja2.nodes.CallBlock(call, [], [], body, lineno=line)

    def _enclose(self, context: jinja2.runtime.Context, caller: Callable[[], str]) -> str:
        return f"{_OPEN}{caller()}{_CLOSE}" if context.get(_MARKING) else caller()


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _compile(text: str, name: str, now: datetime) -> jinja2.Template:
    environment = sandbox.Sandbox([_Generation, jinja2.ext.loopcontrols])
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_raise, strftime_now=now.strftime)
    try:
        return environment.metered(text)
    except jinja2.TemplateSyntaxError as error:
        raise InputError(f"{name}, line {error.lineno}: not valid Jinja: {error.message}") from None
    except jinja2.TemplateError as error:
        raise InputError(f"{name}: {error}") from None
    except (RecursionError, SyntaxError, MemoryError):  # The last two are Python's compiler's.
        raise InputError(f"{name}: its blocks or expressions nest too deeply") from None
    except ValueError:
        raise InputError(f"{name}: it holds a number that is too long") from None


def find_templates(files: Mapping[str, bytes]) -> dict[str, str]:
    """A model folder's templates by name. Those in files take the place of the config's."""
    found = {
        "default" if name == "chat_template.jinja" else PurePosixPath(name).stem: decode(data, name)
        for name, data in files.items()
        if name.endswith(".jinja")
    }
    listed: Any = found
    for name in ("tokenizer_config.json", "chat_template.json"):
        listed = listed or parse_object(files.get(name, b"{}"), name).get("chat_template") or {}
    if isinstance(listed, list):
        listed = {str(e.get("name")): e.get("template") for e in listed if isinstance(e, dict)}
    named = listed if isinstance(listed, dict) else {"default": listed}
    return {key: text for key, text in named.items() if isinstance(text, str)}


def _shared(first: str, second: str) -> int:
    """The length of their common beginning."""
    if second.startswith(first):
        return len(first)
    lengths = range(1, len(first) + 1)
    return bisect.bisect(lengths, False, key=lambda length: not second.startswith(first[:length]))


class ChatTemplate:
    def __init__(
        self,
        texts: Mapping[str, str],
        variables: Mapping[str, Any],
        name: str = "chat template",
        now: datetime | None = None,
    ) -> None:
        """`now` is the one instant of every rendering, so that renderings can be compared."""
        used = {key: texts[key] for key in ("default", "tool_use") if key in texts}
        if "default" not in used:
            raise InputError(
                "the model has no chat template; set data.chat_template to a Jinja file"
            )
        self._templates = {
            key: _compile(text, name, now or datetime.now()) for key, text in used.items()
        }
        self._variables = {"tools": None, "documents": None, **variables}
        self.text = "\n".join(used.values())
        self.markup = sorted(set(_MARKUP.findall(self.text)))
        """The tags that it writes, or looks for in a message."""
        self._has_tags = "endgeneration" in self.text

    def render(self, chat: Chat, *, prompt: bool = False, marking: bool = False) -> str:
        """With `prompt`, the text ends by opening the assistant's turn."""
        variables = self._variables | chat.variables
        variables |= {"messages": chat.messages, "add_generation_prompt": prompt, _MARKING: marking}
        name = "tool_use" if variables["tools"] and "tool_use" in self._templates else "default"
        try:
            return sandbox.render(self._templates[name], variables)
        except Exception as error:  # A template is a program, and can fail in any way.
            reason = str(error) or type(error).__name__
            raise InputError(f"the chat template failed: {reason}") from None

    def render_unfinished(self, chat: Chat) -> str:
        """The text that ends within the last message, as transformers' continue_final_message."""
        *earlier, last = chat.messages
        unfinished = last | {"content": f"{last['content']}{_PROBE} "}
        text, found, after = self.render(chat.having([*earlier, unfinished])).rpartition(_PROBE)
        if not found:
            raise InputError("the chat template leaves out the message that is to be continued")
        return text if after.startswith(" ") else text.rstrip()

    def after_answer(self, earlier: list[Message], later: list[Message]) -> str:
        """What the template writes after an answer that stands between these messages."""
        answer = {"role": "assistant", "content": _PROBE}
        return self.render(Chat([*earlier, answer, *later])).partition(_PROBE)[2]

    def generations(self, chat: Chat, text: str) -> list[range] | None:
        """What {% generation %} tags enclose in `text`, the rendering of `chat`, if it has any."""
        if not self._has_tags:
            return None
        pieces = re.split(f"[{_OPEN}{_CLOSE}]", self.render(chat, marking=True))
        if len(pieces) == 1 or "".join(pieces) != text:
            return None
        ends = list(itertools.accumulate(map(len, pieces)))
        return list(map(range, ends[::2], ends[1::2]))

    def assistant_turns(self, chat: Chat, text: str) -> list[Turn]:
        """One for each of the assistant's messages in `text`, which is the rendering of `chat`."""
        places = [n for n, message in enumerate(chat.messages) if message["role"] == "assistant"]
        turns: list[Turn] = []
        for place, part in zip(places, excerpts(chat.messages, places, self.markup), strict=True):
            found = part and self._locate_in(part, chat, text, turns[-1])
            turns.append(found or self._locate(chat, text, place))
        return turns

    def _locate_in(self, part: Excerpt, chat: Chat, text: str, previous: Turn) -> Turn | None:
        """`_locate` renders the whole chat for each turn, and this only an excerpt.

        None unless the excerpt has this turn and the previous one just as `text` has them.
        """
        with suppress(InputError):
            short = chat.having(part.messages)
            own = self.render(short)
            anchor = self._swap(short, own, part.previous)[0]
            turn, shift = self._locate(short, own, part.place), previous.end - anchor.end
            if (
                anchor.end <= turn.start
                and previous.start <= anchor.start + shift
                and text.startswith(own[anchor.start : turn.closer_end], anchor.start + shift)
            ):
                return Turn(turn.start + shift, turn.end + shift, turn.closer_end + shift)
        return None

    def _locate(self, chat: Chat, text: str, index: int) -> Turn:
        """Finds a turn by what changes when its message is swapped for a probe.

        Rendering ever longer prefixes would not do: many templates write a turn differently,
        without its reasoning for one, once another follows it.
        """
        swapped, after = self._swap(chat, text, index)
        start, closer, earlier = swapped.start, after, chat.having(chat.messages[:index])
        if index + 1 < len(chat.messages):
            closer = self.render(chat.having(_probed(chat, index))).partition(_PROBE)[2]
            closer = closer[: _shared(closer, after)]
        closer = closer.rstrip() or closer
        if index:
            # The model writes all that follows the prompt, and nothing that the prompt holds.
            prompt = self.render(earlier, prompt=True)
            if text.startswith(prompt):
                if len(prompt) < max(start, swapped.end) and prompt != self.render(earlier):
                    start = len(prompt)
            elif text.endswith("".join(self._opening), 0, start):  # An earlier turn has changed.
                start -= len(self._opening[1])
        return Turn(start, swapped.end, max(swapped.end, len(text) - len(after) + len(closer)))

    @cached_property
    def _opening(self) -> tuple[str, str]:
        """How a prompt opens a turn, and what the model then writes before a plain answer."""
        with suppress(InputError):
            asked = Chat([{"role": "user", "content": "q"}])
            plain, prompt = self.render(asked), self.render(asked, prompt=True)
            before = self.render(asked.having(_probed(asked, 1))).partition(_PROBE)[0]
            if before.startswith(prompt) and (opener := prompt[_shared(plain, prompt) :]):
                return opener, before[len(prompt) :]
        return "", ""

    def _swap(self, chat: Chat, text: str, index: int) -> tuple[Turn, str]:
        """What of `text` gives way to a probe at `index`, and the text after that probe."""
        later = chat.messages[index + 1 :]
        if not (later and later[0]["role"] == "tool" and chat.messages[index].get("tool_calls")):
            return self._swap_before(later, chat, text, index)
        probed = [*chat.messages[: index + 1], later[0] | {"content": _PROBE}, *later[1:]]
        result = len(self.render(chat.having(probed)).partition(_PROBE)[0])
        with suppress(InputError):
            turn, after = self._swap_before(later, chat, text, index)
            if turn.end <= result:
                return turn, after
        # Some templates write a tool's result only with its call. The turn then ends as it does
        # while it is the last.
        rest = list(itertools.dropwhile(lambda message: message["role"] == "tool", later))
        start = self._swap_before(rest, chat, text, index)[0].start
        alone = chat.having(chat.messages[: index + 1])
        own, span = self.render(alone).rstrip(), text[start:result]
        ending = own[bisect.bisect(range(len(own)), False, key=lambda at: own[at:] in span) :]
        end = start + span.find(ending) + len(ending)
        return Turn(start, end, end), text[end:]

    def _swap_before(
        self, later: list[Message], chat: Chat, text: str, index: int
    ) -> tuple[Turn, str]:
        before, found, after = self.render(chat.having(_probed(chat, index) + later)).partition(
            _PROBE
        )
        if not found:
            raise InputError(f"the chat template leaves out the content of message {index + 1}")
        start = _shared(before, text)
        end = len(text) - _shared(after[::-1], text[start:][::-1])
        return Turn(start, end, end), after


def _probed(chat: Chat, index: int) -> list[Message]:
    """The messages before `index`, and a probe."""
    return [*chat.messages[:index], {"role": "assistant", "content": _PROBE}]
