"""An agent that uses the SDK runs in production on Windows."""

from evalfleet.testing import ScriptedServer

WITHOUT_POSIX = """
    # The standard library chooses by platform as it is imported, so it comes first.
    import asyncio, concurrent.futures.thread, logging, os, random, signal, subprocess, sys, threading, uuid

    for module, names in {
        os: "register_at_fork fork killpg setsid getuid geteuid pread O_NONBLOCK O_ASYNC WNOHANG",
        signal: "SIGKILL SIGHUP SIGALRM SIGUSR1 SIGPIPE SIGCHLD SIGSTOP setitimer",
    }.items():
        for name in names.split():
            delattr(module, name)
    sys.modules.update(dict.fromkeys(["fcntl", "pwd", "grp", "resource", "termios"]))

    import evalfleet

    @evalfleet.tool(side_effect=True)
    def refund(order_id):
        with evalfleet.rate_limit("provider", requests_per_s=100):
            evalfleet.record_usage("model", input_tokens=1)
            return order_id

    @evalfleet.tool
    async def look(order_id):
        async with evalfleet.rate_limit("provider", requests_per_s=100):
            return order_id

    assert (refund("A1"), asyncio.run(look("A2"))) == ("A1", "A2")

    import evalfleet._client.tracing

    for url in (sys.argv[1], None):
        try:
            evalfleet.Client(url, patience_s=0).experiment("latest")
        except evalfleet.RegistryError:
            print("asked")
        except evalfleet.InputError as error:
            print(error)
"""


def test_the_sdk_needs_nothing_that_windows_lacks(project):
    with ScriptedServer("not a registry") as server:
        ran = project.python(project.write("production.py", WITHOUT_POSIX), server.url)
    asked, refused = ran.stdout.splitlines()
    assert (asked, ran.stderr) == ("asked", "")
    assert "use WSL" in refused
