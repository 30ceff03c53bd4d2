"""A real `pronk serve` process on loopback."""

import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

KEY = "open-sesame"


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return value


@dataclass
class Answer:
    status: int
    headers: dict
    text: str

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def events(self):
        return [json.loads(line[6:]) for line in self.text.splitlines() if line.startswith("data: {")]


@dataclass
class Server:
    process: subprocess.Popen
    port: int
    log: Path

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def send(self, path, body=None, headers=None, method=None):
        """Leaves the answer unread, and returns the connection."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = body if isinstance(body, bytes | None) else json.dumps(body)
        headers = {name: value for name, value in {"X-Api-Key": KEY, **(headers or {})}.items() if value}
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
        return connection

    def call(self, *args, **options):
        connection = self.send(*args, **options)
        try:
            response = connection.getresponse()
            return Answer(response.status, response.headers, response.read().decode())
        finally:
            connection.close()

    def metric(self, name):
        """Summed over its labels."""
        return sum(map(float, re.findall(rf"(?m)^pronk_{name}(?:{{.*}})? (\S+)$", self.call("/metrics").text)))


@contextmanager
def serve(*arguments):
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as file:
        command = [sys.executable, "-m", "pronk", "serve"]
        process = subprocess.Popen([*command, *map(str, arguments), "--port", "0"], stderr=file)
        try:
            wait_until(lambda: "at http://" in log.read_text() or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            yield Server(process, int(re.search(r"at http://\S+:(\d+)", log.read_text())[1]), log)
            assert "Traceback" not in log.read_text(), log.read_text()[-4000:]
        finally:
            process.kill()
            process.wait()
