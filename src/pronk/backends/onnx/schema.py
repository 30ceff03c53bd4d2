"""ONNX's protobuf messages alone: to import the whole `onnx` package takes longer than to load a small model."""

from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnx import onnx_ml_pb2 as proto
else:
    _spec = PathFinder.find_spec("onnx_ml_pb2", find_spec("onnx").submodule_search_locations)
    proto = module_from_spec(_spec)
    _spec.loader.exec_module(proto)

__all__ = ["proto"]
