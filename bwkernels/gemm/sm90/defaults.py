"""Hopper's default kernels."""

import dataclasses
import functools

from bwkernels.gemm.config import GemmConfig
from bwkernels.gemm.spec.elements import bits
from bwkernels.gemm.spec.entry import kernel
from bwkernels.gemm.spec.kernel import Signature

_ALONE, _PAIR, _ROW_PAIR = (1, 1), (2, 1), (1, 2)
_swapped = functools.partial(kernel, swap_ab=True)
_dynamic = functools.partial(kernel, cluster=_PAIR, scheduler="dynamic")
_largest = functools.partial(_dynamic, 256, 192, 64, max_trim=32)

# Kept from 170 candidates that were timed on an H100, as those with which the cost model lost the
# least over 800 shapes. Swapped, a trimmed tile fits any number of tokens; otherwise it fills the
# last wave. A fixed width saves clearing the sums, which counts where K is short.
_16_BIT = (
    # Many waves. Drawing tiles from a counter costs about a microsecond, and keeps the product from
    # taking twice as long while another kernel holds a few SMs.
    _dynamic(128, 256, 64),
    _dynamic(128, 192, 64, pingpong=True),
    *(_dynamic(128, 208, 64, pingpong=True, swap_ab=swap, max_trim=72) for swap in (False, True)),
    _dynamic(128, 256, 64, swap_ab=True, max_trim=56),
    # A wave or two of large tiles, or a height that a pair would overhang.
    kernel(128, 256, 64, _PAIR),
    *(kernel(128, 256, 64, cluster, max_trim=56) for cluster in ((1, 1), _PAIR)),
    _swapped(128, 208, 64, _PAIR, pingpong=True, max_trim=72),
    kernel(128, 192, 64, _PAIR, max_trim=56),
    _swapped(128, 192, 64, (2, 2), max_trim=56),
    *(kernel(192, n, 64, _PAIR, max_trim=trim) for n, trim in ((192, 56), (128, 72))),
    *(make(192, 192, 64, max_trim=56) for make in (kernel, _swapped)),
    *(make(192, 128, 64, max_trim=72) for make in (kernel, _swapped)),
    _swapped(192, 128, 64, _ROW_PAIR, max_trim=72),
    # One wave of small tiles. These wait for their loads, so large clusters pay for idle SMs.
    kernel(128, 128, 64),
    kernel(128, 128, 64, _PAIR, pingpong=True, max_trim=88),
    *(_swapped(128, 128, 64, cluster, max_trim=88) for cluster in (_PAIR, (4, 1))),
    *(kernel(128, 128, 64, cluster, max_trim=88) for cluster in ((1, 4), (4, 2))),
    _swapped(64, 64, 128, (4, 2), max_trim=40),
    # Few tiles and a long K.
    _swapped(128, 192, 64, split_k=2, max_trim=56),
    kernel(128, 128, 64, split_k=2, max_trim=88),
    *(_swapped(128, 128, 64, split_k=split, max_trim=88) for split in (2, 3, 4)),
    # Few rows.
    *(_swapped(64, 128, 128, split_k=split, max_trim=88) for split in (1, 2)),
    _swapped(128, 64, 128, max_trim=56),
    *(_swapped(64, 64, 128, split_k=split, max_trim=56) for split in (2, 3)),
    _swapped(64, 16, 128, split_k=8, max_trim=8),
    # With so few stages, two CTAs share an SM.
    *(_swapped(64, 32, 128, split_k=split, max_trim=24, stages=4) for split in (1, 2, 3, 4)),
)
# The largest tile that has four stages loads the least, which pays at the power limit. Its two
# kernels take the places of those above that are missed least.
_LARGEST = {
    kernel(128, 256, 64, _PAIR, max_trim=56): _largest(cluster=_ROW_PAIR),
    kernel(128, 128, 64, (4, 2), max_trim=88): _largest(swap_ab=True),
}
# Up to 16 rows, these have less code to fetch than a wider tile that is trimmed. They take the
# places of kernels that are hardly ever chosen for 16 bits.
_FOR_16_ROWS = {
    _swapped(128, 192, 64, (2, 2), max_trim=56): _swapped(64, 16, 128, split_k=2),
    _swapped(128, 128, 64, split_k=3, max_trim=88): _swapped(64, 16, 128, split_k=3),
}
# A gate has twice as many tiles for those rows, and so splits K less.
_FOR_GATES = {
    # Only ping-pong hides a gate, and a few waves are too short to draw their tiles from a counter.
    _swapped(128, 192, 64, (2, 2), max_trim=56): kernel(128, 192, 64, _ROW_PAIR, pingpong=True),
    _swapped(128, 128, 64, split_k=3, max_trim=88): _swapped(64, 16, 128),
    _swapped(128, 128, 64, split_k=4, max_trim=88): _swapped(64, 16, 128, split_k=2),
}
# A weight's gradient seldom has few rows, so such a kernel makes way for one that tapers along N.
_FOR_WEIGHT_GRADIENTS = {
    _swapped(64, 32, 128, split_k=3, max_trim=24, stages=4): _dynamic(128, 256, 64, max_trim=56),
}
# Two matrices in the epilogue cost these tiles a stage, or else leave each stream a single buffer.
# Their traffic delays the operands, so where K is long the stage is worth more.
_DEEP_BESIDE_MATRICES = (
    _dynamic(128, 192, 64, pingpong=True, stages=5),
    kernel(128, 128, 64, _PAIR, pingpong=True, max_trim=88, stages=6),
)
# Where K is short, a narrower tile that keeps both its stages and its buffers does better.
_BESIDE_MATRICES = {_dynamic(128, 192, 64, pingpong=True): _dynamic(128, 128, 64, pingpong=True)}
# A grouped product's tiles are never trimmed, and many groups fill the SMs without a split of K.
# Large tiles are drawn from a counter, since groups of different sizes make them uneven. A pair
# along the ragged dimension pads each group twice as much, which only the widest tile makes up for.
_GROUPED = (
    *(_dynamic(128, 256, 64, cluster=x) for x in (_ALONE, _PAIR, _ROW_PAIR)),
    *(_dynamic(128, 256, 64, cluster=x, swap_ab=True) for x in (_ALONE, _PAIR)),
    *(
        _dynamic(128, n, 64, cluster=x, pingpong=True)
        for n in (192, 128)
        for x in (_ALONE, _ROW_PAIR)
    ),
    # Few rows in each group.
    *(_swapped(128, n, 128) for n in (64, 32, 16)),
    *(_swapped(64, 16, 128, split_k=split) for split in (1, 2, 4)),
)


