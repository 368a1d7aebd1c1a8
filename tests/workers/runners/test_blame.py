"""What follows a try that gave no result."""

import pytest

from evalfleet_workers.runners.blame import Action, Death, FailedTry, History, decide

CRASH = Death("exited with code 1")
KILLED = Death("was killed by SIGKILL", from_outside=True)
STUCK = Death("was stuck past a deadline", overdue=True)

BYSTANDER = FailedTry(
    alone=False,
    death=CRASH,
    was_executing=False,
    on_new_runner=False,
    agent_ended=False,
    step_started=False,
    scorer=None,
)
EXECUTING = BYSTANDER._replace(was_executing=True)
ALONE = EXECUTING._replace(alone=True, on_new_runner=True, step_started=True)
IN_SCORER = ALONE._replace(scorer="judge")

AGAIN, APART, NEW = Action.RUN_AGAIN, Action.RUN_ALONE, Action.RUN_ON_NEW_RUNNER
AGENT, SCORER = Action.CHARGE_AGENT, Action.CHARGE_SCORER

STORIES = {
    "a bystander runs alone only when it is suspected twice": [(BYSTANDER, AGAIN), (BYSTANDER, APART)],
    "the executing trial is charged only once it has failed alone": [(EXECUTING, APART), (ALONE, AGENT)],
    "a trial that its runner suspects runs alone": [(EXECUTING._replace(death=None), APART)],
    "a crash of a used runner gets one try on a new one": [
        (ALONE._replace(on_new_runner=False), NEW),
        (ALONE, AGENT),
    ],
    "a kill from outside gets one more try, and no third": [
        (ALONE._replace(death=KILLED), NEW),
        (ALONE._replace(death=KILLED), AGENT),
    ],
    "a missed deadline is charged on a used runner too": [
        (ALONE._replace(death=STUCK, on_new_runner=False), AGENT)
    ],
    "a scorer is tried again without the agent before it is charged": [
        (IN_SCORER._replace(agent_ended=True, was_executing=False), APART),
        (IN_SCORER, SCORER),
    ],
    "a charge clears earlier suspicions": [(EXECUTING, APART), (IN_SCORER, SCORER), (BYSTANDER, AGAIN)],
    "a trial that finds its runner used up joins the next, and only then gets a new one to itself": [
        (EXECUTING._replace(death=None, exhausted=True), AGAIN),
        (EXECUTING._replace(death=None, exhausted=True), NEW),
    ],
    "a trial that is alone on a used-up runner gets a new one": [
        (ALONE._replace(death=None, on_new_runner=False, exhausted=True), NEW)
    ],
    "failures outside the user's code are never charged": [
        (ALONE._replace(step_started=False), APART),
        (ALONE._replace(death=None), APART),
        (ALONE._replace(step_started=False), Action.GIVE_UP),
    ],
}


@pytest.mark.parametrize("story", STORIES)
def test_decisions(story):
    history = History()
    for failed, expected in STORIES[story]:
        action, history = decide(failed, history)
        assert action is expected
        assert history.needs_new_runner or action is not NEW
