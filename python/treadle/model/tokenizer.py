"""A model folder's tokenizer, giving the ids that transformers' AutoTokenizer gives."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers

from treadle.base.errors import InputError
from treadle.base.files import decode, parse_object

_END_OF_TEXT = "<|endoftext|>"
_SENTENCE = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_INFILLING = {"prefix_token": "▁<PRE>", "middle_token": "▁<MID>", "suffix_token": "▁<SUF>"}
_INFILLING |= {"eot_token": "▁<EOT>", "fill_token": "<FILL_ME>"}
# The special tokens that transformers' classes assume when a folder names none.
_DEFAULT_TOKENS = {
    "GPT2Tokenizer": dict.fromkeys(("bos_token", "eos_token", "unk_token"), _END_OF_TEXT),
    "Qwen2Tokenizer": dict.fromkeys(("eos_token", "unk_token", "pad_token"), _END_OF_TEXT),
    "Qwen3_5Tokenizer": dict.fromkeys(("eos_token", "unk_token", "pad_token"), _END_OF_TEXT),
    "LlamaTokenizer": _SENTENCE,
    "CodeLlamaTokenizer": _SENTENCE | _INFILLING,
}
_CLASS_OF_MODEL = {"gpt2": "GPT2Tokenizer"}
_CLASS_OF_MODEL |= dict.fromkeys(("qwen2", "qwen3", "qwen3_moe"), "Qwen2Tokenizer")
_CLASS_OF_MODEL["qwen3_5_text"] = "Qwen3_5Tokenizer"
# For these models transformers passes over the class that a folder names.
_FIXED_CLASS = dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"), "Qwen3_5Tokenizer")
_FIXED_CLASS |= dict.fromkeys(
    ("phi3", "olmo3", "glm4_moe", "mistral", "mistral3", "ministral3"), "TokenizersBackend"
)
_QWEN_WORDS = {
    kind: rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|\p{{N}}"
    rf"| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    for kind, letters in (("Qwen2Tokenizer", r"\p{L}"), ("Qwen3_5Tokenizer", r"\p{L}\p{M}"))
}
_TOKEN_FIELDS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")

MAX_TOKENS = 1 << 21
"""Of one text. The library takes hundreds of bytes for each, and aborts if it cannot have them."""
_PIECE = 1 << 16
_CONTEXT_TOKENS = 4  # They hold a whole character.

BYTE_EOS = 256
_BYTE_SPECIALS = ["<|end|>", "<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"]
BYTE_VOCAB_SIZE = 256 + len(_BYTE_SPECIALS)
_BYTE_TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}"
    "{% if message.tool_calls %}{{ message.tool_calls | tojson }}{% endif %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def byte_tokenizer_files() -> dict[str, bytes]:
    """The tokenizer of a new model: a token for each byte, with its value as id, and five more."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    # A printable byte stands for itself in this alphabet, and the rest follow in order.
    stand_ins = iter(symbol for symbol in alphabet if ord(symbol) > 255)
    vocab = {chr(b) if chr(b) in alphabet else next(stand_ins): b for b in range(256)}
    backend = tokenizers.Tokenizer(models.BPE(vocab, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(_BYTE_SPECIALS)
    config = {"tokenizer_class": "PreTrainedTokenizerFast"}
    config |= dict.fromkeys(("eos_token", "pad_token"), _BYTE_SPECIALS[0])
    return {
        "tokenizer.json": backend.to_str().encode(),
        "tokenizer_config.json": json.dumps(config, indent=2).encode(),
        "chat_template.jinja": _BYTE_TEMPLATE.encode(),
    }


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


class Tokenizer:
    """`files` are a model folder's, by name."""

    def __init__(self, files: Mapping[str, bytes], model_type: str = "") -> None:
        config, legacy, added = (
            parse_object(files.get(name, b"{}"), name)
            for name in ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
        )
        if "added_tokens_decoder" not in config:
            config |= legacy
        kind = str(config.get("tokenizer_class") or _CLASS_OF_MODEL.get(model_type))
        if "tokenizer.json" in files and "auto_map" not in config:
            kind = _FIXED_CLASS.get(model_type, kind)
        kind = kind.removesuffix("Fast")
        try:
            self._backend = backend = _backend(files, kind, config)
            named = _named_tokens(kind, config)
            self.special_tokens: dict[str, str] = {name: _content(t) for name, t in named.items()}
            _add_declared_tokens(backend, config, list(named.values()), added)
            backend.encode_special_tokens = bool(config.get("split_special_tokens"))
            self._lead = self._find_lead(kind, config, "tokenizer.json" in files)
        except Exception as error:  # The library raises nothing more specific.
            raise InputError(f"cannot read tokenizer.json: {error}") from None
        backend.post_processor = None  # It would trim the offsets of tokens that are white space.
        self.eos = self.token_id(self.special_tokens.get("eos_token", ""))
        tokens = backend.get_added_tokens_decoder()
        self.added: dict[int, str] = {number: token.content for number, token in tokens.items()}
        self.special_ids = frozenset(number for number, token in tokens.items() if token.special)

    def _find_lead(self, kind: str, config: dict[str, Any], has_file: bool) -> list[int]:
        """What goes before plain text. transformers reads add_bos_token only without the file."""
        if kind == "CodeLlamaTokenizer" or (config.get("add_bos_token") and not has_file):
            bos = self.token_id(self.special_tokens.get("bos_token", ""))
            return [] if bos is None else [bos]
        probe = self._backend.encode("a")
        sequences = probe.sequence_ids
        return list(probe.ids[: sequences.index(0)] if 0 in sequences else probe.ids[:1])

    def vocabulary(self) -> dict[int, str]:
        return {number: token for token, number in self._backend.get_vocab().items()}

    def added_entries(self) -> list[dict[str, Any]]:
        """As tokenizer.json lists them."""
        tokens = sorted(self._backend.get_added_tokens_decoder().items())
        return [{"id": n} | {key: getattr(t, key) for key in _TOKEN_FIELDS} for n, t in tokens]

    def token_id(self, token: str) -> int | None:
        found: int | None = self._backend.token_to_id(token)
        return found

    def split(self, text: str, most: int = MAX_TOKENS) -> tuple[list[int], list[tuple[int, int]]]:
        """Ids and their character ranges, with no token added: a template writes its own.

        Of a text with far more than `most` tokens, it gives only a start that has more than that.
        """
        try:
            encoding = self._backend.encode(text[: self._enough(text, min(most, MAX_TOKENS))])
        except Exception as error:
            reason = "it holds half a surrogate pair" if isinstance(error, TypeError) else error
            raise InputError(f"cannot tokenize the text: {reason}") from None
        return encoding.ids, encoding.offsets

    def _enough(self, text: str, most: int) -> int:
        """How much of the text is sure to hold more than `most` tokens, or else all of it."""
        lost_at_a_cut, count = 64, 0
        for end in range(_PIECE, len(text), _PIECE):
            count += len(self._backend.encode(text[end - _PIECE : end])) - lost_at_a_cut
            if count > most:
                return end
        return len(text)

    def encode(self, text: str, most: int = MAX_TOKENS) -> list[int]:
        """Plain text, after the tokenizer's beginning-of-sequence token unless it has one."""
        ids = self.split(text, most)[0]
        return ids if ids[: len(self._lead)] == self._lead else self._lead + ids

    def decode(self, ids: Sequence[int], *, special: bool = False) -> str:
        return str(self._backend.decode(list(ids), skip_special_tokens=not special))

    def spelling(self, token: int) -> str:
        """Its text in the middle of others, where a leading space is kept."""
        before = self.split("a")[0]
        return self.decode([*before, token], special=True)[len(self.decode(before, special=True)) :]

    def stream(self, context: Sequence[int] = ()) -> "TextStream":
        """For the ids that follow `context`."""
        return TextStream(self._backend, list(context[-_CONTEXT_TOKENS:]))


class TextStream:
    """Decodes a token at a time, special ones too."""

    def __init__(self, backend: Any, context: list[int]) -> None:
        self._backend, self._stream = backend, decoders.DecodeStream(skip_special_tokens=False)
        self._held: list[int] = []
        for token in context:
            self.step(token)

    def step(self, token: int) -> str:
        """Nothing while a character is unfinished."""
        text: str | None = self._stream.step(self._backend, token)
        self._held = [*self._held, token] if text is None else []
        return text or ""

    def rest(self) -> str:
        return str(self._backend.decode(self._held, skip_special_tokens=False))


def _backend(files: Mapping[str, bytes], kind: str, config: dict[str, Any]) -> Any:
    has_file = "tokenizer.json" in files
    if has_file:
        backend = tokenizers.Tokenizer.from_str(decode(files["tokenizer.json"], "tokenizer.json"))
    elif kind in ("GPT2Tokenizer", *_QWEN_WORDS):
        vocabulary = parse_object(files["vocab.json"], "vocab.json")
        lines = decode(files["merges.txt"], "merges.txt").split("\n")
        merges = [tuple(line.split()) for line in lines if line and not line.startswith("#version")]
        backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges))
    else:
        raise ValueError("it is missing; save the tokenizer again with transformers")
    backend.no_padding()
    backend.no_truncation()
    # For these classes transformers keeps the file's vocabulary, but splits text its own way.
    prefix = config.get("add_prefix_space")
    if not isinstance(backend.model, models.BPE):
        return backend
    if kind == "GPT2Tokenizer":
        backend.normalizer, backend.decoder = None, decoders.ByteLevel()
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix))
    elif kind in _QWEN_WORDS:
        backend.normalizer, backend.decoder = normalizers.NFC(), decoders.ByteLevel()
        words = pre_tokenizers.Split(tokenizers.Regex(_QWEN_WORDS[kind]), behavior="isolated")
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix), use_regex=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    elif kind.endswith("LlamaTokenizer") and backend.model.byte_fallback:
        is_legacy = kind == "LlamaTokenizer" and config.get("legacy")
        scheme = "never" if prefix is False else "always" if is_legacy else "first"
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    return backend


