"""Any call's tensors, reduced to what a kernel sees: sizes, types, and a view of each tensor."""

from dataclasses import dataclass, field, replace

import torch

from bwkernels.gemm.describe import gating, grouping, quantizing, reordering, stacking, sum_scales
from bwkernels.gemm.describe.copies import Matrix, Transfer, misalignment
from bwkernels.gemm.describe.overlap import same_elements
from bwkernels.gemm.describe.placement import Placed
from bwkernels.gemm.describe.request import Request
from bwkernels.gemm.describe.validation import MAX_DIMENSION
from bwkernels.gemm.describe.views import Batch, View, folds_into_rows, merge, merged_batches
from bwkernels.gemm.spec.elements import bits
from bwkernels.gemm.spec.epilogue import Addend, Along, Fusion, Input, extra_name, up_name
from bwkernels.gemm.spec.kernel import Signature
from bwkernels.gemm.spec.layout import GROUP_ROWS, round_up
from bwkernels.gemm.spec.quantizing import SCALES
from bwkernels.gemm.spec.row_sums import ROW_SUMS
from bwkernels.gemm.spec.softmax import RECORDS
from bwkernels.gemm.spec.stack import part_name
from bwkernels.quant.tensor import QuantizedTensor


@dataclass(frozen=True)
class Problem:
    """out[m, n] = Σ a[m, k] b[n, k], for each batch. No size is zero."""

    m: int
    n: int
    k: int
    signature: Signature
    batches: tuple[int, ...]  # Their sizes, outermost first. A launch covers the last two.
    views: dict[str, View] = field(hash=False)  # By the names of `Request.tensors`.
    tma_store: bool = True  # Whether TMA can write the result.
    in_place: tuple[str, ...] = ()  # The inputs that are the result's own elements.
    # The columns of a gated result. Then `n` counts the product's, in whole groups of gate and up.
    gated_columns: int = 0
    groups: grouping.Grouping = grouping.Grouping()  # noqa: RUF009
    stack_lines: tuple[int, ...] = ()  # Of each part, if b is a stack.

    @property
    def batch_count(self) -> int:
        """The batches of one launch."""
        return self.batches[-2] * self.batches[-1]

    def swapped(self) -> "Problem":
        """The same product, transposed. The tensors keep their names."""
        views = {name: view._replace(m=view.n, n=view.m) for name, view in self.views.items()}
        return replace(self, m=self.n, n=self.m, signature=self.signature.swapped(), views=views)


def describe(request: Request, out: torch.Tensor, arch: str) -> tuple[Problem, dict[str, Transfer]]:
    """The problem, and the tensors that must be copied first. `out` may be a meta tensor."""
    if request.b_rest:
        return _describe_stack(request, out, arch)
    request = grouping.without_empty_sums(request)
    rounded_to, out = out.dtype, quantizing.elements_like(request, out)
    request, a, b = reordering.reordered(request, *grouping.place_operands(request, arch))
    weights = gating.place_weights(request, b, arch) if request.is_gated else {"b": b}
    b, outputs = weights["b"], request.outputs() | {"out": out}
    result, addends = _like_result(out, request), _addends_to_read(request)
    listed = _inputs(request, addends, out, [*weights.values(), a])
    matrices = {"a": (a.data, "mk", a.bits)}
    matrices |= {name: (x.data, "nk", x.bits) for name, x in weights.items()}
    matrices |= {x: (_like_result(outputs[x], request), "mn", bits(out.dtype)) for x in outputs}
    matrices |= {each.name: (matrix, each.along, bits(each.dtype)) for each, matrix in listed}
    if a.block_scale is not None:
        matrices |= {"a.scales": (a.blocks, "", 8), "b.scales": (b.blocks, "", 8)}
    matrices |= grouping.matrices(request) | sum_scales.matrices(request)
    for name, placed in {"a": a, **weights}.items():
        if placed.weight_scale is not None:  # Not along m, whose batches could then become rows.
            matrices[f"{name}.scales"] = placed.blocks, "nk", 8
    if request.out_format is not None:
        scales = quantizing.new_stored(out, out.shape).scales
        matrices[SCALES] = _like_result(scales, request), "mn", 32
    *batch_shape, m, n = result.shape
    k = (b if a.weight_scale else a).data.shape[-1]
    if request.offs is not None:
        batch_shape = [len(request.offs)]
        k = grouping.operand_shapes(request)[0][-1] if grouping.ragged_of(request) == "k" else k
    product_n = round_up(2 * n, GROUP_ROWS) if request.is_gated else n
    _check_limits(m, product_n, k)
    views = {name: View.of(*matrix, len(batch_shape)) for name, matrix in matrices.items()}
    if request.offs is None:
        m, batches, views, copies = _simplified(m, batch_shape, views, a)
    else:  # The groups are the inner batches, and stay so.
        batches, copies = (1, *batch_shape), {}
        views = {name: x._replace(batches=(0, *x.batches)) for name, x in views.items()}
    inputs = [each for each, _ in listed]
    if request.is_gated:
        inputs, views = gating.parted(inputs, views, n, bool(request.interleaved))
    if request.is_gated and b.k_major:
        batches, views = gating.within_one_map(batches, views)

    written = views["out"]
    needs_rows = SCALES in views or RECORDS in views  # Even if they have a single column.
    out_n_major = m == 1 or (n > 1 and written.n <= written.m) or needs_rows

    cuts_result = grouping.ragged_of(request) in ("m", "n")
    result_batches = (1, 1) if cuts_result else batches

    def is_tiled(name: str) -> bool:
        stored = matrices[views[name].source or name][0]
        return _is_tiled(views[name], stored, (*result_batches, m, n), out_n_major)

    in_place, extras = _in_place(request, addends), request.tensor_extras()

    if cuts_result and in_place and not out.is_meta:
        # A tile reads on into the next group, whose results may be written meanwhile.
        raise ValueError(f"{in_place[0]} cannot be an output itself if offs cuts the result")

    def settled(each: Input) -> Input:
        along = each.along
        if each.name in extras and (each.name not in in_place or out.is_meta):
            along = _extent(extras[each.name], views[each.name], out)
        return replace(each, along=along, is_tiled=along == "mn" and is_tiled(each.name))

    fusion = _fusion(request, tuple(map(settled, inputs)), b, rounded_to)
    layout = a.k_major, b.k_major, out_n_major
    signature = Signature(
        *(a.element, b.element, out.dtype, *layout, fusion, a.block_scale),
        sum_scales=sum_scales.of_request(request),
        weight_scale=a.weight_scale or b.weight_scale,
        accumulates=bool(request.accumulates),
    )
    signature, groups = grouping.grouped(request, signature)
    rest = all(map(is_tiled, outputs)), in_place, n * request.is_gated, groups
    problem = Problem(m, product_n, k, signature, batches, views, *rest)
    copied = {name: x for placed in (a, *weights.values()) for name, x in placed.copies.items()}
    return problem, copied | copies


