"""An experiment as users read it."""

from typing import TYPE_CHECKING, Any, cast

if TYPE_CHECKING:
    from evalfleet_core.model.experiments import Experiment, PublicExperiment


def public(experiment: "Experiment") -> "PublicExperiment":
    """Return the experiment without the fields that only evalfleet's own processes read."""
    from evalfleet_core.model.experiments import PublicExperiment  # Too heavy for `import evalfleet`.

    fields = cast(dict[str, Any], experiment)
    return cast(PublicExperiment, {name: fields[name] for name in PublicExperiment.__annotations__})
