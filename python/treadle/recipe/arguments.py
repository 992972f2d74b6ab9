"""The arguments of `treadle.train` as a recipe."""

import os
from collections.abc import Mapping, Sized
from dataclasses import replace
from pathlib import Path
from typing import Any

from treadle.base.errors import InputError, brief
from treadle.recipe.given import Objects, name_of
from treadle.recipe.loading import assign, load_with, plain, validate
from treadle.recipe.schema import Recipe

_KEYS = {
    **{"data": "data.path", "eval_data": "data.eval_path", "rewards": "grpo.reward"},
    **{name: f"grpo.{name}" for name in ("tools", "environment", "agent")},
}
_ARGUMENTS = {key: name for name, key in _KEYS.items()}


def recipe_with(recipe: object, arguments: Mapping[str, Any], objects: Objects) -> Recipe:
    """An argument takes the place of the recipe's key. What is no text goes into `objects`."""
    given = {
        _KEYS[name]: _named(name, v, objects) for name, v in arguments.items() if v is not None
    }
    if isinstance(recipe, Recipe):
        tree = recipe.model_dump(warnings=False)  # It may have been edited.
        for key, value in given.items():
            assign(tree, key, value, Path())
        checked = validate(Recipe, tree)
        checked._origin = replace(recipe._origin, overridden=recipe._origin.overridden | {*given})
        return checked
    if isinstance(recipe, Mapping):
        recipe = {key: _within(key, value, objects) for key, value in recipe.items()}
    elif not isinstance(recipe, str | os.PathLike):
        raise InputError(
            f"recipe={brief(recipe)} should be a dict, a file, or what load_recipe returns"
        )
    return load_with(recipe, given)


def _within(key: object, value: Any, objects: Objects) -> Any:
    """A dict may hold objects under the keys that the arguments stand for."""
    if key in ("data", "grpo") and isinstance(value, Mapping):
        return {inner: _within(f"{key}.{inner}", own, objects) for inner, own in value.items()}
    if key == "data.path" and isinstance(value, list | tuple):
        return [_source(each, f"data[{place}]", objects) for place, each in enumerate(value)]
    name = _ARGUMENTS.get(str(key))
    return _named(name, value, objects) if name and value is not None else value


def _source(source: Any, name: str, objects: Objects) -> Any:
    if not isinstance(source, Mapping):
        return _rows(name, source, objects)
    return {**source, "path": _rows(name, source["path"], objects)} if "path" in source else source


def _named(name: str, value: Any, objects: Objects) -> Any:
    if name in ("data", "eval_data"):
        return _rows(name, value, objects)
    if name in ("rewards", "tools") and isinstance(value, list | tuple):
        return [_function(name, each, objects) for each in value]
    if name == "environment" and isinstance(value, Mapping) and all(map(callable, value.values())):
        return objects.add(dict(value), name)
    return _function(name, value, objects)


def _function(name: str, value: Any, objects: Objects) -> str:
    if isinstance(value, str):
        return value
    if not callable(value):
        kind = (
            "a class, or a function that makes one's object"
            if name == "environment"
            else "a function"
        )
        raise InputError(f"{name} has {brief(value)}, which should be {kind}")
    return objects.add(value, name_of(value))


def _rows(name: str, value: Any, objects: Objects) -> Any:
    require_rows(name, value)
    return plain(value) if isinstance(value, str | os.PathLike) else objects.add(value, name)


def require_rows(name: str, value: object) -> None:
    if isinstance(value, Mapping):
        splits = (
            f"; choose one, as in {name}[{next(iter(value))!r}]"
            if hasattr(value, "column_names") and value
            else ""
        )
        raise InputError(
            f"{name} is a mapping, and should be a Dataset, a DataFrame or a list of dicts{splits}"
        )
    if not isinstance(value, Sized | os.PathLike) or isinstance(value, bytes | set):
        raise InputError(
            f"{name}={brief(value)} should be a path, a Dataset, a DataFrame or a list of dicts; "
            "of a stream, take a list"
        )