def _describe_stack(
    request: Request, out: torch.Tensor, arch: str
) -> tuple[Problem, dict[str, Transfer]]:
    """Describe the joined weight, and add each part, whose scales lie as they would on its own."""
    whole, copies = describe(stacking.joined(request), out, arch)
    views, lines = dict(whole.views), stacking.lines_of(request)
    for number, part in enumerate((request.b, *request.b_rest)):
        views[own := part_name(number)] = views["b"]
        if isinstance(part, QuantizedTensor):
            result = out.new_empty(*out.shape[:-1], lines[number], device="meta")
            alone, needed = describe(Request(request.a, part), result, arch)
            for name in filter(_is_scale_of_b, alone.views):
                views[own + name[1:]] = alone.views[name]._replace(batches=views["b"].batches)
            copies |= {own + name[1:]: needed[name] for name in filter(_is_scale_of_b, needed)}
    if (fusion := whole.signature.fusion) is not None:  # Even single scales differ between parts.
        inputs = [replace(x, along="n") if _is_scale_of_b(x.name) else x for x in fusion.inputs]
        fusion = replace(fusion, inputs=tuple(inputs))
    signature = replace(whole.signature, fusion=fusion, stacked=len(lines))
    problem = replace(whole, signature=signature, views=views, stack_lines=lines)
    return problem, copies | stacking.copies_of(request)


def _is_scale_of_b(name: str) -> bool:
    return name.startswith("b.")


def _fusion(
    request: Request, inputs: tuple[Input, ...], b: Placed, rounded_to: torch.dtype
) -> Fusion | None:
    quantized_from = rounded_to if request.out_format else None
    if not (inputs or quantized_from) and request.activation is None and request.alpha == 1:
        return None
    extras, outputs = tuple(map(extra_name, range(len(request.extras)))), 1 + len(request.more_outs)
    gated: Along = "n" if request.is_gated else ""
    order = gating.order_of(request, b) if gated else "groups"
    rest = extras, outputs, gated, order, quantized_from
    return Fusion(inputs, request.activation, request.softmax, *rest)


def _in_place(request: Request, addends: list[tuple[Addend, torch.Tensor]]) -> tuple[str, ...]:
    """Name the inputs that are an output's own elements."""
    matrices = {addend.name: tensor for addend, tensor in addends if addend.along == "mn"}
    return tuple(
        name
        for name, tensor in (matrices | request.tensor_extras()).items()
        if any(same_elements(tensor, out) for out in request.outputs().values())
    )


def _extent(extra: torch.Tensor, view: View, out: torch.Tensor) -> Along:
    """Find the dimensions along which an extra varies."""
    # A whole matrix stays one when it has a single row, so that it needs no further kernel.
    is_whole = extra.shape == out.shape and out.dim() > 1 and all(extra.stride())
    if is_whole or (view.m and view.n):
        return "mn"
    # What varies only from batch to batch is read as a vector, whose stride is 0.
    return "n" if view.n else "m" if view.m or any(view.batches) else ""


