"""Graphs from onnxruntime-genai's builder and from Optimum, each beside its maker; and pronk's own export."""

from benchmarks import onnx_peers
from benchmarks.models import cached, model_folder
from benchmarks.onnx_speed import python_for, race
from benchmarks.race import Race, timed, timer
from benchmarks.rig import python
from benchmarks.suite.converting import convert, writing
from benchmarks.suite.starting import first_token


def build_genai(path):
    flags = ["-i", model_folder("qwen3"), "-o", path, "-c", path.with_name("scratch"), "-p", "int4", "-e", "cpu"]
    python(
        "-m",
        "onnxruntime_genai.models.builder",
        *flags,
        "--extra_options",
        "hf_token=false",
        executable=python_for("genai"),
    )


def build_optimum(path):
    flags = ["-m", model_folder("qwen3"), "--task", "text-generation-with-past", "--no-post-process", path]
    python("-m", "optimum.exporters.onnx", *flags, executable=python_for("optimum"))


def graph(engine):
    return cached(f"qwen3-{engine}", {"genai": build_genai, "optimum": build_optimum}[engine])


def load(rig):
    path = graph("genai")

    def theirs():
        return timed(lambda: onnx_peers.open_genai(str(path), rig.threads)(rig.tokens(15), 1))

    return Race("Load, and one token", timer(first_token, rig, path), "onnxruntime-genai", {"": theirs}, rounds=3)


def export(rig):
    ours = convert(rig, model_folder("qwen3"), "--to", "onnx", "--quantize", "q4_0")
    return Race(
        "113M weights to ONNX in 4 bits", ours, "onnxruntime-genai's builder", {"": writing(build_genai)}, rounds=1
    )


def running(engine):
    return {
        f"onnx/api/{engine}-prompt": lambda rig: race(rig, graph(engine), engine, 157, 1),
        f"onnx/api/{engine}-generate": lambda rig: race(rig, graph(engine), engine, 5, 27),
    }


GROUPS = [{"load/api/onnx": load, **running("genai"), "convert/cli/onnx": export}, running("optimum")]
