"""Where a model comes from: a folder, a run, a hub id, an adapter on one, or a config alone."""

import hashlib
import itertools
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from treadle import hub
from treadle.errors import InputError, naming
from treadle.files import parse_object, read_text, writing_folder
from treadle.model.adapter import find_adapter, find_base
from treadle.model.folders import GENERATION, SIDE_FILES, find_model, is_adapter_alone, own_adapter
from treadle.model.template import ChatTemplate, find_templates
from treadle.model.tokenizer import BYTE_EOS, BYTE_VOCAB_SIZE, Tokenizer, byte_tokenizer_files
from treadle.model.weights import Weights
from treadle.progress import note
from treadle.recipe import GrpoSettings, ModelSettings, Settings, StoredDType, TuningSettings
from treadle.recipe_file import validate_section

if TYPE_CHECKING:
    from treadle.engine import Model, ModelInfo
    from treadle.parallel.team import Team

_METADATA = {
    *("bos_token_id", "eos_token_id", "pad_token_id", "architectures", "max_position_embeddings"),
    *("dtype", "torch_dtype", "use_cache", "transformers_version"),
}


class Source:
    """A model's config, tokenizer and chat template, and the way to its weights.

    The arguments are the recipe's keys of the same names. `tuning` takes `lora`, `adapter`, and
    those of the extra losses and the router's bias. `commits` pins hub ids to revisions.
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
        commits: Mapping[str, str] | None = None,
        **tuning: Any,
    ) -> None:
        if isinstance(adapter := tuning.get("adapter"), os.PathLike):
            tuning["adapter"] = os.fspath(adapter)
        self.tuning = validate_section(TuningSettings, "model", tuning)
        init = validate_section(ModelSettings, "model", {"init": init}).init
        stops = list(stop_tokens) if isinstance(stop_tokens, tuple | set) else stop_tokens
        stop_tokens = validate_section(GrpoSettings, "grpo", {"stop_tokens": stops}).stop_tokens
        self.commits = dict(commits or {})
        self.stands_in = False
        """Whether this is a run's checkpoint, in the place of the model that the run began with."""
        self._device = device
        self.name = os.fspath(path or "model.config")
        self.random = path is None or init == "random"
        self.folder: Path | None = None
        # The hub id or absolute folder that an adapter names as its base.
        self.base_name = ""
        folders = [] if path is None else self._find_folders()
        self._variables, self._more_stops = dict(chat_template_kwargs or {}), stop_tokens
        self._template_name = os.fspath(chat_template or f"the chat template of {self.name}")
        self.config: dict[str, Any] = dict(config or {})
        self._new_keys = set(self.config)
        self._files: dict[str, bytes] = {}
        if self.folder:
            file = self.folder / "config.json"
            stored = parse_object(file.read_bytes(), file)
            self._new_keys -= stored.keys()
            self.config = _override(stored, self.config)
            for folder, pattern in itertools.product(folders, SIDE_FILES):
                for found in folder.glob(pattern):
                    self._files[str(found.relative_to(folder))] = found.read_bytes()
        else:
            size = self.config.setdefault("vocab_size", BYTE_VOCAB_SIZE)
            eos = BYTE_EOS if isinstance(size, int) and size >= BYTE_VOCAB_SIZE else None
            self.config = {"bos_token_id": None, "eos_token_id": eos} | self.config
            self._files = byte_tokenizer_files() if eos else {}
        if chat_template:
            self._use_template(read_text(Path(chat_template).expanduser()))

    @classmethod
    def from_settings(cls, settings: Settings, commits: Mapping[str, str] | None = None) -> Self:
        return cls(
            settings.model.path,
            config=settings.model.config,
            init=settings.model.init,
            chat_template=settings.data.chat_template,
            chat_template_kwargs=settings.data.chat_template_kwargs,
            stop_tokens=settings.grpo.stop_tokens,
            device=settings.train.device,
            commits=commits,
            **settings.model.model_dump(include=set(TuningSettings.model_fields)),
        )

    def _find_folders(self) -> list[Path]:
        """The folders that hold tokenizer files; a later one outranks an earlier."""
        base, weights = self.name, not self.random
        self.folder = named = find_model(base, self.commits, weights=weights)
        if is_adapter_alone(named):
            try:
                base = find_base(named)
                self.folder = find_model(base, self.commits, weights=weights)
                if own_adapter(self.folder) == self.folder:
                    raise InputError(f"{base} is itself an adapter")
            except InputError as error:
                raise InputError(
                    f"cannot open the base model of the adapter {self.name}: {error}; "
                    f"name the base as the model, and set model.adapter={self.name}"
                ) from error
        if weights and (own := own_adapter(named)):
            if self.tuning.adapter:
                raise InputError(f"{self.name} brings its own adapter; remove model.adapter")
            self.tuning.adapter = self.name if own == named else str(own.absolute())
        if not self.random:
            self.base_name = base if hub.is_hub_id(base) else str(self.folder.resolve())
        return list(dict.fromkeys([self.folder, named]))

    def _use_template(self, text: str) -> None:
        ChatTemplate({"default": text}, {}, self._template_name)
        self._files = {n: data for n, data in self._files.items() if not n.endswith(".jinja")}
        self._files["chat_template.jinja"] = text.encode()
        config = self._json("tokenizer_config.json")
        if config.pop("chat_template", None):
            self._files["tokenizer_config.json"] = json.dumps(config, indent=2).encode()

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
        with naming("model.adapter"):
            return find_adapter(self.tuning.adapter) if self.tuning.adapter else None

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

    @cached_property
    def info(self) -> "ModelInfo":
        """Of the model without adapters."""
        info = self._describe(adapters=False)
        for key in sorted(self._new_keys - info.config_keys - _METADATA):
            if meant := get_close_matches(key, info.config_keys - self._new_keys, 1, 0.8):
                raise InputError(f"unknown setting model.config.{key}; did you mean {meant[0]}?")
            note(f"model.config.{key} has no effect on {info.model_type}, but is exported")
        return info

    @property
    def has_tokenizer(self) -> bool:
        return "tokenizer.json" in self._files or {"vocab.json", "merges.txt"} <= set(self._files)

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
        return ChatTemplate(templates, variables, self._template_name)

    @cached_property
    def stop_tokens(self) -> list[int]:
        """Every id that the tokenizer, either config or the caller declares to end a text."""
        size = self.info.vocab_size
        declared = [self.tokenizer.eos] if self.has_tokenizer else []
        for config in (self.config, self._json(GENERATION)):
            declared += _listed(config.get("eos_token_id"))
        # A shrunken config often keeps an id that its vocabulary no longer has.
        ids = [token for token in declared if isinstance(token, int) and 0 <= token < size]
        for token in self._more_stops:
            found = [token] if isinstance(token, int) else self.tokenizer.split(token)[0]
            if len(found) != 1 or not 0 <= found[0] < size:
                raise InputError(f"grpo.stop_tokens: {token!r} is not one of the model's tokens")
            ids += found
        return list(dict.fromkeys(ids))

    def decode(self, ids: Sequence[int]) -> str:
        """The text without special tokens; empty if the model has no tokenizer."""
        return self.tokenizer.decode(ids) if self.has_tokenizer else ""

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
        """What `load` loads, for a team to load instead."""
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
        """Tells models apart by config and by blocks spread over the weights, wherever they lie."""
        return _digest([self.config, self.random], None if self.random else self.folder)

    def encoding_fingerprint(self) -> str:
        """Of all that turns text into tokens, apart from the programs that do it."""
        files = {name: hashlib.sha256(data).hexdigest() for name, data in self._files.items()}
        return _digest([files | {GENERATION: None}, repr(sorted(self._variables.items()))], None)

    def adapter_fingerprint(self) -> str | None:
        return _digest(None, self.adapter) if self.adapter else None

    def write_files(self, folder: Path) -> None:
        """The tokenizer, the template in use, and a generation config with every stop token."""
        files, generation = dict(self._files), self._json(GENERATION)
        if GENERATION not in files:
            generation = {key: self.config.get(key) for key in ("bos_token_id", "pad_token_id")}
        if GENERATION not in files or {*self.stop_tokens} - {
            *_listed(generation.get("eos_token_id"))
        }:
            generation["eos_token_id"] = self.stop_tokens or None
            files[GENERATION] = json.dumps(generation, indent=2).encode()
        for name, data in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(data)

    def export(
        self, model: "Model", folder: str | os.PathLike[str], *, dtype: StoredDType | None = None
    ) -> None:
        """Writes `model` as a new folder that transformers loads, with any adapters merged in."""
        require_vacant(folder := Path(folder).expanduser())
        with writing_folder(folder) as partial:
            model.save(partial, dtype=dtype)
            self.write_files(partial)

    def export_adapter(self, model: "Model", folder: str | os.PathLike[str]) -> None:
        """Writes the adapters of `model` as a new folder that peft loads."""
        require_vacant(folder := Path(folder).expanduser())
        with writing_folder(folder) as partial:
            model.save_adapters(partial, base_model=self.base_name)
            self.write_files(partial)
        if not self.base_name:
            note(f"{folder} names no base model: the weights under it were drawn at random")

    def keep_random_base(self, folder: Path, team: "Team", *, dtype: str, seed: int) -> None:
        """Makes `folder` the base that adapters name, and writes the weights if it is absent."""
        if not folder.exists():
            base = team.load(self.weights(dtype=dtype, seed=seed, adapters=False))
            with writing_folder(folder) as partial:
                base.save(partial, dtype="float32")
                self.write_files(partial)
        self.base_name = str(folder.resolve())


def require_vacant(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(
            f"{folder} exists and is not an empty folder; choose another, or remove it"
        )


def _digest(settings: object, weights: Path | None) -> str:
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    for file in sorted(weights.glob("*.safetensors") if weights else []):
        size, block = file.stat().st_size, 1 << 16
        with file.open("rb") as stream:
            for offset in range(0, size, max(block, size // 256)):
                digest.update(os.pread(stream.fileno(), block, offset))
    return digest.hexdigest()


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _override(config: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    if isinstance(rope := config.get("rope_parameters"), dict):
        # Newer configs keep both older keys in here, where they would outrank the override.
        if "rope_scaling" in changes and isinstance(changes["rope_scaling"], dict | None):
            scaling = changes.pop("rope_scaling") or {"rope_type": "default"}
            rope = {key: rope[key] for key in rope.keys() & {"rope_theta"}} | scaling
        if "rope_theta" in changes:
            rope["rope_theta"] = changes.pop("rope_theta")
        config["rope_parameters"] = rope
    return config | changes
