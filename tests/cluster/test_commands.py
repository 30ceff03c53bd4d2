import json
import os
import socket
import subprocess
import sys
from contextlib import suppress
from unittest.mock import Mock

import psutil
import pytest
import ray

from pronk.cli import main
from pronk.cluster import session
from tests.cluster.support import PROMPT, has_ended, long_winded, stories
from tests.server.process import serve, wait_until

PRONK = [sys.executable, "-m", "pronk"]


def hosts(below):
    """The processes that hold engines."""
    return [each for each in below.children(recursive=True) if each.name().startswith("ray::Host")]


def rows(path):
    return sorted((row["line"], row["response"]["body"]["choices"]) for row in map(json.loads, path.open()))


def test_a_batch_job_ends_with_each_row_once_though_a_replica_and_then_the_job_are_killed(cluster, tmp_path):
    source, output, plain = (tmp_path / name for name in ("in.jsonl", "out.jsonl", "plain.jsonl"))
    lines = ({"prompt": f"Tim had {n} toys.", "seed": n, "max_tokens": 20 + n % 60} for n in range(2500))
    source.write_text("".join(json.dumps(line) + "\n" for line in lines))
    command = ["batch", stories(), str(source), str(output), "--threads", "1", "--ray", cluster.address]

    def n_rows():
        assert job.poll() is None
        return output.read_bytes().count(b"\n") if output.exists() else 0

    with subprocess.Popen([*PRONK, *command, "--replicas", "2"]) as job:
        try:
            wait_until(n_rows)
            hosts(psutil.Process())[0].kill()
            so_far = n_rows()
            wait_until(lambda: n_rows() > so_far + 500)
        finally:
            job.kill()
    assert main([*command, "--replicas", "2"]) == 0
    assert main(["batch", stories(), str(source), str(plain), "--threads", "1"]) == 0
    assert rows(output) == rows(plain) and len(rows(output)) == 2500


def test_a_server_starts_its_own_cluster_on_loopback_and_leaves_nothing_behind():
    body = {"prompt": PROMPT, "max_tokens": 3500, "ignore_eos": True, "seed": 3}
    with serve(long_winded(), "--ray") as server:
        front = psutil.Process(server.process.pid)
        addresses, commands = set(), ""
        for each in (front, *front.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                addresses |= {end.ip for link in each.net_connections() for end in (link.laddr, link.raddr) if end}
                commands += " ".join(each.cmdline())
        assert {address.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}
        assert "gcs_server" in commands and "dashboard/dashboard.py" not in commands

        expected = server.call("/v1/completions", body).json["choices"][0]["text"]
        stream = server.send("/v1/completions", {**body, "stream": True}).getresponse()
        first = stream.readline()
        hosts(front)[0].kill()
        events = [json.loads(line[6:]) for line in [first, *stream] if line.startswith(b"data: {")]
        assert "".join(event["choices"][0]["text"] for event in events) == expected
        assert 0 < server.metric("generated_tokens_total") < 3500  # by the new replica

        family = front.children(recursive=True)
        server.process.terminate()
        assert server.process.wait(60) == 0
        wait_until(lambda: all(map(has_ended, family)))


@pytest.mark.parametrize(
    ("model", "flags", "message"),
    [
        (None, ["--replicas", "5"], "too few resources: 5 workers need 1 CPUs each"),
        (None, ["--device", "cuda"], "and a GPU each"),
        ("/no/such/model.gguf", [], "on node"),
        (None, ["--stages", "2", "--device-layers", "cpu"], "device_layers cannot go with stages"),
    ],
)
def test_what_the_cluster_cannot_do_is_one_line(cluster, capsys, model, flags, message):
    assert main(["run", model or stories(), "Once", "--ray", cluster.address, *flags]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_auto_finds_the_cluster_of_this_machine(cluster, tmp_path):
    (tmp_path / "ray").mkdir()
    (tmp_path / "ray/ray_current_cluster").write_text(cluster.address)  # as `ray start` does; it decides among several
    environment = {**os.environ, "RAY_TMPDIR": str(tmp_path), "RAY_ADDRESS": ""}
    flags = ["--ray", "auto", "-t", "0", "--max-tokens", "1"]
    n_jobs = len(ray._private.state.jobs())
    done = subprocess.run([*PRONK, "run", stories(), "Once upon a", *flags], capture_output=True, env=environment)
    assert done.stdout.strip() == b"Once upon a time", done.stderr
    assert len(ray._private.state.jobs()) == n_jobs + 1


@pytest.mark.parametrize("is_listening", [False, True])
def test_an_address_with_no_cluster_is_refused(is_listening):
    with socket.socket() as own, session.loopback_only():
        own.bind(("127.0.0.1", 0))
        if is_listening:
            own.listen()
        address = f"127.0.0.1:{own.getsockname()[1]}"
        done = subprocess.run([*PRONK, "run", stories(), "a", "--ray", address], capture_output=True, timeout=90)
    assert done.returncode == 1
    assert done.stderr.decode().splitlines()[-1].startswith(f"pronk: cannot join a Ray cluster at {address}")


def test_a_local_cluster_that_cannot_start_is_one_line(capsys, monkeypatch):
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "init", Mock(side_effect=Exception("The current node timed out.\nSee the logs.")))
    monkeypatch.setattr(ray, "shutdown", Mock())
    assert main(["run", stories(), "Once", "--ray"]) == 1
    assert capsys.readouterr().err == "pronk: cannot start a local Ray cluster: The current node timed out\n"


def test_flags_that_need_ray_say_so(capsys, monkeypatch):
    assert main(["run", stories(), "Once", "--replicas", "2"]) == 1
    assert "need --ray" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "ray", None)
    assert main(["run", stories(), "Once", "--ray"]) == 1
    assert 'pip install ".[ray]"' in capsys.readouterr().err


def test_a_program_starts_one_local_cluster_after_another():
    program = """
import sys
from pronk.cluster import load_cluster
for _ in range(2):
    with load_cluster(sys.argv[1]) as model:
        print(model.generate("Once upon a", max_tokens=1, temperature=0).text)
"""
    done = subprocess.run([sys.executable, "-c", program, stories()], capture_output=True, text=True, timeout=120)
    assert done.stdout.split() == ["time", "time"], done.stderr
