"""Element types, as the DSL and as PTX name them."""

import cutlass
import torch

DSL_TYPES = {
    torch.bfloat16: cutlass.BFloat16,
    torch.float16: cutlass.Float16,
    torch.float32: cutlass.Float32,
}
PTX_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32"}


def registers(first: int, count: int) -> str:
    """A vector operand of inline PTX: `{$first, ...}`."""
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"
