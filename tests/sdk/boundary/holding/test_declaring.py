import pytest

from evalfleet import Eval, InputError
from evalfleet._declare.quotas import ceilings_per_s


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"quotas": 500}, "quotas must be a dict"),
        ({"quotas": {"m": 500}}, "The quota of 'm'"),
        ({"quotas": {"m": {}}}, "The quota of 'm'"),
        ({"quotas": {"m": {"rpm": 500}}}, "requests_per_min or tokens_per_min"),
        ({"quotas": {"m": {"tokens_per_min": "1k"}}}, "tokens_per_min of 'm'"),
        ({"quotas": {"m": {"requests_per_min": 0}}}, "more than 0"),
        ({"provider_patience_s": -1}, "provider_patience_s"),
    ],
)
def test_bad_terms_are_refused(options, said):
    with pytest.raises(InputError, match=said):
        Eval("e", data=[], task=str, **options)


def test_a_ceiling_goes_by_the_models_own_name():
    quotas = {"openai/gpt-5": {"requests_per_min": 600, "tokens_per_min": 6000}}
    assert ceilings_per_s(quotas, "gpt-5") == {"requests": 10, "tokens": 100}
    assert ceilings_per_s(quotas, "gpt-5-mini") == {}
