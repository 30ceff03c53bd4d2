"""Start a server on a free loopback port, and stop it afterwards."""

import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from benchmarks.rig import environment


@contextmanager
def listening(*arguments, **variables):
    """Runs Python with these arguments. Gives the port that it announces, and the process."""
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as file:
        command = [sys.executable, *map(str, arguments)]
        with subprocess.Popen(command, stdout=file, stderr=file, env=environment(**variables)) as process:
            try:
                while not (found := re.search(r"http://\S+:(\d+)\D", log.read_text())):
                    if process.poll() is not None:
                        raise RuntimeError(log.read_text().strip().rpartition("\n")[2])
                    time.sleep(0.01)
                yield int(found[1]), process
            finally:
                process.kill()


def pronk_server(model, *flags):
    return listening("-m", "pronk", "serve", model, "--port", 0, *flags)


def llama_cpp_server(model, threads, flash_attention):
    """llama-cpp-python's, which takes one request at a time."""
    import llama_cpp.server  # noqa: F401 (raises if it is missing)

    settings = {"model": model, "n_threads": threads, "n_threads_batch": threads, "flash_attn": flash_attention}
    settings |= {"logits_all": False, "use_mlock": False, "verbose": False}
    flags = [part for name, value in settings.items() for part in (f"--{name}", value)]
    return listening("-m", "llama_cpp.server", *flags, HOST="127.0.0.1", PORT="0")