def _named_tokens(kind: str, config: dict[str, Any]) -> dict[str, Any]:
    """By name, in the order in which transformers adds them."""
    usual = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
    given = (
        dict.fromkeys(f"{name}_token" for name in usual) | _DEFAULT_TOKENS.get(kind, {}) | config
    )
    named = {name: token for name, token in given.items() if name.endswith("_token")}
    if isinstance(extra := config.get("extra_special_tokens"), dict):
        named |= extra
    return {name: token for name, token in named.items() if isinstance(_content(token), str)}


def _added_token(token: Any, **overrides: bool) -> AddedToken:
    given = token if isinstance(token, dict) else {"content": token}
    return AddedToken(**{key: given[key] for key in _TOKEN_FIELDS if key in given} | overrides)


def _add_declared_tokens(
    backend: Any, config: dict[str, Any], special: list[Any], added: dict[str, Any]
) -> None:
    """`added` is added_tokens.json, which counts where the config has no list of its own."""
    for key in ("additional_special_tokens", "extra_special_tokens"):
        if isinstance(config.get(key), list):
            special += config[key]
    in_file, names = backend.get_added_tokens_decoder(), set(map(_content, special))
    if "added_tokens_decoder" in config:
        declared = {int(n): _added_token(t) for n, t in config["added_tokens_decoder"].items()}
    else:
        declared = {
            number: AddedToken(text, normalized=text not in names, special=text in names)
            for text, number in added.items()
            if number not in in_file
        }
    # The config's flags, such as rstrip, outrank the file's.
    tokens = [token for _, token in sorted(declared.items())]
    for token in tokens:
        token.special |= token.content in names
    present = {token.content for token in (*in_file.values(), *tokens)}
    tokens += [_added_token(t, special=True) for t in special if _content(t) not in present]
    backend.add_tokens(tokens)
