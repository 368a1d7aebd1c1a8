"""What `broker/consumers.py` assumes of Celery and kombu. A failure here means that their caps cannot rise yet."""

import inspect

from celery import Celery, Task
from celery.app.trace import trace_task
from celery.concurrency.thread import TaskPool
from celery.worker.consumer import Consumer
from kombu.transport.virtual import Channel


def parameters(fn):
    return list(inspect.signature(fn).parameters)


def test_a_consumer_connects_and_receives_through_the_methods_that_we_replace():
    assert parameters(Consumer.ensure_connected) == ["self", "conn"]
    assert "self.ensure_connected(" in inspect.getsource(Consumer.connection_for_read)
    assert parameters(Task.start_strategy)[:3] == ["self", "app", "consumer"]
    assert "task.start_strategy(self.app, self)" in inspect.getsource(Consumer.update_strategies)
    assert Channel.do_restore is True


def test_the_threads_pool_has_an_executor_and_a_limit():
    pool = TaskPool(limit=3, app=Celery(set_as_current=False))
    with pool.executor as executor:
        assert (pool.limit, executor.submit(str, 1).result()) == (3, "1")


def test_a_traced_task_sees_the_headers_of_its_message():
    app, seen = Celery(set_as_current=False), []

    @app.task(bind=True, ignore_result=True, shared=False)
    def note(task, number):
        seen.append((task.request.id, task.request.get("published_ns"), number))

    trace_task(note, "id", [1], {}, {"id": "id", "published_ns": 5}, app=app)
    assert seen == [("id", 5, 1)]
