"""The device code of `quantize`.

A row is cut into *spans* of 128 elements, and a span into eight *chunks* of 16. Four neighbouring
threads share a span, and each holds two of its chunks, four apart. So each load and store of those
threads covers whole sectors of memory, and the elements under one scale lie in few threads.

- `job` says which chunks a thread has.
- `load` brings them into registers, and finds their *extent*, from which a scale is chosen.
- `scales` chooses scales and stores them, and `codes` rounds the elements and stores those.
- `rounding` joins those steps, and `agreement` merges the extents of several threads.
- `kernel` has one walk through the tensor for each reach of a scale. The longest reach is in
  `whole`, with its `shelf` and its `board`.
"""
