"""From FILE:FUNCTION or MODULE:FUNCTION to the function, and what a run knows of it."""

import ast
import hashlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, cast

from treadle.base.errors import InputError, suggest
from treadle.recipe.given import find_given, is_given
from treadle.rewards.code_digest import code_digest


@dataclass(frozen=True)
class Description:
    """What a run needs to know of a function, in values that pass between processes."""

    signature: inspect.Signature
    code: list[str]
    """Digests of the files that it is written in."""


def describe(function: Callable[..., Any], module: ModuleType | None = None) -> Description:
    """`module` is the one in which it was looked up."""
    try:
        given = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        given = inspect.signature(lambda **_: None).parameters.values()
    bare = (
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else None)
        for p in given
    )
    files = dict.fromkeys(_own_files(module, set())) if module else {}
    code = sorted(hashlib.sha256(file.read_bytes()).hexdigest() for file in files)
    return Description(inspect.Signature(list(bare)), code)


def describe_named(name: str, modules: dict[str, ModuleType]) -> Description:
    """Of a function, or a dict of environments."""
    found = find_function(name, modules, dict)
    if not is_given(name):
        return describe(found, modules[name.rpartition(":")[0]])
    own = tuple(found.items()) if isinstance(found, dict) else found
    return Description(describe(found).signature, [code_digest(own)])


def _own_files(module: ModuleType, seen: set[str]) -> Iterator[Path]:
    """Its file, and those of the modules beside or below it that it uses."""
    seen.add(module.__name__)
    if not (file := Path(getattr(module, "__file__", None) or "")).is_file():
        return
    yield file
    for value in [*vars(module).values(), *_imported_from(file, module.__package__)]:
        with suppress(Exception):  # Any object may lie in a module, and object to being looked at.
            used = value if inspect.ismodule(value) else sys.modules[value.__module__]
            place = Path(used.__file__ or "").relative_to(file.parent)
            if used.__name__ not in seen and "site-packages" not in place.parts:
                yield from _own_files(used, seen)


def _imported_from(file: Path, package: str | None) -> Iterator[ModuleType]:
    """A constant does not say which module it came from."""
    with suppress(SyntaxError, ValueError, ImportError):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.ImportFrom):
                name = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from filter(None, [sys.modules.get(name)])


def loaded_module(name: str) -> ModuleType | None:
    """That of MODULE:FUNCTION, if this program has imported it, and so shares its state."""
    return sys.modules.get(name.rpartition(":")[0])


def describe_failure(error: BaseException, file: str | None = None) -> str:
    """An exception in the user's code and the line of `file` that it came through, if any."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == file]
    place = f" ({file}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{place}"


def find_function(spec: str, modules: dict[str, ModuleType], *also: type) -> Callable[..., Any]:
    """`modules` remembers what was loaded, so that the functions of one file share its state.

    A value of one of the types in `also` will do too.
    """
    if is_given(spec):
        return cast("Callable[..., Any]", find_given(spec))
    origin, _, name = spec.rpartition(":")
    if not origin:
        raise InputError(f"{spec} is not FILE:NAME or MODULE:NAME")
    if origin not in modules:
        is_file = origin.endswith(".py") or "/" in origin
        if is_file and not Path(origin).is_file():
            raise InputError(f"{origin}: no such file")
        # As when Python runs a script, modules beside the file, or in this folder, can be imported.
        if (folder := str((Path(origin).parent if is_file else Path()).absolute())) not in sys.path:
            sys.path.append(folder)
        try:
            module = _run_file(Path(origin)) if is_file else importlib.import_module(origin)
            modules[origin] = module
        except (Exception, SystemExit) as error:
            raise InputError(f"cannot load {origin}: {describe_failure(error, origin)}") from error
    functions = {
        key: value
        for key, value in vars(modules[origin]).items()
        if callable(value) or isinstance(value, also)
    }
    if name not in functions:
        raise InputError(f"{origin} has no function {name}{suggest(name, functions)}")
    function: Callable[..., Any] = functions[name]
    return function


def _run_file(path: Path) -> ModuleType:
    module = ModuleType(f"treadle_rewards_{path.stem}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses and pickle look a module up by name.
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module
