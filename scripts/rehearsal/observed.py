"""Run a module and watch it: `python -m scripts.rehearsal.observed LOG MODULE ...`.

It writes a line of JSON to LOG for each span of time that the module or JAX reports, and for each
attempt to reach another machine, which it refuses.
"""

import ipaddress
import json
import runpy
import sys
import threading
from pathlib import Path
from typing import Any

import jax


def remote_host(event: str, arguments: tuple[Any, ...]) -> str | None:
    """The host that one of Python's audit events reaches for, unless it is this machine."""
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return None
    if host in (None, "localhost"):
        return None
    try:
        return None if ipaddress.ip_address(host).is_loopback else host
    except ValueError:
        return str(host)


def main(log: str, module: str, *arguments: str) -> None:
    lock = threading.Lock()
    # It stays open, since other threads may still write when the module has ended.
    log_file = Path(log).open("w", buffering=1)  # noqa: SIM115

    def write(**record: Any) -> None:
        with lock:
            print(json.dumps(record), file=log_file)

    def note_span(event: str, start_time: float, end_time: float, **details: str | int) -> None:
        write(event=event, start=start_time, end=end_time, name=details.get("fun_name"))

    def refuse_remote(event: str, arguments: tuple[Any, ...]) -> None:
        if host := remote_host(event, arguments):
            write(refused=host)
            raise ConnectionRefusedError(f"a rehearsal stays on loopback, and {host} is not")

    sys.addaudithook(refuse_remote)
    jax.monitoring.register_event_time_span_listener(note_span)
    sys.argv = [module, *arguments]
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
