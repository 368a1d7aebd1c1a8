"""Every message arrives as it was sent."""

import socket
from typing import get_args

from evalfleet_core.base.values import to_json
from evalfleet_core.quotas.permits import RateLimit
from evalfleet_core.traces.paid import Paid
from evalfleet_workers.runners import messages as m

ODD = "tab\t line\n nul\0 \ud835"
SPANS = [("01", to_json({"name": ODD})), ("02", to_json({"name": "x" * 70_000}))]
SAMPLES = [
    m.Load({"name": ODD}, "/root", "/cwd"),
    m.Run({"case": ODD}),
    m.Cancel("id"),
    m.PermitsGranted([1.5]),
    m.Ready(1, 2),
    m.LoadFailed(ODD),
    m.Pulse(),
    m.Retire(),
    m.MetricsWanted("/tmp/results"),
    m.MetricsComputed({"task_metrics_error": "ValueError"}),
    m.SecretsFound([ODD]),
    m.PermitsWanted(RateLimit("provider", 5, 1), 3),
    m.Waiting("id", True),
    m.StepStarted("id", None, 3),
    m.Stuck("id", "Stack:\n\tline"),
    m.SpanSeen("id", *SPANS[0]),
    m.CallSeen("id", 0, {"name": ODD}),
    m.Progressed("t", Paid(1, 2, 3, 0.5, 0), ["[1]", "[2]"]),
    m.AgentEnded("id", None, []),
    m.AgentEnded("id", {"output": ODD}, SPANS),
    m.TrialEnded(
        "id", {"marks": {}, "score_owners": {}, "evidence": to_json({"output": ODD}), "spans": SPANS}
    ),
    m.Suspected("id"),
    m.GaveBack("id", ODD),
    m.Credited("id", 1.5),
    m.ProviderNews(["origin", ODD, "digest"], {"wanted": [1.5]}),
    m.ProviderStanding({"error": ODD}),
]


def test_each_type_crosses_the_socket():
    assert set(map(type, SAMPLES)) == set(get_args(m.Message))
    ours, theirs = socket.socketpair()
    with ours, theirs:
        sender, receiver = m.Channel(ours), m.Channel(theirs)
        for message in SAMPLES:
            sender.send(message)
            while not (received := receiver.receive()):
                pass
            assert repr(received) == repr([message])
        ours.close()
        assert receiver.receive() is None
