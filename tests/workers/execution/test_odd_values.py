"""Whatever an agent returns, raises or prints is stored, printed and exported."""

import json
import sys

import pytest

ODD = ["a\ud835b", "a\x00b", "a\\u0000b"]

ODD_EVAL = f"""
    import datetime, os
    from evalfleet import Eval, Score, tool

    ODD = {ODD!r}

    @tool
    def echo(value):
        return value

    @tool
    def download():
        return "x" * 20_000_000

    def agent(input):
        if input == "large":
            return len(download())
        if input == "types":
            import numpy
            cycle = []
            cycle.append(cycle)
            day = datetime.datetime(2020, 1, 2)
            return [numpy.float32(0.5), day, {{1}}, b"ab", cycle, float("nan"), 2**53 + 1, object()]
        print(*ODD)
        echo(ODD)
        if input == "raises":
            raise ValueError(" ".join(ODD))
        if input == "crashes":
            os._exit(1)
        return {{text: text for text in ODD}}

    def whole(input, tool_calls):
        return Score(input != "large" or len(tool_calls[0]["result"]) == 20_000_000, comment=" ".join(ODD))

    def broken(input):
        if input == "text":
            raise ValueError(" ".join(ODD))

    cases = [dict(id=n, input=n, expected=ODD) for n in ("text", "raises", "crashes", *MORE)]
    odd = Eval("odd", data=cases, task=agent, scores=[whole, broken])
"""


@pytest.mark.parametrize("store", ["sqlite", "postgres"])
def test_odd_values(project, request, store):
    if store == "postgres":
        project.env["EVALFLEET_DATABASE_URL"] = request.getfixturevalue("postgres_url")
    # Converting and cutting are done before any SQL.
    more = ("types", "large") if store == "sqlite" else ()
    project.write("odd_eval.py", ODD_EVAL.replace("MORE", repr(more)))
    assert r"ValueError: a\ud835b" in project.run("run", "odd_eval.py", code=1).stdout
    results, joined = project.results(), " ".join(ODD)

    assert results["text"]["output"] == {text: text for text in ODD}
    assert results["text"]["score_details"]["whole"]["comment"] == joined
    assert results["raises"]["error"] == results["text"]["scorer_errors"]["broken"] == f"ValueError: {joined}"
    for case in ("text", "raises", "crashes"):
        assert results[case]["tool_calls"][0]["args"] == {"value": ODD}
        assert results[case]["expected"] == ODD
    assert results["text"]["printed"] == joined + "\n"
    assert results["crashes"]["printed"] == joined.encode(errors="backslashreplace").decode() + "\n"

    assert r"ValueError: a\ud835b" in project.read("show", "latest").stdout
    printed = project.read("trace", "latest", "raises").stdout
    assert r"a\ud835b" in printed
    assert "\x00" not in printed
    spans = project.read_json("trace", "latest", "raises")["spans"]
    assert json.dumps(results["raises"]["error"]) in json.dumps(spans)
    if not more:
        return

    *converted, unknown = results["types"]["output"]
    assert converted == [0.5, "2020-01-02T00:00:00", [1], "ab", ["[circular reference]"], "NaN", 2**53 + 1]
    assert unknown.startswith("<object object")

    large = results["large"]
    assert (large["output"], large["scores"]["whole"], large["truncated"]) == (20_000_000, 1, ["tool_calls"])
    assert "[truncated" in large["tool_calls"][0]["result"][-50:]


@pytest.mark.drill
@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss has another unit elsewhere")
def test_peak_memory_does_not_grow_with_the_number_of_cases(project):
    project.write(
        "wide_eval.py",
        """
        from evalfleet import Eval

        async def agent(input):
            return 1

        cases = lambda: (dict(id=f"c{n}", input=f"{n:010}" * 15_000, expected=1) for n in range(1500))
        wide = Eval("wide", data=cases, task=agent)
        """,
    )

    def peak_mb(cases):
        """Of the largest process."""
        measure = (
            "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=2); "
            "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
        )
        command = ["evalfleet", "run", "wide_eval.py", "--limit", cases, "--concurrency", 32]
        # Left to itself, glibc keeps freed batches in each thread's arena, which varies by 70 MB between runs.
        unpooled = {"MALLOC_MMAP_THRESHOLD_": "32768"}
        return project.python("-c", measure, *command, env=unpooled, timeout_s=600).json / 1024

    small, large = peak_mb(200), peak_mb(1500)
    assert large - small < 100, "The extra cases are 195 MB."
