"""What is said of stubs before an eval starts."""

import pytest

from evalfleet import InputError, tool
from evalfleet._tools.check import check_stubs


@tool(side_effect=True)
def wire_money(account):
    return "real"


@tool(name="math.cube_root")
def cube_root(number):
    return number ** (1 / 3)


def ship_parcel(address, express=False):
    return address


@pytest.mark.parametrize(
    ("stubs", "message"),
    [
        ({"wire_mony": 1}, "the side-effect tool 'wire_money' has no stub"),
        ({"ship_parcel": 1}, f"Name the stub '{__name__}.ship_parcel'"),
        ({"no_such_module.refund": 1}, "there is no module 'no_such_module'"),
        ({f"{__name__}.ship_parcels": 1}, "the nearest name is 'ship_parcel'"),
        ({"json.": 1}, "json has no ''"),
        ({".json": 1}, "cannot be used as an import path"),
        ({"math.floor": 1}, "not a function or method written in Python"),
        ({"json.JSONDecoder": 1}, "not a function or method written in Python"),
        ({f"{__name__}.ship_parcel": lambda where: 1}, r"the tool takes \(address, express\)"),
        ({"wire_money": lambda case: 1}, "does not fit its tool"),
    ],
)
def test_refusals(stubs, message):
    with pytest.raises(InputError, match=message):
        check_stubs(stubs)


def test_a_name_that_a_factory_may_yet_define_gets_one_warning(caplog):
    stubs = {"wire_money": lambda account, case: 1, "wire_money_abroad": 1, "math.cube_root": 2}
    check_stubs(stubs)
    check_stubs(stubs)
    [warning] = caplog.messages
    assert "'wire_money_abroad' names no tool" in warning and "nearest name is 'wire_money'" in warning
