"""Where a model comes from: a folder, a run, a hub id, an adapter on one, or a config alone."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from treadle.base import hub
from treadle.base.errors import InputError, naming, nearest
from treadle.base.files import parse_object, read_text, writing_folder
from treadle.base.progress import note
from treadle.distributed.group import RankGroup
from treadle.model import format2
from treadle.model.adapter import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    BASE_RECORD,
    Base,
    find_adapter,
    find_base,
    read_base,
    write_base,
)
from treadle.model.config import METADATA, context_length, merged, text_config
from treadle.model.digest import digest_of, tensors_digest
from treadle.model.distributed import DistributedModel
from treadle.model.folders import (
    CONFIG,
    GENERATION,
    TOKENIZER_CONFIG,
    find_model,
    is_adapter_alone,
    own_adapter,
    side_files,
    weight_files,
)
from treadle.model.pins import Pins
from treadle.model.template import ChatTemplate, find_templates
from treadle.model.tokenizer import BYTE_EOS, BYTE_VOCAB_SIZE, Tokenizer, byte_tokenizer_files
from treadle.model.turn_marks import TurnMarks, find_turn_marks
from treadle.model.weights import Weights
from treadle.recipe.loading import validate_section
from treadle.recipe.sections import (
    ModelSettings,
    SamplingSettings,
    Settings,
    StoredDType,
    TuningSettings,
)

if TYPE_CHECKING:
    from treadle.engine import Model, ModelInfo

_CONTROL_TOKENS = ("bos_token", "eos_token", "pad_token")


class Source:
    """A model's config, tokenizer and chat template, and the way to its weights.

    The arguments are the recipe's keys of the same names. `tuning` takes `lora`, `adapter`, and
    those of the extra losses and the router's bias. `pins` are a run's, and gain what they lack.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        config: Mapping[str, Any] | None = None,
        init: str = "pretrained",
        chat_template: str | os.PathLike[str] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        stop_tokens: Sequence[int | str] = (),
        device: str = "auto",
        pins: Pins | None = None,
        **tuning: Any,
    ) -> None:
        if isinstance(adapter := tuning.get("adapter"), os.PathLike):
            tuning["adapter"] = os.fspath(adapter)
        self.tuning = validate_section(TuningSettings, "model", tuning)
        init = validate_section(ModelSettings, "model", {"init": init}).init
        stops = list(stop_tokens) if isinstance(stop_tokens, tuple | set) else stop_tokens
        stop_tokens = validate_section(SamplingSettings, "grpo", {"stop_tokens": stops}).stop_tokens
        self.pins = pins or Pins()
        self.stands_in = False
        """Whether this is a run's checkpoint, in the place of the model that the run began with."""
        self.sampling_section = "grpo"
        """The one whose keys its messages name."""
        self._device = device
        self.name = os.fspath(path or "model.config")
        self.random = path is None or init == "random"
        self.folder: Path | None = None
        self._variables, self._more_stops = dict(chat_template_kwargs or {}), stop_tokens
        self._template_name = os.fspath(chat_template or f"the chat template of {self.name}")
        self.config: dict[str, Any] = dict(config or {})
        self._new_keys = set(self.config)
        self._files: dict[str, bytes] = {}
        self._base, self._holds_other_base = Base(), False
        self._stored_config: dict[str, Any] = {}
        if path is not None:
            self._open_folders()
        else:
            size = self.config.setdefault("vocab_size", BYTE_VOCAB_SIZE)
            eos = BYTE_EOS if isinstance(size, int) and size >= BYTE_VOCAB_SIZE else None
            self.config = {"bos_token_id": None, "eos_token_id": eos} | self.config
            self._files = byte_tokenizer_files() if eos else {}
        if chat_template:
            self._use_template(read_text(Path(chat_template).expanduser()))

    @classmethod
    def from_settings(cls, settings: Settings, pins: Pins | None = None) -> Self:
        source = cls(
            settings.model.path,
            config=settings.model.config,
            init=settings.model.init,
            chat_template=settings.data.chat_template,
            chat_template_kwargs=settings.data.chat_template_kwargs,
            stop_tokens=settings.sampling.stop_tokens,
            device=settings.train.device,
            pins=pins,
            **settings.model.model_dump(include=set(TuningSettings.model_fields)),
        )
        source.sampling_section = settings.sampling.section
        return source

    def _open_folders(self) -> None:
        base, weights, commits = self.name, not self.random, self.pins.hub_commits
        self.folder = named = find_model(base, commits, weights=weights)
        if is_adapter_alone(named, base):
            try:
                base = find_base(named)
                self.folder = find_model(base, commits, weights=weights)
                if own_adapter(self.folder) == self.folder:
                    raise InputError(f"{base} is itself an adapter")
            except InputError as error:
                raise InputError(
                    f"cannot open the base model of the adapter {self.name}: {error}; "
                    f"name the base as the model, and set model.adapter={self.name}"
                ) from error
        own = own_adapter(named)
        if weights and own:
            if self.tuning.adapter:
                raise InputError(f"{self.name} brings its own adapter; remove model.adapter")
            self.tuning.adapter = self.name if own == named else str(own.absolute())
        if own and own != named:  # A LoRA checkpoint, which holds a copy of the base that it names.
            self._base, self._holds_other_base = read_base(own), True
        elif weights and hub.is_hub_id(base):
            self._base = Base(name=hub.without_revision(base), revision=commits.get(base))
        elif weights:
            self._base = Base(name=str(self.folder.resolve()))
        self._read_config(self.folder / CONFIG, own)
        self._files = side_files(self.folder)
        if named != self.folder:
            self._prefer_files(side_files(named))

    def _read_config(self, file: Path, adapter: Path | None) -> None:
        """The changes under which an adapter was trained come first, and then the user's."""
        if self.tuning.adapter and not adapter:
            with suppress(InputError):  # `adapter` says why, unless a resumed run does without it.
                adapter = find_adapter(self.tuning.adapter, self.pins.hub_commits, weights=False)
        if adapter:
            self.pins.adapter_config = read_base(adapter).config
        self._stored_config = stored = parse_object(file.read_bytes(), file)
        if isinstance(inner := self.config.get("text_config"), dict):
            self._new_keys |= inner.keys()
        self._new_keys -= stored.keys() | text_config(stored).keys()
        changes, config = self.config, merged(stored, self.pins.adapter_config)
        if self.pins.began_in_format_2:
            self.config = format2.changed_config(config, changes)
        else:
            self.config = merged(config, changes)
        changed = {key: value for key, value in self.config.items() if stored.get(key) != value}
        self._base.config = self._base.config | changed

    def _prefer_files(self, files: dict[str, bytes]) -> None:
        """An adapter's tokenizer is taken whole, as AutoTokenizer takes it."""
        config = parse_object(files.get(TOKENIZER_CONFIG, b"{}"), f"{self.name}/{TOKENIZER_CONFIG}")
        has_template = config.get("chat_template") or "chat_template.jinja" in files
        for name in list(self._files):
            is_template = _is_template(name)
            is_tokenizer = name != GENERATION and "processor" not in name
            if has_template if is_template else _has_vocabulary(files) and is_tokenizer:
                del self._files[name]
        self._files |= files

    def _use_template(self, text: str) -> None:
        ChatTemplate({"default": text}, {}, self._template_name)
        self._files = {n: data for n, data in self._files.items() if not _is_template(n)}
        self._files["chat_template.jinja"] = text.encode()
        config = self._json(TOKENIZER_CONFIG)
        if config.pop("chat_template", None):
            self._files[TOKENIZER_CONFIG] = json.dumps(config, indent=2).encode()

    def _json(self, name: str) -> dict[str, Any]:
        return parse_object(self._files.get(name, b"{}"), f"{self.name}/{name}")

    @property
    def has_adapters(self) -> bool:
        return bool(self.tuning.lora or self.tuning.adapter)

    @cached_property
    def device(self) -> str:
        """Plain "cuda" leaves the choice of a GPU to the rank."""
        from treadle import engine

        try:
            found = engine.find_device(self._device)
        except InputError as error:
            raise InputError(f"train.{error}") from None
        return found if ":" in self._device else found.partition(":")[0]

    @cached_property
    def adapter(self) -> Path | None:
        """The peft folder to start from. It is found on demand, since resuming can do without."""
        if not self.tuning.adapter:
            return None
        with naming("model.adapter"):
            folder = find_adapter(self.tuning.adapter, self.pins.hub_commits)
        trained_on = read_base(folder)
        if trained_on.digest and not self.random and trained_on.digest != self.base.digest:
            raise InputError(
                f"the adapter {self.tuning.adapter} was trained on other weights, or another "
                f"config, than {self._base.name} has now; name that model in model.path and the "
                f"adapter in model.adapter, or delete its {BASE_RECORD} to use it on this one"
            )
        return folder

    @property
    def base(self) -> Base:
        """What an adapter on this model says of it."""
        if self._base.name and not self._base.digest and not self._holds_other_base:
            config = {k: v for k, v in self._stored_config.items() if k not in METADATA}
            self._base.digest = digest_of([config, self._tensors_digest])
        return self._base

    @cached_property
    def _tensors_digest(self) -> str | None:
        folder = None if self.random else self.folder
        return tensors_digest(weight_files(folder)) if folder else None

    def _tuning(self, *, adapters: bool) -> dict[str, Any]:
        values = self.tuning.model_dump(exclude={"lora", "adapter"})
        if adapters and self.adapter:
            values["adapter"] = str(self.adapter.absolute())
        if adapters and self.tuning.lora:
            values["lora"] = self.tuning.lora.model_dump(exclude_none=True)
        return values

    def _describe(self, *, adapters: bool) -> "ModelInfo":
        from treadle import engine

        weights = self.weights(adapters=adapters, device="cpu")  # A plan needs no GPU.
        tuning = weights.engine_tuning()
        with naming(self.name):
            return engine.describe(weights.config, tuning)

    def check_adapters(self) -> None:
        """Refuses adapters that do not fit the model, without reading a weight."""
        if self.has_adapters:
            self._describe(adapters=True)

    def check_learnable(self, tokens: Iterable[int]) -> None:
        """Refuses LoRA if the frozen head cannot tell one of these tokens from others."""
        from treadle import engine

        if not self.has_adapters or self.random or not self.folder:
            return
        wanted = sorted(tokens)
        twins = engine.count_twin_rows(self.folder, json.dumps(self.config), wanted)
        for token, count in zip(wanted, twins, strict=True):
            if count:
                name = self.tokenizer.decode([token], special=True) if self.has_tokenizer else token
                raise InputError(
                    f"LoRA cannot learn the token {name}: the head stays frozen, and {self.name} "
                    f"has not learned to tell it from {count:,} other{'s' * (count > 1)}. Set "
                    "model.lora=null, start from the instruction-tuned model, or set "
                    "data.chat_template to one that does without that token"
                )

    @property
    def context_length(self) -> int | None:
        return self.info.position_limit or context_length(self.config)

    @cached_property
    def info(self) -> "ModelInfo":
        """Of the model without adapters."""
        info = self._describe(adapters=False)
        for key in sorted(self._new_keys - info.config_keys - METADATA):
            if meant := nearest(key, info.config_keys - self._new_keys, 0.8):
                raise InputError(f"unknown setting model.config.{key}; did you mean {meant}?")
            note(f"model.config.{key} has no effect on {info.model_type}, but is exported")
        return info

    @property
    def has_tokenizer(self) -> bool:
        return _has_vocabulary(self._files)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if not self.has_tokenizer:
            small = f"a vocab_size under {BYTE_VOCAB_SIZE}, which the built-in tokenizer needs"
            raise InputError(
                f"text needs a tokenizer, and {self.name} has "
                f"{'no tokenizer.json' if self.folder else small}; use rows of input_ids"
            )
        with naming(self.name):
            return Tokenizer(self._files, str(self.config.get("model_type")))

    @cached_property
    def template(self) -> ChatTemplate:
        variables = self.tokenizer.special_tokens | self._variables
        templates = find_templates(self._files)
        for key in self._variables:
            if not any(key in text for text in templates.values()):
                note(f"data.chat_template_kwargs.{key} is not read by {self._template_name}")
        return ChatTemplate(templates, variables, self._template_name, self.pins.began)

    @cached_property
    def _declared_stops(self) -> list[int]:
        declared = [self.tokenizer.eos] if self.has_tokenizer else []
        for config in (self.config, text_config(self.config), self._json(GENERATION)):
            declared += _listed(config.get("eos_token_id"))
        # A shrunken config often keeps an id that its vocabulary no longer has.
        size = self.info.vocab_size
        return [token for token in declared if isinstance(token, int) and 0 <= token < size]

    @cached_property
    def turn_marks(self) -> TurnMarks:
        stops = self._declared_stops
        with suppress(InputError):  # Only chats need a template, and they say what is wrong.
            marks = find_turn_marks(self.template, self.tokenizer, stops)
            marks.enders = [token for token in marks.enders if token < self.info.vocab_size]
            return marks
        return TurnMarks()

    @cached_property
    def stop_tokens(self) -> list[int]:
        """Every id that ends a text or a turn, by the tokenizer, configs, template or caller."""
        ids, size = self._declared_stops + self.turn_marks.enders, self.info.vocab_size
        for token in self._more_stops:
            found = [token] if isinstance(token, int) else self.tokenizer.split(token)[0]
            if len(found) != 1 or not 0 <= found[0] < size:
                key = f"{self.sampling_section}.stop_tokens"
                raise InputError(f"{key}: {token!r} is not one of the model's tokens")
            ids += found
        return list(dict.fromkeys(ids))

    def decode(self, ids: Sequence[int]) -> str:
        """The text without special tokens; empty if the model has no tokenizer."""
        return self.tokenizer.decode(ids) if self.has_tokenizer else ""

    def completion_text(self, ids: Sequence[int]) -> str:
        """The text with tags such as <think>, and without the tokens that stop or frame a turn."""
        if not self.has_tokenizer:
            return ""
        return self.tokenizer.decode([t for t in ids if t not in self.unspoken], special=True)

    @cached_property
    def unspoken(self) -> set[int | None]:
        tokenizer = self.tokenizer
        named = (tokenizer.special_tokens.get(name, "") for name in _CONTROL_TOKENS)
        stops = tokenizer.special_ids.intersection(self._declared_stops)
        marks = self.turn_marks
        return {*map(tokenizer.token_id, named), *stops, *marks.enders, *marks.framing}

    def load(
        self, *, dtype: str = "auto", seed: int = 0, folder: str | os.PathLike[str] | None = None
    ) -> "Model":
        """The source's weights, random ones from `seed`, or those of a checkpoint `folder`."""
        stored = Path(folder).expanduser() if folder else None
        return self.weights(dtype=dtype, seed=seed, folder=stored).load()

    def weights(
        self,
        *,
        dtype: str = "auto",
        seed: int = 0,
        folder: Path | None = None,
        adapters: bool = True,
        device: str | None = None,
    ) -> Weights:
        """What `load` loads, for a group of ranks to load instead."""
        # A checkpoint holds its own adapters.
        tuning = self._tuning(adapters=adapters and folder is None)
        folder = folder or (None if self.random else self.folder)
        path = str(folder.absolute()) if folder else None
        device = device or self.device
        if dtype == "auto":
            dtype = "float32" if device == "cpu" else "bfloat16"
        return Weights(json.dumps(self.config), path, device, dtype, seed, tuning)

    def reference_weights(self, *, dtype: str = "auto", seed: int = 0) -> Weights:
        """The initial weights, without the parts that only training uses."""
        return replace(self.weights(dtype=dtype, seed=seed, adapters=False), tuning=None)

    def fingerprint(self) -> str:
        """Tells models apart by their config and every tensor, wherever they lie."""
        return digest_of([self.config, self._tensors_digest])

    def encoding_fingerprint(self) -> str:
        """Of all that turns text into tokens, apart from the programs that do it."""
        files = {name: hashlib.sha256(data).hexdigest() for name, data in self._files.items()}
        return digest_of([files | {GENERATION: None}, repr(sorted(self._variables.items()))])

    def adapter_fingerprint(self) -> str | None:
        if not self.adapter:
            return None
        config = parse_object((self.adapter / ADAPTER_CONFIG).read_bytes(), ADAPTER_CONFIG)
        scales = [config.get(key) for key in ("lora_alpha", "alpha_pattern", "use_rslora")]
        return digest_of([scales, tensors_digest([self.adapter / ADAPTER_WEIGHTS])])

    def write_files(self, folder: Path) -> None:
        """The tokenizer, the template in use, and a generation config with every stop token."""
        files, generation = dict(self._files), self._json(GENERATION)
        if GENERATION not in files:
            stated = {**self.config, **text_config(self.config)}
            generation = {key: stated.get(key) for key in ("bos_token_id", "pad_token_id")}
        if GENERATION not in files or {*self.stop_tokens} - {
            *_listed(generation.get("eos_token_id"))
        }:
            generation["eos_token_id"] = self.stop_tokens or None
            files[GENERATION] = json.dumps(generation, indent=2).encode()
        if (config := self._json(TOKENIZER_CONFIG)).pop("auto_map", None):  # Its code stays behind.
            files[TOKENIZER_CONFIG] = json.dumps(config, indent=2).encode()
        for name, data in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(data)

    def finish_export(self, folder: Path) -> None:
        """Adds the side files to a model's weights. Some programs read only the config's EOS."""
        self.write_files(folder)
        config = parse_object((folder / CONFIG).read_bytes(), CONFIG)
        stated = config.get("eos_token_id", text_config(config).get("eos_token_id"))
        listed = [token for token in _listed(stated) if token is not None]
        if missing := [token for token in self.turn_marks.enders if token not in listed]:
            config["eos_token_id"] = config.get("text_config", {})["eos_token_id"] = (
                listed + missing
            )
            (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n")

    def export(
        self, model: "Model", folder: str | os.PathLike[str], *, dtype: StoredDType | None = None
    ) -> None:
        """Writes `model` as a new folder that transformers loads, with any adapters merged in."""
        require_vacant(folder := Path(folder).expanduser())
        with writing_folder(folder) as partial:
            model.save(partial, dtype=dtype)
            self.finish_export(partial)

    def export_adapter(self, model: "Model", folder: str | os.PathLike[str]) -> None:
        """Writes the adapters of `model` as a new folder that peft loads."""
        require_vacant(folder := Path(folder).expanduser())
        with writing_folder(folder) as partial:
            model.save_adapters(partial)
            write_base(partial, self.base)
            self.write_files(partial)
        if not self.base.name:
            note(f"{folder} names no base model: the weights under it were drawn at random")

    def keep_random_base(
        self, folder: Path, rank_group: RankGroup, *, dtype: str, seed: int
    ) -> None:
        """Makes `folder` the base that adapters name, and writes the weights if it is absent."""
        if not folder.exists():
            weights = self.weights(dtype=dtype, seed=seed, adapters=False)
            with writing_folder(folder) as partial:
                DistributedModel(rank_group, weights).save(partial, dtype="float32")
                self.write_files(partial)
        self._base = Source(folder.absolute()).base

    def stand_in(self) -> None:
        """Makes a run's checkpoint, opened without weights, stand for the run's first model."""
        assert self.folder
        self.random, self.stands_in = False, True
        if (adapter := own_adapter(self.folder)) and not self.has_adapters:
            self.tuning.adapter = str(adapter)  # model.path was a peft folder.


def require_vacant(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(
            f"{folder} exists and is not an empty folder; choose another, or remove it"
        )


def _is_template(name: str) -> bool:
    return name.endswith(".jinja") or name == "chat_template.json"


def _has_vocabulary(files: Mapping[str, bytes]) -> bool:
    return "tokenizer.json" in files or {"vocab.json", "merges.txt"} <= set(files)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
