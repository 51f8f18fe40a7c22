"""Gathers the arguments of a `Fusion`'s program for one piece, and runs it in registers."""

from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple

from cutlass import Boolean, Constexpr, Float32, Int32

from bwkernels.gemm.device.arguments import Arguments
from bwkernels.gemm.device.epilogue.activations import evaluate, multiply
from bwkernels.gemm.device.epilogue.gating import parted
from bwkernels.gemm.device.epilogue.inputs import Reader, reader_of, to_float
from bwkernels.gemm.device.epilogue.maps import PieceMaps
from bwkernels.gemm.device.epilogue.quantizing import Quantizer
from bwkernels.gemm.device.epilogue.softmax import begin_softmax
from bwkernels.gemm.device.epilogue.streamed import InputBuffers, Stream, Where, take_pieces
from bwkernels.gemm.device.load.gated import up_comes_first
from bwkernels.gemm.device.work import Work
from bwkernels.gemm.spec.epilogue import Fusion
from bwkernels.gemm.spec.kernel import KernelSpec
from bwkernels.gemm.spec.row_sums import ROW_SUMS
from bwkernels.gemm.spec.softmax import RECORDS


class Fetched(NamedTuple):
    """What a warp has loaded of each input for a whole tile, still untouched."""

    bits: tuple[list[Any], ...]


class _Term(NamedTuple):
    reader: Reader
    held: list[Float32]


@dataclass(frozen=True)
class Addends:
    """A fusion's run-time values: its numbers, and a reader for each of its inputs."""

    fusion: Constexpr[Fusion]
    packed: Constexpr[bool]  # Whether the arithmetic takes two values at a time.
    numbers: tuple[Float32, ...]
    readers: tuple[Any, ...]  # A streamed input has only its maps, until `of_warp` is called.
    up_first: Any  # If a gated weight comes in groups: whether the up rows come first. Else None.
    quantizer: Quantizer | None

    @classmethod
    def build(cls, spec: KernelSpec, arguments: Arguments) -> "Addends | None":
        if (fusion := spec.signature.fusion) is None:
            return None
        tensors, sizes = arguments.tensors, arguments.result_sizes
        readers = tuple(
            PieceMaps.build(spec, tensors[each.name], each.dtype, sizes)
            if each in spec.streamed_inputs
            else reader_of(each, arguments)
            for each in fusion.inputs
        )
        up_first = Int32(up_comes_first(arguments)) if spec.signature.in_row_groups else None
        numbers = tuple(arguments.numbers.values())
        quantizer = Quantizer.build(spec, arguments) if spec.signature.quantizes else None
        return cls(fusion, spec.has_packed_math, numbers, readers, up_first, quantizer)

    def of_warp(self, buffers: InputBuffers | None, warp: Int32, width: Int32) -> "Addends":
        """Give each streamed input this warp's buffers."""
        if buffers is None:
            return self
        readers = tuple(
            buffers.stream(each, reader.pinned(width), warp)
            if isinstance(reader, PieceMaps)
            else reader
            for each, reader in zip(self.fusion.inputs, self.readers, strict=True)
        )
        return replace(self, readers=readers)

    def is_unscaled(self) -> Boolean:
        return self._number("alpha") == 1

    def knowing(self, *, up_first: bool) -> "Addends":
        """Give the addends for a branch in which alpha is 1, and the weights' order is known."""
        return replace(self, fusion=replace(self.fusion, has_factor=False), up_first=up_first)

    def fetch(self, spec: KernelSpec, work: Work, row: Int32, column: Int32) -> Fetched:
        return Fetched(tuple(reader.fetch(spec, work, row, column) for reader in self.readers))

    def apply(self, sums: list[Float32], fetched: Fetched, where: Where) -> list[list[Float32]]:
        """Give the values of each output, for the piece of the result that these sums make."""
        fusion = self.fusion
        terms = {
            each.name: _Term(reader, [to_float(each.dtype, word) for word in bits])
            for each, reader, bits in zip(fusion.inputs, self.readers, fetched.bits, strict=True)
        }
        streams = {name: x.reader for name, x in terms.items() if isinstance(x.reader, Stream)}
        terms |= {name: _Term(streams[name], x) for name, x in take_pieces(streams, where).items()}
        parts = parted(fusion, sums, self.up_first) if fusion.gated else (sums,)
        factors = [self._factor(part, terms, where) for part in fusion.parts]
        others = [self._argument(name, terms, where) for name in fusion.arguments]
        values = evaluate(fusion.program, *parts, *factors, *others, packed=self.packed)
        if ROW_SUMS in terms:
            writer: Any = terms[ROW_SUMS].reader
            writer.write(values.pop(), where)
        if fusion.softmax:
            values = [begin_softmax(fusion.softmax, values[0], *terms[RECORDS], where)]
        if self.quantizer is not None:
            values = [self.quantizer.scaled(values[0], where)]
        return values

    def _factor(self, part: str, terms: dict[str, _Term], where: Where) -> list[Float32]:
        """Multiply alpha and the folded scales, and give the product for each register."""
        scales = self.fusion.folded_scales(part)
        singles = [terms[each.name].held[0] for each in scales if not each.along]
        common = reduce(multiply, [*singles, self._number("alpha")])
        if len(singles) == len(scales):
            return [common] * where.piece.registers
        reader, held = terms[scales[-1].name]
        return reader.values([multiply(x, common) for x in held], where)

    def _argument(self, name: str, terms: dict[str, _Term], where: Where) -> list[Float32]:
        if name in terms:
            return terms[name].reader.values(terms[name].held, where)
        return [self._number(name)] * where.piece.registers

    def _number(self, name: str) -> Float32:
        return self.numbers[self.fusion.number_names.index(name)]
