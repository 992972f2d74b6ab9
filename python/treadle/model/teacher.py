"""The model that a student is distilled from."""

from dataclasses import replace

from treadle.base.errors import InputError, brief, naming
from treadle.model.pins import Pins
from treadle.model.source import Source
from treadle.model.weights import Weights
from treadle.recipe.schema import Recipe


def open_teacher(recipe: Recipe, student: Source, *, weights: bool = True) -> Source | None:
    """Refuses one whose ids mean other tokens. Without `weights` it needs only the small files."""
    if not (path := recipe.needs.teacher):
        return None
    with naming("distill.teacher"):
        pins = Pins()
        pins.hub_commits = student.pins.hub_commits  # The run keeps to the teacher's commit too.
        init = "pretrained" if weights else "random"
        teacher = type(student)(path, init=init, device=recipe.train.device, pins=pins)
        teacher.is_frozen = True
        require_same_vocabulary(teacher, student)
        if weights:
            teacher.weights().check()
    return teacher


def require_same_vocabulary(teacher: Source, student: Source) -> None:
    problem = f"{teacher.name} has another vocabulary than {student.name}"
    if teacher.info.vocab_size != student.info.vocab_size:
        sizes = f"{teacher.info.vocab_size:,} tokens, and not {student.info.vocab_size:,}"
        raise InputError(f"{problem}: {sizes}; choose a model with the same one")
    if not (teacher.has_tokenizer and student.has_tokenizer):
        return
    theirs, own = teacher.tokenizer.vocabulary(), student.tokenizer.vocabulary()
    if differing := [
        number for number in own.keys() & theirs.keys() if own[number] != theirs[number]
    ]:
        first = min(differing)
        raise InputError(
            f"{problem}: id {first} is {brief(theirs[first])}, and not {brief(own[first])}; "
            "choose a model with the same tokenizer"
        )


def teacher_weights(recipe: Recipe, teacher: Source, device: str | None = None) -> Weights:
    return replace(teacher.weights(dtype=recipe.model.dtype, device=device), is_teacher=True)
