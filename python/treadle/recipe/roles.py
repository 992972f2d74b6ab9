"""The roles that a recipe gives processes of their own, and the ranks that each takes."""

from dataclasses import dataclass

from treadle.recipe.schema import Recipe
from treadle.recipe.sections import ParallelSettings, RoleSettings

ACTOR, ROLLOUT, REFERENCE = "actor", "rollout", "reference"


@dataclass(frozen=True)
class RoleSpec:
    role: str
    name: str
    layout: ParallelSettings
    cores: int | None
    ranks: range
    """Its places among all the processes of the run."""


def role_specs(recipe: Recipe) -> list[RoleSpec]:
    """The actor, then the rollout replicas, then the reference."""
    specs = [RoleSpec(ACTOR, ACTOR, recipe.parallel, None, range(recipe.parallel.ranks))]

    def add(role: str, name: str, settings: RoleSettings) -> None:
        sizes, first = settings.model_dump(exclude={"cores", "replicas"}), specs[-1].ranks.stop
        layout = ParallelSettings(**sizes, timeout=recipe.parallel.timeout)
        ranks = range(first, first + layout.ranks)
        specs.append(RoleSpec(role, name, layout, settings.cores, ranks))

    needs = recipe.needs
    if needs.sampler and needs.sampler.is_apart:
        for replica in range(count := recipe.rollout.replicas):
            add(ROLLOUT, f"{ROLLOUT} {replica}" if count > 1 else ROLLOUT, recipe.rollout)
    if needs.sampler and needs.sampler.placement == "disaggregated" and needs.reference:
        add(REFERENCE, REFERENCE, recipe.reference)
    return specs


def world_size(recipe: Recipe) -> int:
    return role_specs(recipe)[-1].ranks.stop
