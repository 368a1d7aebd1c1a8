"""Starting experiments that the caller runs, and reading or comparing any experiments."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import TYPE_CHECKING, Any, Self, cast

from evalfleet._client.link import Link
from evalfleet._client.report import Report
from evalfleet._client.run import Run
from evalfleet._declare.manifest import ContextManifest, check_subject, with_manifest
from evalfleet_core.base.checks import check_amount, check_name, json_fault, quote
from evalfleet_core.base.errors import InputError
from evalfleet_core.base.ids import new_id
from evalfleet_core.base.settings import Settings, checked_header, checked_url
from evalfleet_core.base.values import redact
from evalfleet_core.model.experiments import Gates, PublicExperiment, public
from evalfleet_core.model.scalars import SubjectKind
from evalfleet_core.secrets.config import stored_config
from evalfleet_core.secrets.known import hide_variables

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider

    from evalfleet_core.model.comparison import Comparison


class Client:
    """A connection to a registry, which threads may share.

    Args:
        url: The registry's address. Default: `EVALFLEET_REGISTRY_URL`, or else the local store.
        api_key: Default: `EVALFLEET_API_KEY`.
        workspace_id: Default: `EVALFLEET_WORKSPACE_ID`.
        patience_s: How long a request is retried while the registry is away, before `RegistryUnavailable`.

    Wherever an `experiment` is asked for, give its id, a unique prefix of one, or `latest`.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        api_key: str | None = None,
        workspace_id: str | None = None,
        patience_s: float = 60,
    ) -> None:
        ambient = Settings.from_env()
        settings = dataclasses.replace(
            ambient,
            registry_url=checked_url("url", url, "http", "https") or ambient.registry_url,
            api_key=checked_header("api_key", api_key) or ambient.api_key,
            workspace_id=checked_header("workspace_id", workspace_id) or ambient.workspace_id,
        )
        self._link = Link(settings, patience_s)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Release the connections. That also happens when the process exits."""
        self._link.close()

    def start_experiment(
        self,
        name: str,
        *,
        config: Mapping[str, Any] | None = None,
        dataset: str | None = None,
        context_manifest: ContextManifest | None = None,
        subject_kind: SubjectKind | None = None,
        subject_id: str | None = None,
        tracer_provider: TracerProvider | None = None,
    ) -> Run:
        """Create an experiment that the caller runs. See `evalfleet.start_experiment`."""
        from evalfleet_core.client.datasets import Datasets

        check_name("The experiment's name", name)
        if not isinstance(config, Mapping | None):
            raise InputError(f"config must be a dict, not {quote(config)}.")
        if fault := json_fault(dict(config or {})):
            raise InputError(f"config{fault}")
        check_subject(subject_kind, subject_id)
        hide_variables(os.environ)
        stored = stored_config(with_manifest(config or {}, context_manifest))
        registry = self._link.registry
        new = {
            "name": new_id("run"),  # Unique, so the registry knows a repeat of this request by it.
            "display_name": redact(name),
            "workspace_id": registry.workspace_id,
            "config": stored,
            "dataset_id": None if dataset is None else Datasets(registry).find(dataset)["dataset_id"],
            "subject_kind": subject_kind,
            "subject_id": subject_id and redact(subject_id),
        }
        return Run(self._link, registry.call("POST", "outside", new), tracer_provider)

    def open_experiment(self, experiment: str, *, tracer_provider: TracerProvider | None = None) -> Run:
        """Go on with an experiment that `start_experiment` made: after a crash, or in a second process."""
        opened = self._link.registry.call("GET", f"outside/{self._id(experiment)}")
        return Run(self._link, opened, tracer_provider)

    def experiment(self, experiment: str) -> PublicExperiment:
        """Return an experiment as `evalfleet show --json` prints it."""
        return public(self._link.registry.experiment(experiment))

    def experiments(self) -> Iterator[PublicExperiment]:
        """Yield every experiment of the workspace, newest first."""
        return map(public, self._link.registry.experiments())

    def results(self, experiment: str) -> Iterator[dict[str, Any]]:
        """Yield every result, as `evalfleet export` writes it."""
        return map(dict, self._link.registry.results(self._id(experiment)))

    def traces(self, experiment: str) -> Iterator[dict[str, Any]]:
        """Yield every trace, whether or not a result names it, as `evalfleet trace --json` prints it."""
        return self._link.registry.pages(f"experiments/{self._id(experiment)}/traces")

    def trace(self, experiment: str, case_id: str, trial: int = 0) -> dict[str, Any]:
        """Return the trace that one result names."""
        return dict(self._link.registry.trace(self._id(experiment), case_id, trial))

    def _id(self, experiment: str) -> str:
        return self._link.registry.experiment(experiment, summary=False)["experiment_id"]


def start_experiment(
    name: str,
    *,
    config: Mapping[str, Any] | None = None,
    dataset: str | None = None,
    context_manifest: ContextManifest | None = None,
    subject_kind: SubjectKind | None = None,
    subject_id: str | None = None,
    tracer_provider: TracerProvider | None = None,
) -> Run:
    """Create an experiment for an outside harness, in the registry that the environment names or locally.

    Args:
        name: Shared by the experiments that are to be compared.
        config: Settings to record. A secret in it is stored as a reference to its variable.
        dataset: A registry dataset's id or exact name. It is pinned as it stands, and `run.cases()` reads it.
        context_manifest: Stored in the config, with its digest on every span.
        subject_kind: The kind of thing under test, which `subject_id` names.
        tracer_provider: Your OpenTelemetry provider, if it is not the global one.
    """
    return Client().start_experiment(
        name,
        config=config,
        dataset=dataset,
        context_manifest=context_manifest,
        subject_kind=subject_kind,
        subject_id=subject_id,
        tracer_provider=tracer_provider,
    )


def compare(
    baseline: Report | str,
    candidate: Report | str,
    tolerance: float = 0,
    *,
    per_case: bool = False,
    max_errors: int | str = 0,
) -> Comparison:
    """Return what `evalfleet compare --json` prints. Its `verdict` is `pass`, `regression` or `error`.

    Args:
        baseline: A report, an experiment's id, a unique prefix of one, `latest`, or `previous`.
        candidate: The same, apart from `previous`.
        tolerance: How much worse a score's mean may be.
        per_case: Also fail if any one case is worse by more than the tolerance.
        max_errors: How many of the candidate's trials may have an error: a count, or a share such as "1%".
    """
    from evalfleet_core.client.comparisons import fetch_comparison
    from evalfleet_core.gates.thresholds import allowed_errors

    references = _reference(baseline), _reference(candidate)
    check_amount("tolerance", tolerance, whole=False)
    allowed_errors(str(max_errors), total=0)
    gates: Gates = {"tolerance": tolerance, "per_case": per_case}
    with closing(Link(Settings.from_env(), patience_s=3)) as link:
        found = fetch_comparison(link.registry, *references, gates, str(max_errors))
    return cast("Comparison", {key: value for key, value in found.items() if key != "gates"})


def _reference(experiment: object) -> str:
    reference = getattr(experiment, "experiment_id", experiment)
    if not isinstance(reference, str):
        raise InputError(f"compare takes reports or experiment ids, not {quote(experiment)}.")
    return reference
