"""A copy kernel that aligns the lines of an operand for TMA."""
