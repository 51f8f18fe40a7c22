"""What a kernel's machine code shows about its speed, without the GPU that would run it."""

import importlib.metadata
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass

import networkx

# QuACK's figure for the four MMAs of one K tile of 256x256x64 in 16 bits.
ISSUE_LOOP_TILE = (256, 256, 64)
ISSUE_LOOP_LIMIT = 42

_INSTRUCTION = re.compile(r"\s*/\*([0-9a-f]{4,})\*/\s+(?:(@!?\w+)\s+)?([A-Z][\w.]*)(.*);")
_LABEL = re.compile(r"(\S+):\s*")
_MMA = re.compile(r"UTC\w*MMA|[HQI]GMMA")
# One invalidates L1; the other waits until the thread's writes have reached L2 or beyond.
_STALL = re.compile(r"CCTL\.IVALL|MEMBAR\.\w+\.(GPU|SYS)")
_ENDS = ("EXIT", "RET", "BPT.TRAP")


@dataclass(frozen=True)
class IssueLoop:
    """The innermost loop around MMAs, from its head to its backward branch.

    The assembler moves the retries of a barrier wait out of line, so they do not count.
    """

    instructions: int
    mmas: int


@dataclass(frozen=True)
class MachineCode:
    registers: int
    local_bytes: int  # Of stack, for each thread.
    local_accesses: int
    stalls_in_loops: tuple[str, ...]  # Each CCTL.IVALL and GPU-wide MEMBAR, with its address.
    issue_loop: IssueLoop | None  # Of several, the one with the most instructions for each MMA.

    def failures(self, tile: tuple[int, ...] | None = None) -> list[str]:
        """The gates that a Blackwell kernel with this tile fails, in words."""
        found = [f"{stall} is inside a loop" for stall in self.stalls_in_loops]
        if self.local_bytes or self.local_accesses:
            found.append(f"local memory: {self.local_bytes} bytes, {self.local_accesses} accesses")
        loop = self.issue_loop
        if tile == ISSUE_LOOP_TILE and loop is None:
            found.append("no loop issues MMAs")
        elif (
            tile == ISSUE_LOOP_TILE
            and loop
            and 4 * loop.instructions > ISSUE_LOOP_LIMIT * loop.mmas
        ):
            found.append(
                f"the issue loop has {loop.instructions} instructions for {loop.mmas} MMAs; "
                f"the limit is {ISSUE_LOOP_LIMIT} for 4"
            )
        return found


@dataclass(frozen=True)
class _Instruction:
    address: str
    guard: str | None
    opcode: str
    operands: str


def inspect(cubin: bytes) -> MachineCode:
    return analyse(disassemble(cubin))


def disassemble(cubin: bytes) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        answer = subprocess.run([_nvdisasm(), file.name], capture_output=True, text=True)
    if answer.returncode:
        raise RuntimeError(f"nvdisasm cannot read the cubin: {answer.stderr.strip()}")
    return answer.stdout


def analyse(listing: str) -> MachineCode:
    """The figures of nvdisasm's listing of a cubin that holds one kernel."""
    code, labels = _parse(listing)
    if not code:
        raise ValueError("the listing holds no instructions")
    flow = _control_flow(code, labels)
    repeated = [code[index] for index in sorted(_in_loops(code, flow))]
    return MachineCode(
        registers=_attribute(listing, "REGCOUNT"),
        local_bytes=_attribute(listing, "FRAME_SIZE"),
        local_accesses=sum(line.opcode.startswith(("LDL", "STL")) for line in code),
        stalls_in_loops=tuple(
            f"{line.opcode} at 0x{line.address}" for line in repeated if _STALL.match(line.opcode)
        ),
        issue_loop=_issue_loop(code, flow),
    )


