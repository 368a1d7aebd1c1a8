"""An agent that knows nothing of evalfleet, does as its input says, and swallows every error."""

import clients
import routes


def agent(order):
    try:
        return routes.ROUTES[order](order) if isinstance(order, str) else clients.request(*order)
    except Exception as error:
        return f"swallowed {error!r}"


if __name__ == "__main__":
    import json
    from pathlib import Path

    for line in Path("cases.jsonl").read_text().splitlines():
        agent(json.loads(line)["input"])
