"""Division by a number that is fixed for a launch, as a multiplication and a shift."""

from dataclasses import dataclass

from cutlass import Int32, Uint32, Uint64

from bwkernels.dsl import bit_length


@dataclass(frozen=True)
class Divisor:
    """Exact for dividends and divisors below 2**31. Build it on the host: that takes a division."""

    value: Int32
    reciprocal: Uint32  # Just above 2**(31 + shift) / value.
    shift: Uint32

    @classmethod
    def of(cls, value: Int32 | int) -> "Divisor":
        shift = Uint32(bit_length(Int32(value) - 1))
        reciprocal = (Uint64(1 << 31) << Uint64(shift)) // Uint64(value) + 1
        return cls(Int32(value), Uint32(reciprocal), shift)

    def divmod(self, dividend: Int32) -> tuple[Int32, Int32]:
        product = Uint64(Uint32(dividend) << 1) * Uint64(self.reciprocal)
        quotient = Int32(Uint32(product >> 32) >> self.shift)
        return quotient, dividend - quotient * self.value
