"""Trials with no environment and no folder, whose processes outlive the call that started them."""

import os
import subprocess

from evalfleet import Eval

started = {}


def agent(step):
    if step != "look":
        started[step] = subprocess.Popen(["sleep", os.environ["SLEEP_S"]])
    if step == "hang":
        started[step].wait()
    return {name: process.poll() for name, process in started.items()}


steps = [{"id": step, "input": step} for step in ("start", "hang", "look")]
main = Eval("sharing", data=steps, task=agent, scores=[], timeout_s=1)
