"""Making the `Case` that user code gets from what is stored, with this process's secrets for the references."""

import json

from evalfleet import Case, Eval
from evalfleet_core.base.values import to_json
from evalfleet_core.model.cases import case_body
from evalfleet_core.model.experiments import Experiment
from evalfleet_core.secrets.references import require_variables, resolved, resolved_config
from evalfleet_workers.job import Job


class Cases:
    """The maker of one experiment's cases. It is refused where a variable that they refer to is not set."""

    def __init__(self, ev: Eval, experiment: Experiment) -> None:
        plan, config = experiment["plan"], experiment["config"]
        source = plan.get("source") if plan else None
        # A rescore needs none of the agent's keys, unless a scorer can read them.
        if not source or source["calls_agent"] or any("case" in scorer.parameters for scorer in ev.scorers):
            config = resolved_config(config)
        self._config = to_json(config) if config else None
        self._variables = plan.get("case_secrets", []) if plan else []
        require_variables(self._variables, "a case of the experiment")

    def fresh(self, job: Job) -> Case:
        """Return a copy that the caller may change."""
        body, case_id = case_body(job["case"]), job["case_id"]
        if self._variables:
            body, case_id = resolved([body, case_id], self._variables)
        config = json.loads(self._config) if self._config else {}
        return Case(**body, id=case_id, trial=job["trial"], config=config)
