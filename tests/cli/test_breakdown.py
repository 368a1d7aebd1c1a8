"""`show` says where the errors, the flaky cases and the low scores are."""


def test_error_groups_flaky_cases_and_slices(project):
    project.write(
        "shop.py",
        r"""
        from evalfleet import Eval

        def agent(n, case):
            if n >= 32:
                raise LookupError(f"no order A-{n}\x1b[2J")
            return n >= 2 or case.trial == 0

        cases = [
            {"id": f"c{n}", "input": n, "expected": True, "tags": ["refund" if n >= 24 else "status\x1b[2J"],
             "metadata": {"ticket": n, "vip": n % 2 == 0}}
            for n in range(40)
        ]
        shop = Eval("shop", data=cases, task=agent, trials=2)
        """,
    )
    ran = project.run("run", "shop.py", code=1).stdout
    assert "16  error  LookupError: no order A-32" in ran and "in c32, c33, c34, …" in ran
    assert "2 flaky cases" in ran and "c1  exact_match 1 of 2" in ran
    assert "By tag" not in ran

    shown = project.read("show", "latest", "--breakdown").stdout
    assert "16  0.500 (0.280 to 0.720)" in shown and "By vip" in shown
    assert "nearly every case" in shown and "\x1b" not in shown

    slices = project.read_json("show", "latest", "--by", "ticket")["breakdown"]["slices"]
    assert list(slices) == ["ticket"]
    assert [own["scores"]["exact_match"]["value"] for own in slices["ticket"]] == [0.5] * 2 + [1] * 30 + [
        0
    ] * 8
    assert "'vip'" in project.read("show", "latest", "--by", "vpi", code=2).output
