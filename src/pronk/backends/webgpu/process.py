"""Run `driver.py` in a process of its own, as browsers do.

wgpu aborts when a device is lost during a step, and a driver's compiler can crash or hang. Here each is an error, and
the next load starts afresh.
"""

import os
import pickle
import re
import subprocess
import sys
import tempfile
import threading
from itertools import count
from queue import SimpleQueue
from typing import Any

Call = tuple[Any, ...]  # the name of a method of `Driver`, then its arguments

_LAST_WORDS = re.compile(r"panicked at [^\n]*\n(.+?)(?:\nnote: |\Z)|^([\w.]*Error: [^\n]+)", re.DOTALL | re.MULTILINE)
_numbers = count()
_processes: dict[int, "DriverProcess"] = {}
_starting = threading.Lock()


class Handle:
    """Something in the driver's process, which is freed when this is dropped. It arrives there as a number."""

    def __init__(self, process: "DriverProcess") -> None:
        self._number, self._requests = next(_numbers), process.requests

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return int, (self._number,)

    def __del__(self) -> None:
        self._requests.put(([("free", self._number)], None))


class DriverProcess:
    """It ends when its pipe closes, so it never outlives this process."""

    def __init__(self) -> None:
        self.requests: SimpleQueue[tuple[list[Call], SimpleQueue[Any] | None]] = SimpleQueue()  # and where to reply
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.child = subprocess.Popen(
            [sys.executable, "-P", "-m", "pronk.backends.webgpu.driver"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "RUST_BACKTRACE": "0"},
            start_new_session=True,
        )
        # Only this thread uses the pipes, so Ctrl-C cannot cut a message in two.
        threading.Thread(target=self._carry, name="pronk-webgpu", daemon=True).start()

    def call(self, *calls: Call) -> Any:
        """The last call's result. Raises MemoryError if the GPU is full, and RuntimeError for all else."""
        replies: SimpleQueue[Any] = SimpleQueue()
        self.requests.put((list(calls), replies))
        if isinstance(reply := replies.get(), Exception):
            if "lost" in str(reply):
                self.stop()
            raise type(reply)(*reply.args)  # one held in a variable would keep every caller's buffers alive
        return reply

    def stop(self) -> None:
        self.child.kill()
        self.child.wait()

    def _carry(self) -> None:
        while True:
            self._exchange(*self.requests.get())

    def _exchange(self, calls: list[Call], replies: SimpleQueue[Any] | None) -> None:
        assert self.child.stdin and self.child.stdout
        while not replies and not self.requests.empty():  # drops travel together
            more, replies = self.requests.get()
            calls += more
        try:
            pickle.dump(calls, self.child.stdin, pickle.HIGHEST_PROTOCOL)
            self.child.stdin.flush()
            reply = pickle.load(self.child.stdout)
        except Exception:
            self.stop()
            reply = RuntimeError(f"its driver ended with status {self.child.returncode}{self._last_words()}")
        if replies:
            replies.put(reply)

    def _last_words(self) -> str:
        """A Rust panic or a Python exception. The rest of the log is drivers' chatter."""
        self._log.seek(0)
        found = _LAST_WORDS.search(self._log.read().decode(errors="replace"))
        return ": " + " ".join((found[1] or found[2]).split())[:300] if found else ""


def driver_process(index: int) -> DriverProcess:
    """Each GPU has one, which its models share along with their compiled shaders."""
    with _starting:
        if index not in _processes or _processes[index].child.poll() is not None:
            _processes[index] = DriverProcess()
        return _processes[index]
