from evalfleet_orchestrator.drive.loop import next_wait_s


def test_the_driver_asks_again_before_the_spare_trials_run_out():
    assert next_wait_s(sent=100, spare=16, running=16, since_s=0.2) == 0.15
    assert next_wait_s(sent=4, spare=16, running=16, since_s=0.25) == 0.5


def test_it_asks_less_often_while_trials_run_and_none_is_due():
    assert next_wait_s(sent=0, spare=16, running=16, since_s=0.3) == 0.6
    assert next_wait_s(sent=0, spare=16, running=16, since_s=30) == 1
    assert next_wait_s(sent=0, spare=0, running=0, since_s=30) == 0.25
