"""Copy kernels that align an operand's lines for TMA, or transpose it for the MMA."""
