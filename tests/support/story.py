"""A store that real commands filled, with a run for every way to end, and the exit code that each gave."""

from typing import NamedTuple

from tests.support.project import Project

_SHOP = """
    import asyncio
    import os
    from pathlib import Path

    import probe
    from evalfleet import Eval, record_usage, scorers, tool

    @tool
    async def look_up(what):
        await asyncio.sleep(0.002)
        return what

    @tool
    def pay(express):
        return "paid"

    def first_time(name):
        marker = Path(probe.FOLDER, name)
        return not marker.exists() and not marker.touch()

    async def agent(number, case):
        record_usage("house", input_tokens=10, output_tokens=5, cost_usd=0.01)
        if str(number) == os.environ.get("RAISES"):
            raise ConnectionError("The warehouse is away.")
        refused = str(number) in Path(__file__).with_name("prompt.txt").read_text().split()
        unlucky = str(number) == os.environ.get("UNLUCKY") and case.trial == 1 and first_time("unlucky")
        wrong = refused or unlucky or number in case.config["skips"]
        await asyncio.gather(*map(look_up, ["stock", "order"] if wrong else ["order", "stock"]))
        pay(1 if wrong and number == 3 else True)
        return -1 if wrong else number

    def tone():
        return {tone}

    shop = Eval(
        "shop",
        dataset="orders",
        task=agent,
        scores=[scorers.exact_match, tone],
        trials=2,
        config={{"skips": [], "system": "You are a clerk.\\nBe brief.\\nSign off."}},
    )
"""
_WIDE = """
    from evalfleet import Eval

    def named(output):
        return 1

    cases = [{"id": f"w{number}", "input": number, "expected": number} for number in range(260)]
    wide = Eval("wide", data=cases, task=lambda number: number, scores=[named])
"""
_ARMS = """
    from evalfleet import Eval, record_usage

    def agent(number, case):
        large = case.config["model"] == "large"
        record_usage(case.config["model"], input_tokens=10, output_tokens=5, cost_usd=0.05 if large else 0.01)
        return number if large or number % 2 else -1

    cases = [{"id": f"a{number}", "input": number, "expected": number} for number in range(4)]
    arms = Eval("arms", data=cases, task=agent, config={"model": "large"})
"""
PROMPT = "Answer every order.\nBe polite.\n"
REFUSING = "Answer every order.\nRefuse orders 3 4 5 <b>always</b>\nBe polite.\n"


class Story(NamedTuple):
    """The store, for reading only. `ids` are by the names in `tell`, and `codes` are exit codes by id."""

    project: Project
    store: str
    ids: dict[str, str]
    codes: dict[str, int]
    url: str = ""
    """The viewer's address."""


def tell(project, store):
    """Fill the store at that URL. The eval `shop` has cases c1 to c10, from the dataset `orders`."""
    story = Story(project, store, {}, {})
    ids, codes = story.ids, story.codes
    project.env["EVALFLEET_DATABASE_URL"] = store

    def note(name, ended, expected):
        assert ended.code == expected, (name, ended.stdout, ended.stderr)
        document = ended.json
        ids[name] = document.get("experiment_id") or document["suite_id"]
        codes[ids[name]] = ended.code
        for member in document.get("experiments", ()):
            own = ids[f"{name} {member['config']['model']}"] = member["experiment_id"]
            codes[own] = {"pass": 0, "regression": 1}[member["verdict"]["result"]]

    def run(name, expected, *arguments, **env):
        note(name, project.run(*arguments, "--json", code=None, env=env), expected)

    def night(name, expected, *flags, baseline="previous", **env):
        run(name, expected, "run", "shop_eval.py", "--baseline", baseline, *flags, **env)

    orders = [{"id": f"c{number}", "input": number, "expected": number} for number in range(1, 11)]
    project.read("dataset", "push", project.write_jsonl("orders.jsonl", orders), "--name", "orders")
    project.write("shop_eval.py", _SHOP.format(tone=0.8))
    project.write("prompt.txt", PROMPT)
    night("first", 0)
    night("lucky", 0, UNLUCKY="3")  # Trial 1 of c3 fails, and fresh trials do not confirm it.
    night("floor", 1, "--min-score", "tone=0.9")
    run("floor alone", 1, "run", "shop_eval.py", "--min-score", "tone=0.9")
    night("smoke", 0, "--limit", "3")
    night("errors", 1, RAISES="7")
    run("retried", 0, "retry", ids["errors"])
    night("paused", 3, "--max-cost", "0.03", "--concurrency", "1")
    night("cancelled", 3, "--max-cost", "0.03", "--concurrency", "1")
    project.read("cancel", ids["cancelled"])

    project.write("prompt.txt", REFUSING)
    night("regression", 1, "--explain", baseline=ids["first"])
    system = "system=You are a clerk.\nBe thorough.\nSign off."
    night("tolerated", 0, "--tolerance", "0.5", "--set", system, baseline=ids["first"])
    night("accepted", 1, "--no-confirm", baseline=ids["first"])
    project.read("accept", ids["accepted"])
    project.write("shop_eval.py", _SHOP.format(tone=0.7))
    run("rescored", 0, "rescore", ids["first"], "shop_eval.py")

    project.write("wide_eval.py", _WIDE)
    run("unknown score", 2, "run", "wide_eval.py", "--min-score", "nameless=1")
    run("stopped early", 0, "run", "wide_eval.py", "--baseline", ids["unknown score"], "--stop-early", "0.2")

    project.write("arms_eval.py", _ARMS)
    sweep = "run", "arms_eval.py", "--sweep", "model=small,large"
    run("green suite", 0, *sweep)
    run("red suite", 1, *sweep, "--min-score", "exact_match=0.9")
    return story
