"""The passes at which XLA beats our best kernel, from timings of both on an H100."""

from pallas_ops._conv.direct_plan import DirectPlan
from pallas_ops._conv.geometry import Pass
from pallas_ops._conv.grouped_plan import OCTET, GroupedPlan
from pallas_ops._conv.rolling_plan import RollingPlan

DENSE = "cuDNN is faster at convolutions with one group"

_FULL_WIDTH = 64  # Groups in multiples of this fill cuDNN's tiles, and it runs them as it does dense layers.
_DIRECT_WIDTH, _DIRECT_GRADIENT_WIDTH = 24, 16  # Beyond these, even cuDNN's slow kernels beat scalar products.
_FEW_CHANNELS, _FEW_TAPS = 4, 9


def slower(plan: RollingPlan | GroupedPlan | DirectPlan, conv: Pass, *, is_gradient: bool, tf32: bool) -> str | None:
    """Why XLA is expected to beat `plan` at this pass, if it is. With `tf32`, XLA may use tensor cores."""
    width, axes = min(conv.source_width, conv.target_width), (conv.rows, conv.columns)
    if isinstance(plan, RollingPlan):
        few = conv.groups < _FEW_CHANNELS and conv.taps <= _FEW_TAPS
        return f"a small window over {conv.groups} channels wastes our loads" if few and not is_gradient else None
    is_unusual = any(axis.is_trivial or axis.dilation > 1 for axis in axes)
    if is_gradient and is_unusual and (isinstance(plan, GroupedPlan) or width < _FULL_WIDTH):
        return None  # XLA has no fast kernel gradient for narrow groups that are 1-D or dilated.
    if isinstance(plan, DirectPlan):
        too_wide = width > (_DIRECT_GRADIENT_WIDTH if is_gradient else _DIRECT_WIDTH)
        wins = too_wide or (tf32 and width % OCTET == 0)
    else:
        is_narrow_dtype, is_strided = conv.dtype.itemsize == 2, any(axis.up * axis.down > 1 for axis in axes)
        keeps = not is_narrow_dtype if is_gradient else is_strided and (is_narrow_dtype or conv.is_transposed)
        wins = width % _FULL_WIDTH == 0 and conv.taps > 1 and not keeps
    return f"cuDNN is faster at groups of {width} channels with this window" if wins else None
