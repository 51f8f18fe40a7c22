"""What the host and the kernel agree on about a weight that is a stack. Plain Python.

`device.load.stacked` says what a stack is.
"""

PART_LINES = 128  # Each part has a multiple of so many lines, and no box crosses such a multiple.


def part_name(number: int) -> str:
    return f"b_rest[{number - 1}]" if number else "b"
