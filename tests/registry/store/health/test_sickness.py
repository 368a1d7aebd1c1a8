"""The rules for provisional failures, where workers come and go."""

from evalfleet_registry.store.health import exclusions, sickness
from evalfleet_registry.store.health.sickness import Ended, Orders, Situation


class Story:
    def __init__(self, *serving):
        self.health, self.serving, self.number = {}, serving, 0
        self.review()

    def run(self, worker, count, error=None, case_id=None, scorer_errors=()):
        numbers = range(self.number, self.number + count)
        self.number += count
        return {self.end(worker, number, error, case_id, scorer_errors) for number in numbers}

    def end(self, worker, number, error=None, case_id=None, scorer_errors=()):
        marks = {"outcome": "error" if error else "ok", "error": error, "scorer_errors": dict(scorer_errors)}
        return sickness.note(self.health, worker, Ended(number, case_id or str(number), "", marks), 0)

    def review(self, now=1, paused=False):
        return sickness.review(self.health, Situation(self.serving, {}, 1000, paused, now, 10))

    def kinds(self):
        return {one["worker_id"]: one["kind"] for one in exclusions.listed(self.health)}


def test_a_lone_workers_failures_are_results_at_once():
    assert Story("a").run("a", 30, "KeyError: 1") == {"store"}


def test_one_failure_waits_two_leases_at_most_and_not_through_a_pause():
    for moment in ({"now": 21}, {"paused": True}):
        story = Story("a", "b")
        story.run("a", 1)
        assert story.run("a", 1, "KeyError: 1") == {"hold"}
        assert story.review(now=19) == Orders()
        assert story.review(**moment) == Orders(store=[1])


def test_one_cases_trials_make_a_suspect_only_when_they_are_very_many():
    story = Story("a", "b")
    story.run("a", 20)
    story.run("b", 20, "KeyError: 1", case_id="one")
    assert (story.review(), story.kinds()) == (Orders(), {})
    story.run("b", 40, "KeyError: 1", case_id="two")
    assert (len(story.review().check), story.kinds()) == (5, {"b": "suspect"})


def test_a_suspect_whose_judge_fails_and_which_is_stopped_during_its_check_costs_nothing():
    story = Story("a", "b")
    story.run("a", 20)
    story.run("b", 8, scorer_errors={"judge": "AuthenticationError: no key"})
    assert {story.end("a", number) for number in story.review().check} == {"check"}
    story.serving = ["a"]
    story.review()
    assert (story.review(), story.kinds()) == (Orders(run_again=list(range(20, 28))), {"b": "sick"})


def test_a_failing_replacement_of_the_only_worker_waits_until_the_user_goes_on():
    story = Story("old")
    story.run("old", 20)
    story.serving = ["new"]
    assert story.run("new", 8, "KeyError: 1") == {"hold"}
    assert (story.review(), story.kinds()) == (Orders(), {"new": "suspect"})
    sickness.trust_suspects(story.health)
    assert (story.review(), story.kinds()) == (Orders(store=list(range(20, 28))), {})


def test_a_check_goes_on_without_a_trial_that_was_lost():
    story = Story("a", "b")
    story.run("a", 20)
    story.run("b", 8, "KeyError: 1")
    lost, *others = story.review().check
    sickness.forget(story.health, [lost])
    for number in others:
        story.end("a", number)
    assert story.review() == Orders(check=others)
