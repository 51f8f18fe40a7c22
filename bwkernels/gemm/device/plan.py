"""What the host hands a kernel, and what the kernel's warps share."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from cuda.bindings.driver import CUstream
from cutlass import Boolean, Constexpr, Int32, Int64, const_expr
from cutlass.cute.runtime import make_fake_stream
from cutlass.memory import SmemAllocator

from bwkernels import sync
from bwkernels.dsl import divide, jit, ptx
from bwkernels.gemm.device.arguments import Arguments
from bwkernels.gemm.device.epilogue.fusion import Addends
from bwkernels.gemm.device.epilogue.split_k import Inbox
from bwkernels.gemm.device.epilogue.store import Result, Staging
from bwkernels.gemm.device.epilogue.streamed import InputBuffers
from bwkernels.gemm.device.load.gated import GatedWeight, PaneledWeight, gated_weight
from bwkernels.gemm.device.load.gathered import GatheredOperand
from bwkernels.gemm.device.load.operand import Operand, Side, Stages
from bwkernels.gemm.device.load.prefetch import Prefetch
from bwkernels.gemm.device.load.ragged import RaggedOperand, operand_of
from bwkernels.gemm.device.load.scales import Scales, ScaleStages, scales_of
from bwkernels.gemm.device.load.stacked import StackedWeight
from bwkernels.gemm.device.load.sum_scales import SumScales
from bwkernels.gemm.device.load.weight_scales import RecordStages, WeightScales, as_loaded
from bwkernels.gemm.device.sum_scales import ScaleRing
from bwkernels.gemm.device.taper import last_row_of_b
from bwkernels.gemm.device.work import Grid, Place
from bwkernels.gemm.spec.kernel import KernelSpec
from bwkernels.gemm.spec.layout import SWIZZLE_PERIOD, Allotment, TileLayout
from bwkernels.schedulers import Scheduler

# The ways in which an operand's tiles reach shared memory.
Source = Operand | GatedWeight | PaneledWeight | RaggedOperand | GatheredOperand


@dataclass(frozen=True)
class Plan:
    """The kernel's one parameter. The launcher builds it on the host, tensor maps included."""

    spec: Constexpr[Any]
    a: Source
    b: Source
    scales: tuple[Scales, ...]  # The block scales of A and of B, or nothing.
    results: tuple[Result, ...]  # One for each output.
    addends: Addends | None
    grid: Grid
    allotment: tuple[Int32, ...]  # Nothing, where the kernel has only one width.
    prefetch: Prefetch
    lead: Int32  # For Hopper's `Stagger`.
    counters: Int64
    partials: Int64
    sum_scales: SumScales | None
    weight_scales: WeightScales | None

    @classmethod
    def build(cls, spec: KernelSpec, arguments: Arguments, starts_early: Boolean) -> "Plan":
        sizes, tensors = arguments.sizes, arguments.tensors
        a, b = spec.operand_names
        a_side = Side(sizes.m, tensors[a].strides.m, sizes.a_streams, sizes.a_stays)
        b_side = Side(sizes.n, tensors[b].strides.n, sizes.b_streams, sizes.b_stays)
        b_side = b_side._replace(last_row=last_row_of_b(spec, sizes))

        def operand(layout: TileLayout, name: str, side: Side, tile_rows: Int32) -> Any:
            own = as_loaded(spec, layout, arguments)
            if spec.signature.gated and name == "b":
                return gated_weight(spec, layout, own, side, tile_rows)
            if spec.signature.stacked and name == "b":
                return StackedWeight.of(layout, own, side, tile_rows)
            if spec.signature.gathered and spec.index_name == f"{name}_index":
                return GatheredOperand.build(spec, layout, arguments, tensors[name], side)
            return operand_of(spec, layout, tensors[name], side, tile_rows, own.sizes)

        return cls(
            spec,
            operand(spec.a, a, a_side, Int32(spec.cta_rows)),
            operand(spec.b, b, b_side, divide(sizes.width, spec.group)[0]),
            scales_of(spec, arguments),
            tuple(
                Result.build(spec, tensors[x], arguments.result_sizes) for x in spec.output_names
            ),
            Addends.build(spec, arguments),
            Grid.build(spec, arguments),
            tuple(Int32(getattr(sizes, name)) for name in Allotment._fields if spec.max_trim),
            Prefetch.build(spec, sizes, starts_early),
            Int32(sizes.lead),
            *arguments.scratch,
            SumScales.build(spec, arguments),
            WeightScales.build(spec, arguments),
        )

    def on_device(self) -> "Plan":
        return replace(self, grid=self.grid.on_device())

    @property
    def result(self) -> Result:
        return self.results[0]

    def __str__(self) -> str:
        return str(self.spec)  # The DSL names a kernel after its arguments.


