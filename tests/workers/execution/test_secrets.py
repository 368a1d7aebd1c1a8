"""Secrets reach no result or trace, and the fleet's own settings do not reach the agent."""

import json

SECRETS = {
    "FROM_SHELL": "shell-0123456789",
    "AT_IMPORT": 'import-"é"-0123456789',
    "IN_TRIAL": "trial-0123456789",
}

LEAKY_EVAL = """
    import json, os, subprocess
    from opentelemetry import trace
    from evalfleet import Eval, Score, tool

    SECRETS = json.loads(os.environ["FIXTURE"])
    os.environ["DOTENV_TOKEN"] = SECRETS["AT_IMPORT"]
    TEXT = "<" + " ".join(SECRETS.values()) + ">"

    @tool
    def call(headers):
        return TEXT

    def agent(input):
        os.environ["LATE_PASSWORD"] = SECRETS["IN_TRIAL"]
        if input == "environment":
            seen = repr(os.environ) + str(os.environ.copy()) + subprocess.check_output("env", text=True)
            return [name for name in ("API_KEY", "REGISTRY_URL", "BROKER_URL") if f"EVALFLEET_{name}" in seen]
        print(TEXT, json.dumps(TEXT), repr(TEXT))
        call({TEXT: TEXT})
        with trace.get_tracer("agent").start_as_current_span(TEXT, attributes={"key": json.dumps(TEXT)}):
            if input == "crashes":
                os.write(2, TEXT.encode())
                os._exit(1)
            if input == "raises":
                raise ValueError(TEXT)
        return TEXT

    def notes(output):
        return {"real": Score(output == TEXT, comment=TEXT, metadata={"key": TEXT}), "unusable": TEXT}

    def raises():
        raise KeyError(TEXT)

    def real_error(error):
        return TEXT in (error or "")

    SCORERS = [notes, raises, real_error]

    def evaluate(*names):
        return Eval("leaky", data=[dict(id=n, input=n) for n in names], task=agent, scores=SCORERS)

    leaky = evaluate("returns", "raises", "crashes", "environment")

    if __name__ == "__main__":
        evaluate("returns", "raises", "environment").run()
        assert os.environ["EVALFLEET_API_KEY"], "The caller keeps its settings."
"""

ENV = {"FIXTURE": json.dumps(SECRETS), "PROVIDER_API_KEY": SECRETS["FROM_SHELL"]}
REDACTED = "<[redacted] [redacted] [redacted]>"


def check(project):
    results = project.results()
    traced = [case for case in ("returns", "raises", "crashes") if case in results]
    stored = json.dumps([results, *(project.read_json("trace", "latest", case) for case in traced)])
    for start in ("shell-", "import-", "trial-0"):
        assert start not in stored, stored[stored.find(start) - 200 :][:400]
    assert results["returns"]["output"] == results["returns"]["score_details"]["real"]["comment"] == REDACTED
    assert results["returns"]["scores"]["real"] == 1, "Scorers see the real output."
    assert results["raises"]["error"] == f"ValueError: {REDACTED}"
    assert results["raises"]["scores"]["real_error"] == 1
    assert all(results[case]["printed"].startswith(REDACTED) for case in traced)
    assert results["environment"]["output"] == []
    return results


def test_on_a_worker(project, fleet):
    project.write("leaky_eval.py", LEAKY_EVAL)
    fleet.add_worker(env=ENV)
    project.run("run", "leaky_eval.py", env=ENV, code=1)
    assert check(project)["crashes"]["printed"].endswith(REDACTED)


def test_under_eval_run(project, fleet):
    project.write("leaky_eval.py", LEAKY_EVAL)
    project.python("leaky_eval.py", env=ENV)
    check(project)
