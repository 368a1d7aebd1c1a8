"""A runner's output belongs to the trial that was running when it was written, not when it was read."""

import os
import threading

import pytest

from evalfleet_workers.runners.runner import Output


@pytest.fixture
def pipe():
    reading, writing = os.pipe()
    output = Output(reading)
    with os.fdopen(writing, "wb", buffering=0) as writer:
        yield output, writer


@pytest.mark.parametrize("earlier", [b"ending\n", b"x" * 16_384, "é".encode()[:1]], ids=len)
def test_what_an_earlier_trial_left_unread_is_not_the_next_ones(pipe, earlier):
    output, writer = pipe
    writer.write(earlier)
    output.forget()
    writer.write(b"starting\n")
    assert output.text() == "starting\n"
    writer.close()
    output.follow()


def test_last_words_are_kept_while_another_process_holds_the_pipe(pipe):
    output, writer = pipe
    for byte in "Fatal: é".encode() + b"\xff":
        writer.write(bytes([byte]))
        text = output.text()
    assert text == "Fatal: é\ufffd"
    writer.close()
    output.follow()
    assert output.text() == text


def test_every_trial_gets_its_own_output_from_a_busy_pipe(pipe):
    output, writer = pipe
    follower = threading.Thread(target=output.follow, daemon=True)
    follower.start()
    for trial in range(200):
        writer.write(b"x" * 200_000)
        output.forget()
        writer.write(b"trial %d" % trial)
        assert output.text() == f"trial {trial}"
    writer.close()
    follower.join()
