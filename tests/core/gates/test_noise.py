"""Whether a regressed case is newly broken or flaky."""

import pytest

from evalfleet_core.gates.noise import history
from evalfleet_core.model.scale import USUAL_SCALE, Scale


def trials(*values):
    return [{"outcome": "ok", "scores": {"a": value, "b": value}, "scorer_errors": {}} for value in values]


@pytest.mark.parametrize(
    ("runs", "tonight", "mark"),
    [
        ([[1], [1], [1]], [0], "newly_broken"),
        ([[1], [0], [1]], [0], "flaky"),
        ([[1, 0, 1]], [0, 0, 1], "flaky"),
        ([[0], [0], [1]], [0], "newly_broken"),  # It was mended.
        ([[1], [1], [0]], [0], "newly_broken"),  # It broke unnoticed, and has not come back.
        ([[0.9], [0.8], [0.9]], [0.2], "newly_broken"),
        ([[0.9], [0.7], [0.9]], [0.8], "flaky"),
        ([[], [None], [1]], [0], None),
    ],
)
def test_a_case_is_flaky_if_it_has_fallen_as_low_and_come_back(runs, tonight, mark):
    assert history(trials(*tonight), {"a": (USUAL_SCALE, [trials(*run) for run in runs])}) == mark


def test_a_case_is_newly_broken_if_it_is_so_in_any_score():
    flaky, steady = [trials(3), trials(9), trials(3)], [trials(3), trials(3)]
    lower = Scale("lower", 0, 10)
    assert history(trials(8), {"a": (lower, flaky)}) == "flaky"
    assert history(trials(8), {"a": (lower, flaky), "b": (lower, steady)}) == "newly_broken"
