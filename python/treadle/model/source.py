"""Where a model comes from: a folder, a run, a hub id, an adapter on one, or a config alone."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, get_args

from treadle.base import hub
from treadle.base.errors import InputError, naming, nearest
from treadle.base.files import parse_object, read_text, writing_folder
from treadle.base.progress import note
from treadle.base.run_files import STATE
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
    saved_vocabulary,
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
    is_checkpoint,
    lacks_base,
    own_adapter,
    side_files,
    weight_files,
)
from treadle.model.new_tokens import NewRows, add_tokens, gained_tokens
from treadle.model.pins import Pins
from treadle.model.template import ChatTemplate, find_templates
from treadle.model.tokenizer import BYTE_EOS, BYTE_VOCAB_SIZE, Tokenizer, byte_tokenizer_files
from treadle.model.turn_marks import TurnMarks, find_turn_marks
from treadle.model.weights import Weights
from treadle.recipe.loading import validate_section
from treadle.recipe.schema import Recipe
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
# A tokenizer's code stays behind, and so do the paths at which it was once saved.
_OF_THE_SOURCE = (
    "auto_map",
    "name_or_path",
    "tokenizer_file",
    "special_tokens_map_file",
    "vocab_file",
    "merges_file",
)


class Source:
    """A model's config, tokenizer and chat template, and the way to its weights.

    The arguments are the recipe's keys of the same names. `tuning` takes `lora`, `adapter`,
    `quantize`, `new_tokens`, and those of the extra losses and the router's bias. `pins` are a
    run's, and gain what they lack. `base` says where the base of an adapter or a LoRA checkpoint
    has moved to.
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
        base: str | None = None,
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
        self.is_frozen = False
        """Whether nothing will train it."""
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
        self._base_folder: Path | None = None  # If that is not `folder`.
        self._stored_config: dict[str, Any] = {}
        self._new_rows: NewRows = []
        if path is not None:
            self._open_folders(base)
        else:
            size = self.config.setdefault("vocab_size", BYTE_VOCAB_SIZE)
            eos = BYTE_EOS if isinstance(size, int) and size >= BYTE_VOCAB_SIZE else None
            self.config = {"bos_token_id": None, "eos_token_id": eos} | self.config
            self._files = byte_tokenizer_files() if eos else {}
        with naming("model.new_tokens"):
            self._add_tokens(self.tuning.new_tokens)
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
        source.is_frozen = not isinstance(settings, Recipe)
        return source

    def _open_folders(self, moved_base: str | None) -> None:
        base, weights, commits = self.name, not self.random, self.pins.hub_commits
        self.folder = named = find_model(base, commits, weights=weights)
        own = own_adapter(named)
        if own and (is_adapter_alone(named, base) or (weights and lacks_base(named))):
            try:
                base = moved_base or find_base(own)
                self.folder = find_model(base, commits, weights=weights)
                if own_adapter(self.folder):
                    raise InputError(f"{base} is itself an adapter")
            except InputError as error:
                raise InputError(
                    f"cannot open the base model of the adapter {self.name}: {error}; name the "
                    f"base as the model and set model.adapter={own}, or give it to `treadle export "
                    "--base`"
                ) from error
        if weights and own:
            if self.tuning.adapter:
                raise InputError(f"{self.name} brings its own adapter; remove model.adapter")
            self.tuning.adapter = self.name if own == named else str(own.absolute())
        if own and own != named == self.folder:  # A LoRA checkpoint, opened without its base.
            self._base, self._holds_other_base = read_base(own), True
        elif weights and hub.is_hub_id(base):
            self._base = Base(name=hub.without_revision(base), revision=commits.get(base))
        elif weights:
            self._base = Base(name=str(self.folder.resolve()))
        adapter = own or self._find_adapter()
        self._read_config(self.folder / CONFIG, adapter, named / CONFIG if own != named else None)
        self._files = side_files(self.folder)
        self._add_adapters_tokens(adapter)
        if named != self.folder:
            self._prefer_files(side_files(named))

    def _find_adapter(self) -> Path | None:
        with suppress(InputError):  # `adapter` says why, unless a resumed run does without it.
            if name := self.tuning.adapter:
                return find_adapter(name, self.pins.hub_commits, weights=not self.random)
        return None

    def _add_adapters_tokens(self, adapter: Path | None) -> None:
        """One that peft made does not list them, and may have cut spare rows off the embedding."""
        if adapter and (adapter / BASE_RECORD).exists():
            self.pins.adapter_tokens = read_base(adapter).new_tokens
        elif adapter and self.has_tokenizer:
            self.pins.adapter_tokens = gained_tokens(side_files(adapter), self._make_tokenizer())
        self._add_tokens(self.pins.adapter_tokens)
        if self._new_rows and adapter and (size := saved_vocabulary(adapter)):
            self.config = merged(self.config, {"vocab_size": size})

    def _add_tokens(self, tokens: list[str]) -> None:
        if not tokens or not (rows := add_tokens(self._files, self._make_tokenizer(), tokens)):
            return
        self._new_rows += rows
        self._base.new_tokens = list(dict.fromkeys(self._base.new_tokens + tokens))
        if not isinstance(size := text_config(self.config).get("vocab_size"), int):
            raise InputError(f"{self.name} does not state its vocab_size; set it in model.config")
        if rows[-1][0] >= size:
            if text_config(self.config).get("hidden_size_per_layer_input"):
                raise InputError(
                    "per-layer embeddings cannot grow; name spare tokens, such as <unused0>"
                )
            self.config = merged(self.config, {"vocab_size": rows[-1][0] + 1})

    @property
    def trained_tokens(self) -> list[int]:
        """The ids of model.new_tokens."""
        ids = {self.tokenizer.token_id(token) for token in self.tuning.new_tokens}
        return sorted(number for number in ids if number is not None)

    def _read_config(self, file: Path, adapter: Path | None, trained: Path | None) -> None:
        """The changes under which an adapter was trained come first, and then the user's.

        `trained` is a config that has the former already, if it is not `file`.
        """
        if adapter:
            record = read_base(adapter)
            self.pins.adapter_config, self.pins.adapter_quantize = record.config, record.quantize
            self._base.export_dtype = record.export_dtype
        self._stored_config = stored = parse_object(file.read_bytes(), file)
        if isinstance(inner := self.config.get("text_config"), dict):
            self._new_keys |= inner.keys()
        self._new_keys -= stored.keys() | text_config(stored).keys()
        changes, config = self.config, merged(stored, self.pins.adapter_config)
        if trained and trained != file:
            config = parse_object(trained.read_bytes(), trained)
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

    @property
    def quantize(self) -> str:
        """As `engine.Tuning` takes it. Weights that are stored packed stay so unless they train."""
        if self.tuning.quantize is False:
            return "none"
        as_stored = "as_stored" if self.has_adapters or self.is_frozen else "none"
        return self.tuning.quantize or self.pins.adapter_quantize or as_stored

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
            advice = (
                "give the base that the run trained on, or take `treadle export --adapter`"
                if (folder.parent / STATE).exists()
                else "name that model in model.path and the adapter in model.adapter, or delete "
                f"its {BASE_RECORD} to use it on this one"
            )
            raise InputError(
                f"the adapter {self.tuning.adapter} was trained on other weights, or another "
                f"config, than {self._base.name} has now; {advice}"
            )
        return folder

    @property
    def base(self) -> Base:
        """What an adapter on this model says of it."""
        if self._base.name and not self._base.digest and not self._holds_other_base:
            config = {k: v for k, v in self._stored_config.items() if k not in METADATA}
            self._base.digest = digest_of([config, self._tensors_digest])
        self._base.quantize = "nf4" if self.quantize == "nf4" else None
        return self._base

    @property
    def base_may_go(self) -> bool:
        """Whether the weights lie in a checkpoint, which its run may remove."""
        folder = self._base_folder or self.folder
        return bool(folder and is_checkpoint(folder))

    @cached_property
    def _tensors_digest(self) -> str | None:
        folder = None if self.random else self.folder
        return tensors_digest(weight_files(folder)) if folder else None

    def _tuning(self, *, adapters: bool) -> dict[str, Any]:
        values = self.tuning.model_dump(exclude={"lora", "adapter", "new_tokens"})
        values |= {"quantize": self.quantize, "trained_tokens": self.trained_tokens}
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
        trained = self._describe(adapters=True).trained_head_rows
        wanted = sorted({*tokens} - {*trained}) if trained is not None else []
        stored = {"vocab_size": text_config(self._stored_config).get("vocab_size")}
        config = merged(self.config, stored) if self._new_rows else self.config
        twins = engine.count_twin_rows(self.folder, json.dumps(config), wanted) if wanted else []
        for token, count in zip(wanted, twins, strict=True):
            if count:
                name = self.tokenizer.decode([token], special=True) if self.has_tokenizer else token
                raise InputError(
                    f"LoRA cannot learn the token {name}: the head stays frozen, and {self.name} "
                    f"has not learned to tell it from {count:,} other{'s' * (count > 1)}. Add "
                    "it to model.new_tokens, set model.lora=null, or start from the "
                    "instruction-tuned model"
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
        return self._make_tokenizer()

    def _make_tokenizer(self) -> Tokenizer:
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
        if folder and lacks_base(folder):
            tuning["adapter"], folder = str(folder.absolute() / "adapter"), None
        tuning["new_rows"] = [] if folder or self.random else self._new_rows
        folder = folder or self._base_folder or (None if self.random else self.folder)
        path = str(folder.absolute()) if folder else None
        device = device or self.device
        if dtype == "auto":
            dtype = "float32" if device == "cpu" else "bfloat16"
        return Weights(json.dumps(self.config), path, device, dtype, seed, tuning)

    def reference_weights(self, *, dtype: str = "auto", seed: int = 0) -> Weights:
        """The initial weights, without the parts that only training uses."""
        weights = self.weights(dtype=dtype, seed=seed, adapters=False)
        return replace(weights, tuning={k: weights.tuning[k] for k in ("quantize", "new_rows")})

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
        config = self._json(TOKENIZER_CONFIG)
        if any([config.pop(key, None) for key in _OF_THE_SOURCE]):  # noqa: C419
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
            weights = replace(weights, tuning=weights.tuning | {"quantize": "none"})
            with writing_folder(folder) as partial:
                DistributedModel(rank_group, weights).save(partial, dtype="float32")
                self.write_files(partial)
        self._base, self._base_folder = Source(folder.absolute()).base, folder
        stated = self.config.get("dtype") or self.config.get("torch_dtype")
        self._base.export_dtype = stated if stated in get_args(StoredDType) else None

    def stand_in(self) -> None:
        """Makes a run's checkpoint, opened without weights, stand for the run's first model."""
        assert self.folder
        self.random, self.stands_in = False, True
        if lacks_base(self.folder):
            whole = Source(self.folder)
            self._new_rows = whole._new_rows
            self._base_folder, _ = whole.folder, whole.adapter  # The last checks the digest.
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
