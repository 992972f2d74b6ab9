"""The bodies of OpenAI's requests. A field that cannot be honoured is refused."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import from_json

from treadle.base.errors import InputError
from treadle.data.forms import Conversation
from treadle.data.messages import read_messages
from treadle.data.tools import read_tools

MOST_TOP_TOKENS = 20
_Count = Annotated[int, Field(ge=1, lt=2**31)]
_Top = Annotated[int, Field(ge=0, le=MOST_TOP_TOKENS)]
_Stop = Annotated[str, Field(min_length=1, max_length=256)]
_FOR_RECORDS = (
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
)
_NEUTRAL = {
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "echo"), 0),
    **dict.fromkeys(("best_of", "repetition_penalty"), 1),
    "logit_bias": {},
    "suffix": "",
    "modalities": ["text"],
    "response_format": {"type": "text"},
}


class RequestError(InputError):
    def __init__(
        self, message: str, status: int = 400, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param


class Request(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    model: str = ""
    max_tokens: _Count | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] = 0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    seed: int | None = None
    n: Annotated[int, Field(ge=1, le=128)] = 1
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] = []
    stream: bool = False
    stream_options: dict[str, bool | None] = {}
    return_token_ids: bool = False

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            given = from_json(body, allow_inf_nan=False)
        except ValueError as error:
            raise RequestError(f"the body is not valid JSON: {error}") from None
        if not isinstance(given, dict):
            raise RequestError("the body should be a JSON object")
        return cls.checked(given)

    @classmethod
    def checked(cls, given: dict[str, Any]) -> Self:
        unread = (key for key, value in given.items() if value in (None, _NEUTRAL.get(key)))
        for key in [*unread, *_FOR_RECORDS]:
            given.pop(key, None)
        if "max_completion_tokens" in given:
            given["max_tokens"] = given.pop("max_completion_tokens")
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first = error.errors()[0]
            param = str(first["loc"][0])[:80]
            problem = "is not supported" if first["type"] == "extra_forbidden" else first["msg"]
            raise RequestError(f"{param}: {problem}", param=param) from None

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop


class TextRequest(Request):
    prompt: str | list[int] | list[str] | list[list[int]]
    max_tokens: _Count | None = 16
    logprobs: _Top | None = None

    @property
    def prompts(self) -> list[Any]:
        given = self.prompt
        is_one = isinstance(given, str) or not given or isinstance(given[0], int)
        return [given] if is_one else list(given)


class ChatRequest(Request):
    messages: Annotated[list[dict[str, Any]], Field(max_length=4096)]
    tools: Annotated[list[dict[str, Any]], Field(max_length=512)] = []
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: _Top = 0
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}

    def conversation(self) -> Conversation:
        if "tools" in self.chat_template_kwargs:
            raise RequestError("tools belong beside chat_template_kwargs", param="tools")
        own = {"tools": read_tools(self.tools), "reasoning_effort": self.reasoning_effort}
        variables = self.chat_template_kwargs | {key: value for key, value in own.items() if value}
        return Conversation(read_messages(self.messages, "messages"), variables=variables)
