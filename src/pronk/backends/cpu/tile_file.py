"""A model's matrices on disk, in the kernels' layout. Files are kept for later runs, up to a total size."""

import hashlib
import mmap
import os
import shutil
import tempfile
import time
import weakref
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from io import BufferedIOBase, BufferedRandom, BufferedReader
from itertools import accumulate
from pathlib import Path

import numpy as np

from pronk.backends.common import pack
from pronk.backends.common.memory import parse_size, reserve
from pronk.backends.common.tiles import round_up
from pronk.backends.cpu import weights
from pronk.backends.cpu.kernels.unpack import tile_rows
from pronk.backends.cpu.weights import Matrix, Progress
from pronk.errors import DeviceError
from pronk.jit import Team, current_isa
from pronk.jit.cache import cache_directory
from pronk.jit.compiler import source_digest
from pronk.model import checkpoint, quantize
from pronk.quant import encode

_DEFAULT_CAP = "100GB"
_PIECE_BYTES = 1 << 20
_ABANDONED_SECONDS = 600  # a partial file that has not grown for this long has lost its writer


class TileFile:
    """`origin` must change whenever what the matrices come from does. Without one, the file is not kept."""

    def __init__(self, matrices: Sequence[Matrix], origin: str | None, team: Team, progress: Progress | None) -> None:
        *starts, size = accumulate((round_up(each.n_bytes, mmap.ALLOCATIONGRANULARITY) for each in matrices), initial=0)
        self._starts = dict(zip(matrices, starts, strict=True))
        self._size, folder = size, cache_directory() / "weights"
        try:
            if origin is None:
                _make_room(folder, size)
                self._file: BufferedRandom | BufferedReader = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
                self._write(self._file, team, progress)
            else:
                self._file = self._open_kept(folder / _name(matrices, origin), team, progress)
        except OSError as error:
            raise DeviceError(f"cannot keep weights in {folder}: {error.strerror}; set PRONK_CACHE") from None
        weakref.finalize(self, self._file.close)
        self._stamp = _stamp(self._file)

    def check_unchanged(self) -> None:
        if _stamp(self._file) != self._stamp:
            raise DeviceError(f"{self._file.name} was changed while its weights were in use: load the model again")

    def map(self, matrices: Sequence[Matrix], wholly_read: set[Matrix]) -> dict[Matrix, mmap.mmap]:
        """Their pages count against the process until they are closed."""
        self.check_unchanged()
        return {matrix: self._map(matrix, matrix in wholly_read) for matrix in matrices}

    def _map(self, matrix: Matrix, read_now: bool) -> mmap.mmap:
        map_it = partial(mmap.mmap, self._file.fileno(), matrix.n_bytes, offset=self._starts[matrix])
        if read_now and hasattr(mmap, "MAP_POPULATE"):
            return map_it(flags=mmap.MAP_SHARED | mmap.MAP_POPULATE, prot=mmap.PROT_READ)
        mapping = map_it(access=mmap.ACCESS_READ)
        if read_now and hasattr(mmap, "MADV_WILLNEED"):
            mapping.madvise(mmap.MADV_WILLNEED)
        return mapping

    def read_into(self, matrix: Matrix, memory: memoryview) -> None:
        self._file.seek(self._starts[matrix])
        self._file.readinto(memory)

    def _open_kept(self, path: Path, team: Team, progress: Progress | None) -> BufferedRandom | BufferedReader:
        """After the matrices comes a digest of them and of the file's name."""
        with suppress(OSError), ExitStack() as unless_intact:
            file = unless_intact.enter_context(path.open("rb"))
            if self._digest(file, path) == file.read(64):
                unless_intact.pop_all()
                with suppress(OSError):  # the least recently used file is the first to go
                    os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))
                return file
        path.unlink(missing_ok=True)
        _make_room(path.parent, self._size)
        descriptor, unfinished = tempfile.mkstemp(".part", dir=path.parent)
        try:
            with os.fdopen(descriptor, "w+b") as new:
                self._write(new, team, progress)
                new.write(self._digest(new, path))
            Path(unfinished).replace(path)
        finally:
            Path(unfinished).unlink(missing_ok=True)
        return path.open("rb")

    def _digest(self, file: BufferedIOBase, path: Path) -> bytes:
        digest = hashlib.sha256(path.name.encode())
        file.seek(0)
        for start in range(0, self._size, _PIECE_BYTES):
            digest.update(file.read(min(_PIECE_BYTES, self._size - start)))
        return digest.digest()

    def _write(self, file: BufferedIOBase, team: Team, progress: Progress | None) -> None:
        for matrix, start in self._starts.items():
            memory = reserve((matrix.n_bytes,), np.uint8)
            matrix.pack_into(memory, team)
            file.seek(start)
            file.write(memory.data)
            if progress:
                progress(file.tell(), self._size)
        file.truncate(self._size)
        file.flush()


def _stamp(file: BufferedIOBase) -> tuple[int, int]:
    stat = os.fstat(file.fileno())
    return stat.st_size, stat.st_mtime_ns


def _name(matrices: Sequence[Matrix], origin: str) -> str:
    code = [source_digest(Path(module.__file__ or "")) for module in (pack, encode, weights, checkpoint, quantize)]
    digest = hashlib.sha256(repr((origin, code, tile_rows(current_isa()), [each.format for each in matrices])).encode())
    for tensor in (tensor for matrix in matrices for tensor in matrix.tensors):
        digest.update(repr((tensor.name, tensor.format, tensor.shape)).encode())
        digest.update(tensor.read(0, 1).tobytes())  # a second guard against a change that `origin` misses
    return digest.hexdigest()[:32] + ".tiles"


def _make_room(folder: Path, size: int) -> None:
    cap = parse_size(os.environ.get("PRONK_CACHE_LIMIT", _DEFAULT_CAP), "PRONK_CACHE_LIMIT")
    if size > cap:
        raise DeviceError(
            f"streaming needs {size / 1e9:.2f} GB of disk cache: raise PRONK_CACHE_LIMIT, now {cap / 1e9:.2f} GB"
        )
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    stats = {file: file.stat() for file in folder.iterdir()}
    others = sorted((max(stat.st_atime, stat.st_mtime), stat.st_size, file) for file, stat in stats.items())
    total = sum(n_bytes for _, n_bytes, _ in others)
    for changed, n_bytes, file in others:
        is_crowded = total + size > cap or shutil.disk_usage(folder).free < size
        if time.time() - changed > _ABANDONED_SECONDS if file.suffix == ".part" else is_crowded:
            with suppress(OSError):  # Windows keeps a file that is in use
                file.unlink()
                total -= n_bytes
    if (free := shutil.disk_usage(folder).free) < size:
        raise DeviceError(
            f"streaming needs {size / 1e9:.2f} GB in {folder}, which has {free / 1e9:.2f}: set PRONK_CACHE"
        )
