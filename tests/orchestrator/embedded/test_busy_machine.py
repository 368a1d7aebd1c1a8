"""An embedded run waits for its own registry, however long that takes to get a turn."""

STARVED = """
import time
from evalfleet_core.client import registry
from evalfleet_registry.store.scheduling import workers

registry._HEARTBEAT_TIMEOUT_S = 0.1
answer, beats = workers.heartbeat, []

def late(*args):
    beats.append(None)
    if len(beats) in (1, 2, 3, 5, 6):
        time.sleep(0.3)
    return answer(*args)

workers.heartbeat = late
from evalfleet_cli.main import main
main()
"""


def test_heartbeats_that_time_out_are_sent_again_and_not_mentioned(project):
    project.write(
        "calm.py",
        """
        import time
        from evalfleet import Eval

        calm = Eval("calm", data=[{"input": 2.5}], task=time.sleep, scores=[])
        """,
    )
    run = project.python("-c", STARVED, "run", "calm.py")
    assert "registry" not in run.output
