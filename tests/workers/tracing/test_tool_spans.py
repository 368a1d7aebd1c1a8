def test_what_a_tool_does_is_stored_beneath_its_span_and_the_agents_own_tracing_is_left_alone(project):
    project.write(
        "tools_eval.py",
        """
        import os
        from concurrent.futures import ThreadPoolExecutor
        from opentelemetry import trace
        from evalfleet import Eval, record_usage, tool

        tracer = trace.get_tracer("shop")

        @tool
        def inner(key):
            raise KeyError(key)

        @tool
        def outer():
            trace.get_current_span().set_attribute("note", "from the tool")
            with tracer.start_as_current_span("query"), ThreadPoolExecutor() as pool:
                pool.submit(inner, os.environ["SHOP_API_KEY"]).exception()
            record_usage("m", input_tokens=1)
            return "Signed in with " + os.environ["SHOP_API_KEY"]

        def agent(_):
            with tracer.start_as_current_span("plan"):
                return outer()

        tools = Eval("tools", data=[dict(id="a", input="?")], task=agent, scores=[])
        """,
    )
    project.run("run", "tools_eval.py", env={"SHOP_API_KEY": "sk-shop-0123456789abcdef"})

    spans = {span["name"]: span for span in project.read_json("trace", "latest", "a")["spans"]}
    names = {span["span_id"]: name for name, span in spans.items()}
    parents = {name: names[spans[name]["parent_span_id"]] for name in ("outer", "query", "inner", "chat m")}
    assert parents == {"outer": "plan", "query": "outer", "inner": "query", "chat m": "outer"}
    assert spans["plan"]["attributes"]["note"] == "from the tool"
    assert spans["outer"]["attributes"]["atlan.output"] == "Signed in with [redacted]"
    assert (spans["inner"]["status"], spans["inner"]["status_message"]) == ("error", "KeyError: '[redacted]'")
    assert "raise KeyError(key)" in spans["inner"]["events"][0]["attributes"]["exception.stacktrace"]
    assert "sk-shop" not in str(spans)
