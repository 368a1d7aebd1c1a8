"""Trials that each leave files and processes behind, and of which some hang or crash."""

import multiprocessing
import os
import subprocess

import probe

from evalfleet import Eval

SLEEP = f"sleep {os.environ['SLEEP_S']}"


def agent(number, case):
    (locked := case.workdir / "locked").mkdir()
    (locked / "file").touch()
    locked.chmod(0o500)
    subprocess.run(f"setsid {SLEEP} &", shell=True, cwd=case.workdir, check=True)
    child = subprocess.Popen(SLEEP.split(), start_new_session=number % 2 == 0)
    probe.log([number, os.getpid()])
    if number % 50 == 7:
        os._exit(1)
    if number % 50 == 9:
        multiprocessing.get_context("fork").Process(
            target=os.spawnvp, args=(os.P_WAIT, "sleep", SLEEP.split())
        ).start()
    if number % 20 == 3:
        child.wait()
    if number % 20 == 5:
        raise ValueError(number)
    if number == 100:
        probe.wait_at()
    return number


def left_a_file(case):
    return (case.workdir / "locked/file").exists()


def declare(inputs, **options):
    return Eval(
        f"rough-{len(inputs)}",
        data=[{"input": each} for each in inputs],
        task=agent,
        scores=[left_a_file],
        **options,
    )


many = declare(range(200), timeout_s=3)
held = declare([100])
