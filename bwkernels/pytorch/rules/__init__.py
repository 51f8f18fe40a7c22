"""What optional parts of PyTorch need to know about our operators.

That is FLOP counts, shardings, and which products the compiler can join. Those parts are slow to
import, so each set of rules is registered when the program imports its part, whether that is before
`bwkernels` or after.
"""

from bwkernels import torch_private
from bwkernels.pytorch.rules import flops, sharding, siblings
from bwkernels.pytorch.rules.after_import import after_import


def register() -> None:
    after_import("torch.utils.flop_counter", flops.register)
    after_import(torch_private.PARTITIONER, flops.mark_as_costly)
    after_import(torch_private.INDUCTOR_PASSES, siblings.register)
    after_import("torch.distributed.tensor", sharding.register)
