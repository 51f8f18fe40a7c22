"""The kernels as PyTorch sees them: registered operators, gradients, autocast and modules."""
