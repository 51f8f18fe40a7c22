"""Tile schedulers for persistent CuTe DSL kernels. See docs/building-blocks.md."""

from bwkernels.schedulers.atomic import AtomicScheduler
from bwkernels.schedulers.clc import ClcScheduler
from bwkernels.schedulers.protocol import Scheduler, Tiles
from bwkernels.schedulers.static import StaticScheduler
from bwkernels.schedulers.swizzle import Swizzle

__all__ = ["AtomicScheduler", "ClcScheduler", "Scheduler", "StaticScheduler", "Swizzle", "Tiles"]
