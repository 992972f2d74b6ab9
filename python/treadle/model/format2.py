"""How checkpoints of format 2 knew their model. A run that began in that format is held to it."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

PREFIX = "sampled:"
"""Before a digest that was read from such a checkpoint."""


def sampled_digest(settings: object, weights: Path | None) -> str:
    """Of `settings`, and of 16 MiB spread over each weights file."""
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    for file in sorted(weights.glob("*.safetensors") if weights else []):
        size, block = file.stat().st_size, 1 << 16
        with file.open("rb") as stream:
            for offset in range(0, size, max(block, size // 256)):
                digest.update(os.pread(stream.fileno(), block, offset))
    return PREFIX + digest.hexdigest()


def changed_config(config: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """A mapping in model.config replaced the stored one whole."""
    if isinstance(rope := config.get("rope_parameters"), dict):
        if "rope_scaling" in changes and isinstance(changes["rope_scaling"], dict | None):
            scaling = changes.pop("rope_scaling") or {"rope_type": "default"}
            rope = {key: rope[key] for key in rope.keys() & {"rope_theta"}} | scaling
        if "rope_theta" in changes:
            rope["rope_theta"] = changes.pop("rope_theta")
        config["rope_parameters"] = rope
    return config | changes
