"""Write Worklet VM junctions, probes and programs in Python."""

from ._host import Failure
from .context import Context
from .declare import Host, Selector, junction, param, probe, worklet
from .route import ChildRun, Route, child

__all__ = [
    "ChildRun", "Context", "Failure", "Host", "Route", "Selector", "child", "junction", "param", "probe", "worklet",
]
