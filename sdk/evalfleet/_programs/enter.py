"""The first program in a sandbox: it listens for the gateway, hands the sockets out, and becomes the real one.

It is run as text, with a descriptor, `HOST:PORT,...` and the command. It imports only what Python has at hand.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import posix
import sys

if __name__ == "__main__":
    _out, _places, *_argv = sys.argv[1:]
    _listeners = []
    for _place in _places.split(","):
        _host, _, _port = _place.partition(":")
        _listeners.append(_listener := _socket.socket())
        _listener.bind((_host, int(_port)))
        _listener.listen(1024)
    _numbers = b"".join(each.fileno().to_bytes(4, sys.byteorder) for each in _listeners)
    _channel = _socket.socket(fileno=int(_out))
    _channel.sendmsg([b"."], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, _numbers)])
    _channel.close()
    for _ignored in (_signal.SIGPIPE, _signal.SIGXFSZ):
        _signal.signal(_ignored, _signal.SIG_DFL)
    try:
        posix.execv(_argv[0], _argv)
    except OSError as error:
        sys.stderr.write(f"Cannot run {_argv[0]} in the sandbox: {error.strerror}.\n")
        sys.exit(127)