@dataclass(frozen=True)
class Shared:
    """What both architectures keep in a CTA's shared memory."""

    a: Stages
    b: Stages
    scales: tuple[ScaleStages, ...]
    weight_scales: RecordStages | None
    staging: Staging
    inputs: InputBuffers | None
    inbox: Inbox | None
    operands: sync.Ring
    # The same ring as the loads see it. With mask warps it has full barriers of its own.
    loads: sync.Ring
    scheduler: Scheduler
    sum_scales: ScaleRing | None

    @classmethod
    def allocate(
        cls, smem: SmemAllocator, plan: Plan, scheduler: Callable[[], Scheduler]
    ) -> "Shared":
        spec = plan.spec
        stages, b_bytes, buffers = plan.allotment or spec.allotment(spec.tile[1])
        # In order of alignment, so that no byte is lost between them.
        reserved = InputBuffers.reserve(smem, spec)
        start = Int32(smem.allocate(spec.buffer_bytes, SWIZZLE_PERIOD).toint())
        a = Stages(spec.a, start, Int32(spec.a.stage_bytes), Int32(spec.a.panel_bytes))
        b_panel = spec.b.trimmed_panel_bytes(plan.b.tile_rows if spec.max_trim else spec.b.rows)
        b = Stages(spec.b, a.address(stages), Int32(b_bytes), Int32(b_panel))
        staging = Staging(b.address(stages), Int32(buffers))
        scales = tuple(ScaleStages.allocate(smem, layout, spec.stages) for layout in spec.scales)
        sum_scales = ScaleRing.allocate(smem, spec)
        records = RecordStages.allocate(smem, spec)
        inbox = Inbox.allocate(smem, spec) if spec.split_k > 1 else None
        inputs = None if reserved is None else InputBuffers.allocate(smem, spec, reserved)
        operands = sync.Ring.allocate(smem, spec.ring_slots, name="operands")
        operands = operands.shortened(stages) if spec.max_trim else operands
        # The scheduler's messages come first: the budget has no bytes to align them after `landed`.
        loads, tiles = operands, scheduler()
        if spec.mask_warps:
            landed = smem.allocate_array(Int64, spec.stages, byte_alignment=8)
            loads = replace(operands, full=landed, name="loads")
        rings = operands, loads, tiles, sum_scales
        return cls(a, b, scales, records, staging, inputs, inbox, *rings)

    def init(self, spec: KernelSpec, slot_releases: Int32 | int, tile_readers: Int32 | int) -> None:
        """One thread sets up the barriers."""
        # A slot is filled by one arrival and TMA's bytes, and by each lane that gathers for it.
        lanes = 0 if spec.gathers_by_tma else 32 * spec.gather_warps
        producers = 1 + lanes
        if spec.mask_warps:  # They fill it instead, and release it in the CTAs that load for them.
            for stage in range(spec.stages):
                sync.mbarrier_init(self.loads.full + stage, producers)
            producers = spec.group * spec.mask_warps
            slot_releases += spec.mask_warps * Place.here(spec).readers()
        if spec.scales_fill_operands:  # Each lane of the scale warp, once for each step.
            producers += 32 * spec.stage_steps
        self.operands.init(producers=producers, consumers=slot_releases)
        self.scheduler.init(tile_readers)
        if self.inbox is not None:
            self.inbox.init()
        if self.sum_scales is not None:
            self.sum_scales.init()


def meet_cluster(spec: KernelSpec) -> None:
    """Every thread waits for all others. Across CTAs, only what a fence released is ordered."""
    if spec.cluster_size == 1:
        sync.sync_threads()
    else:
        sync.cluster_arrive_relaxed()
        sync.cluster_wait()


def set_registers(spec: KernelSpec, *, for_epilogue: bool) -> None:
    """Take or give up registers, if the kernel moves any. Whole warpgroups call this."""
    if (split := spec.register_split) is not None:
        change, count = ("inc", split[0]) if for_epilogue else ("dec", split[1])
        ptx(f"setmaxnreg.{change}.sync.aligned.u32 {count};")


@jit
def launch(
    kernel: Constexpr[Any], spec: Constexpr[Any], stream: CUstream, may_overlap: Int32, words: Int64
) -> None:
    """The host side of either kernel. It takes one bare address, which costs a call the least."""
    arguments = Arguments.read(spec, words)
    # Clusters that start early go wherever an SM falls free, which `GpcOrder` cannot foresee.
    # An ordered launch with a prefetch gives its order up for that, but only where `may_overlap`
    # is 2, which says that the kernel before it is one of ours.
    gives_way = (may_overlap == 2) & (arguments.sizes.prefetch > 0)
    starts_early = (may_overlap != 0) & ((arguments.sizes.ordered_clusters == 0) | gives_way)
    # One linear index in x: the grid's other dimensions end at 65,535.
    kernel(Plan.build(spec, arguments, starts_early)).launch(
        grid=(Int32(arguments.sizes.clusters) * spec.cluster_size, 1, 1),
        block=(32 * spec.warps, 1, 1),
        cluster=(spec.cluster_size, 1, 1),
        fallback_cluster=(spec.dealt_size, 1, 1) if const_expr(spec.mixed_clusters) else None,
        min_blocks_per_mp=1,  # Without a bound on registers, setmaxnreg is ignored.
        use_pdl=starts_early,
        stream=stream,
    )


def launch_arguments() -> tuple[Any, ...]:
    """Stand-ins for the run-time arguments of `launch`, to compile it with."""
    return make_fake_stream(), Int32(0), Int64(0)