def kernels(signature: Signature) -> tuple[GemmConfig, ...]:
    if signature.ragged == "k":  # No cluster pads a group here, and either operand may be gathered.
        wide = [_dynamic(128, 192, 64, pingpong=True, swap_ab=x) for x in (False, True)]
        # This one gathers as little of b as a swapped tile, whose short lines are slower to store.
        tall = _dynamic(192, 128, 64, cluster=_ROW_PAIR, pingpong=True)
        return *_GROUPED, *wide, *[tall] * (signature.gathered == "b")
    reads_matrix = any(each.along == "mn" for each in signature.inputs)
    if signature.ragged and reads_matrix:
        # The widest tile has no room to stream the two matrices that a gate's gradient reads.
        return *_GROUPED, _dynamic(128, 192, 64, cluster=_ALONE)
    if signature.ragged:
        return _GROUPED
    dense = _16_BIT
    if signature.gated:  # With the next product of an MLP behind it, half an SM proved slower.
        dense = tuple(dataclasses.replace(x, stages=None) for x in _replaced(dense, _FOR_GATES))
    elif bits(signature.a_dtype) == bits(signature.b_dtype) == 16 and signature.a_k_major:
        dense = _replaced(dense, _FOR_16_ROWS)
    # Other types were not timed with that tile, and it would leave these long epilogues exposed.
    has_softmax = signature.fusion is not None and signature.fusion.softmax is not None
    is_long = reads_matrix or has_softmax or signature.quantizes or signature.outputs > 1
    if bits(signature.a_dtype) == 16 and not is_long:
        dense = _replaced(dense, _LARGEST)
    if sum(each.is_tiled for each in signature.inputs) == 2:
        dense = _replaced(dense, _BESIDE_MATRICES) + _DEEP_BESIDE_MATRICES
    if signature.a_k_major or signature.b_k_major:
        return dense
    dense = _replaced(dense, _FOR_WEIGHT_GRADIENTS)
    if reads_matrix or signature.out_dtype.itemsize > 2:
        # Only ping-pong hides these stores, and its trimmed tiles would split B's lines in L2. So
        # either side may take the 192 columns, which would waste a ninth of a hidden size of 1024.
        return *dense, _dynamic(128, 192, 64, pingpong=True, swap_ab=True)
    return dense


def _replaced(
    listed: tuple[GemmConfig, ...], replacements: dict[GemmConfig, GemmConfig]
) -> tuple[GemmConfig, ...]:
    return tuple(replacements.get(config, config) for config in listed)
