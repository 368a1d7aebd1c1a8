import threading

from evalfleet._tools import known


def test_looking_for_tools_leaves_alone_a_tuple_that_another_thread_is_making(monkeypatch):
    class Base:
        pass

    class Tool(Base):
        pass

    begun, may_end, made, read = threading.Event(), threading.Event(), [], []

    def items():
        yield []
        begun.set()
        may_end.wait()

    def reader(tool):
        may_end.set()
        thread.join()
        read.append(tool)

    thread = threading.Thread(target=lambda: made.append(tuple(items())), daemon=True)
    thread.start()
    begun.wait()
    monkeypatch.setattr(known, "_readers", {Base: reader})
    tool = Tool()

    known.framework_tools()

    assert (made, read) == ([([],)], [tool])