def _addends_to_read(request: Request) -> list[tuple[Addend, torch.Tensor]]:
    return [
        (addend, tensor)
        for addend, tensor in request.addends()
        if addend.factor is None or getattr(request, addend.factor) != 0
    ]


def _inputs(
    request: Request,
    addends: list[tuple[Addend, torch.Tensor]],
    out: torch.Tensor,
    operands: list[Placed],
) -> list[tuple[Input, Matrix]]:
    """What the epilogue reads, in the order in which it is applied, each with its geometry."""
    inputs = [placed.scale for placed in operands if placed.scale is not None]
    product = (*out.shape[:-1], 2 * out.shape[-1]) if request.is_gated else out.shape
    for addend, tensor in addends:
        if addend.along == "mn":
            matrix = _like_result(tensor.expand(product), request)
        else:
            matrix = Matrix.of(tensor).with_unit_dimension(tensor.dim())
        inputs.append(
            (Input(addend.name, tensor.dtype, addend.along, factor=addend.factor), matrix)
        )
        if (up := getattr(request, name := up_name(addend.name), None)) is not None:
            each = Input(name, up.dtype, addend.along, factor=addend.factor)
            inputs.append((each, Matrix.of(up).with_unit_dimension(up.dim())))
    for name, extra in request.tensor_extras().items():
        matrix = _like_result(extra.expand(out.shape), request)
        inputs.append((Input(name, extra.dtype, "mn", is_extra=True), matrix))
    if (sums := request.row_sums) is not None:
        first_spans = Matrix.of(sums, (sums.shape[0], 1))
        inputs.append((Input(ROW_SUMS, sums.dtype, "m", is_extra=True), first_spans))
    if (records := request.softmax_records) is not None:
        first_words = Matrix.of(records, (records.shape[0], 1))
        inputs.append((Input(RECORDS, records.dtype, "m"), first_words))
    return inputs


def _simplified(
    m: int, batch_shape: list[int], views: dict[str, View], a: Placed
) -> tuple[int, tuple[int, ...], dict[str, View], dict[str, Transfer]]:
    """Merge the batch dimensions, make the last one more rows if it can be, and pad them to two."""
    listed, copies = list(views.values()), dict[str, Transfer]()
    rows, batches = Batch(m, tuple(view.m for view in listed)), merged_batches(batch_shape, listed)
    if batches and a.k_major and a.can_fold:
        # Block scales begin a new tile of rows with every batch, unless a copy joins them.
        last, regroup = batches[-1], a.regroup if len(batches) == 1 else None
        if regroup is not None:
            steps = zip(views, last.strides, strict=True)
            last = Batch(last.size, tuple(0 if name == "a.scales" else x for name, x in steps))
        if folds_into_rows(last, rows, listed):
            rows, batches = merge(last, rows), batches[:-1]
            copies = {} if regroup is None else {"a.scales": regroup}
    batches = [Batch(1, (0,) * len(listed))] * (2 - len(batches)) + batches
    strides = zip(
        rows.strides, zip(*(batch.strides for batch in batches), strict=True), strict=True
    )
    views = {
        name: view._replace(m=row_stride, batches=batch_strides)
        for (name, view), (row_stride, batch_strides) in zip(views.items(), strides, strict=True)
    }
    return rows.size, tuple(batch.size for batch in batches), views, copies


def _like_result(tensor: torch.Tensor, request: Request) -> Matrix:
    """A tensor of the result's shape as (..., M, N), with the dimensions that a vector lacks."""
    matrix = Matrix.of(tensor)
    if request.b.dim() == 1:
        matrix = matrix.with_unit_dimension(len(matrix.shape))
    if request.a.dim() == 1:
        matrix = matrix.with_unit_dimension(len(matrix.shape) - 1)
    return matrix


def _is_tiled(view: View, stored: Matrix, shape: tuple[int, ...], n_major: bool) -> bool:
    """Whether TMA can move a view of the result's shape piece by piece."""
    misaligned_by = (stored.misaligned_by + view.offset) % 16
    whole = Matrix(shape, (*view.batches, view.m, view.n), stored.dtype, misaligned_by)
    is_spread = all(step or size == 1 for size, step in zip(shape, view.batches, strict=False))
    return is_spread and stored.dtype.is_floating_point and _tma_can_store(whole, n_major)


def _tma_can_store(out: Matrix, n_major: bool) -> bool:
    lines = out if n_major else out.transposed()
    whole_chunks = lines.shape[-1] * out.dtype.itemsize % 16 == 0
    return whole_chunks and misalignment(lines) is None


def _check_limits(m: int, n: int, k: int) -> None:
    for name, size in (("M", m), ("N", n), ("K", k)):
        if size > MAX_DIMENSION:
            raise ValueError(f"a and b give {name} = {size}, but it can be at most {MAX_DIMENSION}")
