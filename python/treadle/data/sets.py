"""The kinds of data set: examples, pairs and prompts."""

import os
from collections.abc import Sized
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from treadle.base.errors import InputError
from treadle.data.columns import IGNORE, Mapped
from treadle.data.dataset import Dataset, Read
from treadle.data.dialects import read_example, read_prompt
from treadle.data.encode import encode_example, encode_prompt, opened_block
from treadle.data.forms import Conversation, Form, Message, Preference, Text, Tokens
from treadle.data.preferences import encode_preference, read_preference
from treadle.data.rows import Row, Rows
from treadle.data.splits import open_rows
from treadle.model.pins import Pins
from treadle.model.source import Source
from treadle.recipe.arguments import require_rows
from treadle.recipe.columns import STARTS
from treadle.recipe.loading import validate_section
from treadle.recipe.schema import Recipe
from treadle.recipe.sections import DataSettings, GrpoSettings

if TYPE_CHECKING:
    from treadle.engine import Example

T = TypeVar("T")
_Data = str | os.PathLike[str] | Sized


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    content: Any
    """The row's text or messages. For a row of input_ids, their text, or else the ids."""
    row: Row
    opened: str = ""
    """The tag with which it has opened the model's reasoning, and so every completion."""
    chat: Conversation | None = None


def _open(
    path: _Data, columns: Mapped | None, max_length: int | None, skip_bad_rows: bool
) -> tuple[Rows, int | None]:
    """Checks a program's arguments as the recipe's keys of their names."""
    given = {
        "columns": dict(columns or {}),
        "max_length": max_length,
        "skip_bad_rows": skip_bad_rows,
    }
    data = validate_section(DataSettings, "data", given | {"path": "-"})
    if isinstance(path, Rows):
        return path, data.max_length
    require_rows("data", path)
    name, objects = (
        (os.fspath(path), None) if isinstance(path, str | os.PathLike) else ("data", path)
    )
    return open_rows(data, name, "train", Pins(), objects=objects), data.max_length


class _Answered(Dataset[T]):
    """Rows that hold what is to be learned."""

    def _cut(self, sequences: list[Tokens]) -> tuple[list[Tokens], str | None]:
        """To any `max_length`, with a remark if that has changed them."""
        limit, longest = self._max_length, max(len(sequence.ids) for sequence in sequences)
        advice = f"set data.max_length={self._limit} to cut such rows"
        self._require_room(min(longest, limit or longest), advice)
        if limit is None or longest <= limit:
            return sequences, None
        remark = f"were cut to the limit of {limit} tokens (data.max_length)"
        return [Tokens(s.ids[:limit], s.labels[:limit]) for s in sequences], remark

    def _why_dropped(self, form: Form, *, is_cut: bool) -> str:
        """Of a row without a target."""
        if is_cut:
            return (
                f"were dropped: no target lies within {self._max_length} tokens (data.max_length)"
            )
        if _is_marked(form):
            return "were left out: they are marked as not to be learned"
        raise InputError("it has no completion or assistant message to learn")


def _has_target(sequence: Tokens) -> bool:
    return bool({*sequence.labels[1:]} - {IGNORE})


class Examples(_Answered["Example"]):
    """Rows for SFT, cut to any `max_length`. With `keep_all`, also those that have no target."""

    def __init__(
        self,
        path: _Data,
        source: Source,
        *,
        columns: Mapped | None = None,
        max_length: int | None = None,
        assistant_only_loss: bool = True,
        skip_bad_rows: bool = False,
        keep_all: bool = False,
        check_all: bool = False,
    ) -> None:
        self._assistant_only, self._keep_all = assistant_only_loss, keep_all
        rows, max_length = _open(path, columns, max_length, skip_bad_rows)
        check_all |= keep_all
        super().__init__(rows, source, max_length, check_all=check_all, any_length=keep_all)

    def _form(self, row: Row) -> Form:
        return read_example(row.fields)

    def _encode(self, form: Form, most: int) -> list[Tokens]:
        return encode_example(form, self._source, self._assistant_only, most)

    def _limited(self, form: Form, sequences: list[Tokens]) -> tuple[list[Tokens], str | None]:
        kept, remark = self._cut(sequences)
        if self._keep_all or any(map(_has_target, kept)):
            return kept, remark
        if isinstance(form, list) and not remark and any(len(each.ids) > 1 for each in kept):
            return kept, "have labels that mask every token"
        return [], self._why_dropped(form, is_cut=bool(remark))

    def _items(self, read: Read) -> list["Example"]:
        return _examples(read)


def _examples(read: Read) -> list["Example"]:
    from treadle.engine import Example

    return [Example(sequence.ids, sequence.labels) for sequence in read.sequences]


def _is_marked(form: Form) -> bool:
    if isinstance(form, Conversation):
        return not all(message.learned for message in form.messages)
    return isinstance(form, Text) and not form.learned


