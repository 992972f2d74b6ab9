"""What a list in an engine's object looks like from Python."""

from typing import Any, NoReturn


class Copied(list[Any]):
    """A copy that refuses edits, since they would not reach the object."""

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("this list is a copy, so assign a whole new list to the field instead")

    __setitem__ = __delitem__ = append = extend = insert = pop = remove = _refuse
    clear = reverse = sort = _refuse

    def __iadd__(self, more: Any) -> Any:  # type: ignore[misc]
        return [*self, *more]

    def __imul__(self, times: Any) -> Any:  # type: ignore[misc]
        return self * times

    def __reduce__(self) -> tuple[type, tuple[list[Any]]]:
        return list, (list(self),)