def _nvdisasm() -> str:
    # The wheel comes first, because a system toolkit is often older than the DSL's cubins.
    try:
        files = importlib.metadata.files("nvidia-cuda-nvdisasm") or []
    except importlib.metadata.PackageNotFoundError:
        files = []
    wheels = [str(file.locate()) for file in files if file.name == "nvdisasm"]
    if program := next(iter(wheels), None) or shutil.which("nvdisasm"):
        return program
    raise RuntimeError("reading machine code needs nvdisasm: pip install nvidia-cuda-nvdisasm")


def _attribute(listing: str, name: str) -> int:
    """The largest value of an attribute that the kernel and its subroutines each have."""
    pattern = rf"EIATTR_{name}\b.*?index@[^\n]*\n[^\n]*\.word\s+(0x\w+)"
    values = [int(value, 16) for value in re.findall(pattern, listing, re.DOTALL)]
    if not values:
        raise ValueError(f"the listing has no EIATTR_{name}")
    return max(values)


def _parse(listing: str) -> tuple[list[_Instruction], dict[str, int]]:
    """The instructions, and for each label the index of the one that follows it."""
    code: list[_Instruction] = []
    labels = {}
    for line in listing.splitlines():
        if label := _LABEL.fullmatch(line):
            labels[label[1]] = len(code)
        elif instruction := _INSTRUCTION.match(line):
            code.append(_Instruction(*instruction.groups()))
    return code, labels


def _control_flow(code: list[_Instruction], labels: dict[str, int]) -> networkx.DiGraph:
    """An edge from each instruction to each that can run next; a call also steps over itself."""
    flow = networkx.DiGraph()
    flow.add_nodes_from(range(len(code)))
    for index, line in enumerate(code):
        jumps = line.opcode.startswith(("BRA", "BRX", "JMP", "JMX"))
        if jumps or line.opcode.startswith("CALL"):
            targets = [labels[w] for w in re.findall(r"[\w.$]+", line.operands) if w in labels]
            if not targets:
                raise ValueError(f"cannot follow {line.opcode} at 0x{line.address}")
            flow.add_edges_from((index, target) for target in targets)
        # An operand before a BRA's label is a condition, as in `BRA.U UP0,` or `BRA.DIV UR4,`.
        conditional = line.guard or (line.opcode.startswith("BRA") and "," in line.operands)
        if index + 1 < len(code) and (conditional or not (jumps or line.opcode.startswith(_ENDS))):
            flow.add_edge(index, index + 1)
    return flow


def _in_loops(code: list[_Instruction], flow: networkx.DiGraph) -> set[int]:
    """The instructions on a cycle, and those of the subroutines that a cycle calls."""
    cycles = [part for part in networkx.strongly_connected_components(flow) if len(part) > 1]
    found: set[int] = set().union(*cycles)
    for call in [index for index in found if code[index].opcode.startswith("CALL")]:
        for entry in set(flow.successors(call)) - {call + 1}:
            found |= {entry} | networkx.descendants(flow, entry)
    return found


def _issue_loop(code: list[_Instruction], flow: networkx.DiGraph) -> IssueLoop | None:
    mmas = [index for index, line in enumerate(code) if _MMA.match(line.opcode)]
    spans = {span for span in _loop_spans(flow) if any(mma in span for mma in mmas)}
    # MMAs peeled off the front of the loop over K do not make the loop over tiles an issue loop.
    innermost = [s for s in spans if not any(o[0] in s and o[-1] in s for o in spans - {s})]
    loops = [IssueLoop(len(span), sum(mma in span for mma in mmas)) for span in innermost]
    return max(loops, key=lambda loop: loop.instructions / loop.mmas, default=None)


def _loop_spans(flow: networkx.DiGraph) -> list[range]:
    """A backward branch closes a loop only if every path to it leads through its target."""
    parents = networkx.immediate_dominators(flow, 0)

    def dominates(head: int, index: int) -> bool:
        while index not in (head, 0):
            index = parents.get(index, 0)
        return index == head

    return [range(to, at + 1) for at, to in flow.edges if to <= at and dominates(to, at)]