class Pairs(_Answered[tuple["Example", "Example"]]):
    """A chosen and a rejected answer, each with the prompt. A row's length is that of both."""

    _sequences_each = 2

    def _form(self, row: Row) -> Preference:
        return read_preference(row.fields)

    def _encode(self, form: Preference, most: int) -> list[Tokens]:
        return encode_preference(form, self._source, most)

    def _limited(
        self, form: Preference, sequences: list[Tokens]
    ) -> tuple[list[Tokens], str | None]:
        kept, remark = self._cut(sequences)
        if not all(map(_has_target, kept)):
            marked = next(filter(_is_marked, form), form[0])
            return [], self._why_dropped(marked, is_cut=bool(remark))
        if kept[0] == kept[1]:
            within = f" within {self._max_length} tokens (data.max_length)" if remark else ""
            return [], f"were dropped: chosen and rejected are the same{within}"
        return kept, remark

    def _items(self, read: Read) -> list[tuple["Example", "Example"]]:
        examples = _examples(read)
        return list(zip(examples[::2], examples[1::2], strict=True))


class Prompts(Dataset[Prompt]):
    """Rows for sampling. Each must leave the model positions for `max_tokens` more."""

    def __init__(
        self,
        path: _Data,
        source: Source,
        *,
        columns: Mapped | None = None,
        max_length: int | None = None,
        skip_bad_rows: bool = False,
        max_tokens: int = 1,
        overlong: Literal["drop", "refuse"] = "drop",
        check_all: bool = False,
        teacher: Source | None = None,
        episodes: GrpoSettings | None = None,
    ) -> None:
        self._episodes = episodes
        self._refuse, self._room = overlong == "refuse", max_tokens
        self._readers = {"model": source} | ({"teacher": teacher} if teacher else {})
        rows, max_length = _open(path, columns, max_length, skip_bad_rows)
        check_all |= self._refuse
        super().__init__(rows, source, max_length, check_all=check_all, any_length=self._refuse)

    def _form(self, row: Row) -> Form:
        form = self._for_episode(row, self._episodes) if self._episodes else read_prompt(row.fields)
        if isinstance(form, Conversation):
            self.special_targets.update(self._source.turn_marks.enders[:1])
        return form

    def _for_episode(self, row: Row, settings: GrpoSettings) -> Form:
        """Tools need a chat. An agent writes its own, and an environment may write the question."""
        if settings.agent:
            return [Tokens([0], [])]
        is_left_out = settings.environment and not row.fields.present(STARTS)
        form = Text("") if is_left_out else read_prompt(row.fields)
        if isinstance(form, list):
            raise InputError(
                "tools and environments need a prompt as text or messages, not input_ids"
            )
        return (
            Conversation([Message("user", form.prompt or "")], 1)
            if isinstance(form, Text)
            else form
        )

    def _encode(self, form: Form, most: int) -> list[Tokens]:
        return [Tokens(encode_prompt(form, self._source, most), [])]

    def _limited(self, form: Form, sequences: list[Tokens]) -> tuple[list[Tokens], str | None]:
        length = len(sequences[0].ids)
        if self._max_length and length > self._max_length:
            if self._refuse:
                raise InputError(f"it is longer than data.max_length={self._max_length}")
            return [], f"were dropped: the prompt is longer than data.max_length={self._max_length}"
        self._require_room(length, f"set data.max_length={self._limit - 1} to drop such prompts")
        for whose, reader in self._readers.items():
            if (limit := reader.info.position_limit) and length + self._room > limit:
                raise InputError(
                    f"a prompt of {length} tokens and {self._room} more "
                    f"({self._source.sampling_section}.max_completion_length or --max-tokens) "
                    f"exceed the {whose}'s limit of {limit} positions"
                )
        return sequences, None

    def _items(self, read: Read) -> list[Prompt]:
        return [self._prompt(read.row, read.form, sequence.ids) for sequence in read.sequences]

    def _prompt(self, row: Row, form: Form, ids: list[int]) -> Prompt:
        source = self._source
        content: Any
        if isinstance(form, Conversation):
            content = [message.as_dict() for message in form.messages]
        elif isinstance(form, Text):
            content = form.prompt
        else:
            text = source.decode(ids) if source.has_tokenizer else ids
            content = row.columns.get("prompt") or text
        chat = form if isinstance(form, Conversation) else None
        return Prompt(ids, content, row, opened_block(form, ids, source), chat)


def open_dataset(
    recipe: Recipe, rows: Rows, source: Source, teacher: Source | None, check_all: bool = False
) -> Dataset[Any]:
    """Of the kind that the recipe's task needs."""
    if recipe.needs.rows == "pairs":
        return Pairs(rows, source, recipe.data.max_length, check_all=check_all, any_length=False)
    if sampler := recipe.needs.sampler:
        limit, more = recipe.data.max_length, sampler.max_completion_length
        episodes = recipe.grpo if recipe.grpo.has_episodes else None
        return Prompts(
            rows,
            source,
            max_length=limit,
            max_tokens=more,
            check_all=check_all,
            teacher=teacher,
            episodes=episodes,
        )
    limit, only = recipe.data.cut_length, recipe.data.assistant_only_loss
    return Examples(rows, source, max_length=limit, assistant_only_loss=only, check_all=check_all)
