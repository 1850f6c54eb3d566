"""Every shape, in float32 multiply-adds."""

from pallas_ops._conv.direct.plan import best

__all__ = ["best"]
