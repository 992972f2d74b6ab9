"""A model's config.json, and the changes that model.config makes to it."""

import copy
from collections.abc import Mapping
from typing import Any

# The keys that do not change what a model computes.
METADATA = {
    *("bos_token_id", "eos_token_id", "pad_token_id", "architectures", "max_position_embeddings"),
    *("dtype", "torch_dtype", "use_cache", "transformers_version", "_name_or_path", "auto_map"),
    "transformers_weights",
}
_ROPE_TYPE = ("rope_type", "type")
_QUERY_SCALE = ("llama_4_scaling_beta", "original_max_position_embeddings")  # Ministral 3's.
_TEXT = "text_config"
_WHOLE_MODEL = {"model_type", "architectures", "quantization_config", "dtype", "torch_dtype"}


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """That of the text model, which may lie within a multimodal one."""
    inner = config.get(_TEXT)
    return inner if isinstance(inner, dict) else config


def merged(stored: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Mappings are merged key by key, and null removes a key from one.

    In a multimodal model, a key goes to the text model too, and only there if the top lacks it.
    """
    config, changes = copy.deepcopy(dict(stored)), dict(changes)
    if isinstance(config.get(_TEXT), dict) and isinstance(changes.get(_TEXT, {}), dict):
        text = changes.pop(_TEXT, {})
        moved = {key: changes.pop(key) for key in changes.keys() - config.keys() - _WHOLE_MODEL}
        shared = changes.keys() & config[_TEXT].keys() - _WHOLE_MODEL
        config[_TEXT] = merged(config[_TEXT], {key: changes[key] for key in shared} | moved | text)
    _change_rope(config, changes)
    return config | {key: _merged(config.get(key), value) for key, value in changes.items()}


def _merged(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict) and new):
        return new
    both = old | {key: _merged(old.get(key), value) for key, value in new.items()}
    return {key: value for key, value in both.items() if key not in new or value is not None}


def _change_rope(config: dict[str, Any], changes: dict[str, Any]) -> None:
    """Newer configs keep in rope_parameters what older ones have in rope_scaling and rope_theta.

    Takes a change under any of those names out of `changes`, and makes it where it counts.
    """
    names = ("rope_scaling", "rope_parameters")
    home = next((name for name in names if config.get(name)), None)
    if home is None or not isinstance(rope := config[home], dict):
        return
    if "full_attention" in rope:  # A change that names no kind of layer is for these.
        given = (
            changes.pop(home, None)
            if isinstance(changes.get(home), dict) and rope.keys() & changes[home]
            else None
        )
        for kind, own in rope.items():
            _change_rope(
                layer := {"rope_parameters": own}, changes if kind == "full_attention" else {}
            )
            if given and kind in given:
                _change_rope(layer, {"rope_parameters": given[kind]})
            rope[kind] = layer["rope_parameters"]
        return
    for name in names:
        if name not in changes or not isinstance(changes[name], dict | None):
            continue
        change = changes.pop(name) or {"rope_type": "default"}
        if _rope_type(change) not in (None, _rope_type(rope)):  # The old type's keys go with it.
            kept = _QUERY_SCALE if _QUERY_SCALE[0] in rope else ()
            rope = {key: rope[key] for key in rope.keys() & {"rope_theta", *kept}}
        rope = _merged(rope, change)
    if "rope_theta" in changes and (home == "rope_parameters" or "rope_theta" in rope):
        rope["rope_theta"] = changes.pop("rope_theta")
    config[home] = rope


def _rope_type(rope: Mapping[str, Any]) -> Any:
    return next((rope[key] for key in _ROPE_TYPE if key in rope), None)


def context_length(config: Mapping[str, Any]) -> int | None:
    """The longest sequence that the model is made for, if its config says."""
    config = text_config(config)
    stated = config.get("max_position_embeddings")
    if not isinstance(stated, int | float) or stated < 1:
        return None
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope = rope.get("full_attention") or rope
    if _rope_type(rope) not in ("linear", "yarn"):
        return int(stated)
    original = rope.get("original_max_position_embeddings") or stated
    return int(max(stated, original * (rope.get("factor") or 1)))
