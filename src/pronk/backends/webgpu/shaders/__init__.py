"""A generator of WGSL for each kernel of `backends/common/gpu/kernels.py`."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from pronk.backends.common.gpu import kernels as k
from pronk.backends.webgpu.shaders import adapters, attention, experts, product, rowwise
from pronk.backends.webgpu.shaders.shader import Shader, Target, Traits

_GENERATORS: dict[type, Callable[[Any, Target], Shader]] = {
    k.Embed: rowwise.embed,
    k.Rowwise: rowwise.rowwise,
    k.Shortlist: rowwise.shortlist,
    k.Product: product.product,
    k.Remember: attention.remember,
    k.Attend: attention.attend,
    k.Merge: attention.merge,
    k.RunningMean: experts.running_mean,
    k.Route: experts.route,
    k.Enlist: experts.enlist,
    k.Combine: experts.combine,
    k.Shrink: adapters.shrink,
    k.Expand: adapters.expand,
}


@lru_cache(maxsize=1024)
def generate(kernel: k.Kernel, n_rows: int, n_splits: int, traits: Traits) -> Shader:
    return _GENERATORS[type(kernel)](kernel, Target(n_rows, n_splits, traits))
