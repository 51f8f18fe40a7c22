"""Division by a number that is fixed for a launch, as two multiplications."""

from dataclasses import dataclass

from cutlass import Int32, Uint32, Uint64


@dataclass(frozen=True)
class Divisor:
    """Exact for dividends and divisors below 2**31. Build it on the host: that takes a division."""

    value: Int32
    reciprocal: Uint64  # 2**63 / value, rounded up

    @classmethod
    def of(cls, value: Int32 | int) -> "Divisor":
        return cls(Int32(value), Uint64((1 << 63) - 1) // Uint64(value) + 1)

    def divmod(self, dividend: Int32) -> tuple[Int32, Int32]:
        doubled = Uint64(Uint32(dividend) << 1)
        low, high = self.reciprocal & 0xFFFFFFFF, self.reciprocal >> 32
        quotient = Int32((high * doubled + ((low * doubled) >> 32)) >> 32)
        return quotient, dividend - quotient * self.value
