"""What is said of stubs before an eval starts."""

import pytest

from tests.support import Project

SHOP = """
    from evalfleet import tool

    @tool(side_effect=True)
    def wire_money(account): ...

    @tool(name="math.cube_root")
    def cube_root(number): ...

    def ship_parcel(address, express=False): ...
    def notify(who): ...

    class Pager:
        def notify(self, who): ...

    def make_tools():
        from later import restock

        def made_by_a_factory(): ...
"""
REFUSED = {
    '{"wire_mony": 1}': "the side-effect tool 'wire_money' has no stub",
    '{"ship_parcels": 1}': "no tool or function of that name; the nearest name is 'ship_parcel'",
    '{"notify": 1}': "names several functions: shop.notify, shop.Pager.notify",
    '{"no_such_module.refund": 1}': "there is no module 'no_such_module'",
    '{"shop.ship_parcels": 1}': "the nearest name is 'ship_parcel'",
    '{"json.": 1}': "json has no ''",
    '{".json": 1}': "cannot be used as an import path",
    '{"math.floor": 1}': "not a function or method written in Python",
    '{"json.JSONDecoder": 1}': "not a function or method written in Python",
    '{"shop.ship_parcel": lambda where: 1}': "the tool takes (address, express)",
    '{"restock": lambda: 1}': "the tool takes (item)",
    '{"wire_money": lambda case: 1}': "does not fit its tool",
    '{"https://pay.example.com": 1}': "it has no method",
    '{"POST /refunds": 1}': "its URL has no scheme and host",
    '{"SEND https://pay.example.com": 1}': "its method is not one of",
    '{"POST https://pay.example.com": lambda: 1}': "it is called with the request",
}
ACCEPTED = [
    '{"wire_money": lambda account, case: 1, "math.cube_root": 2}',
    '{"made_by_a_factory": 1, "restock": 2, "ship_parcel": 3, "shop.Pager.notify": 4}',
    '{"POST https://pay.example.com": lambda request, case: 1}',
]
CHECK = """
    import json, sys
    import shop
    from evalfleet import InputError
    from evalfleet._tools.check import check_stubs

    def said(stubs):
        try:
            return check_stubs(eval(stubs))
        except InputError as error:
            return str(error)

    print(json.dumps({stubs: said(stubs) for stubs in sys.argv[1:]}))
"""


@pytest.fixture(scope="module")
def said(tmp_path_factory):
    with Project(tmp_path_factory.mktemp("checks")) as project:
        project.write("shop.py", SHOP)
        project.write("later.py", "def restock(item): ...")
        return project.python(project.write("check.py", CHECK), *REFUSED, *ACCEPTED).json


@pytest.mark.parametrize("stubs", REFUSED)
def test_a_stub_that_cannot_work_is_refused(said, stubs):
    assert REFUSED[stubs] in said[stubs]


@pytest.mark.parametrize("stubs", ACCEPTED)
def test_a_stub_that_can_is_not(said, stubs):
    assert said[stubs] is None
