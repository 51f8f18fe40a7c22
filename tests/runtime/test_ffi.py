"""Calls through the C ABI, to a launcher that launches nothing and so runs anywhere."""

import pytest
import torch

from bwkernels.runtime import compiler, ffi

cutlass = pytest.importorskip("cutlass")

from cuda.bindings.driver import CUstream  # noqa: E402
from cutlass import Float32, Int32, Int64, cute  # noqa: E402


@cute.jit
def write(stream: CUstream, address: Int64, scale: Float32, count: Int32):
    cute.make_tensor(cute.make_ptr(Float32, address), 1)[0] = scale * count


def test_numbers_arrive_and_an_error_comes_back(tmp_path):
    stand_ins = cute.runtime.make_fake_stream(), Int64(0), Float32(0), Int32(0)
    compiled = cute.compile(write, *stand_ins, options="--enable-tvm-ffi --gpu-arch sm_90a")
    compiled.export_to_c(str(tmp_path / "write.o"), function_name="write")
    compiler._link(compiler._linker(), tmp_path / "write.o", tmp_path / "write.so")
    library, out = (tmp_path / "write.so").read_bytes(), torch.zeros(1)
    function = ffi.Function(library, "write")
    for scale, count in ((1.5, -4), (0.25, 10)):
        function(2**63 + 8, (out.data_ptr(), scale, count))
        assert out.item() == scale * count
    with pytest.raises(RuntimeError, match=r"could not be launched.*4"):
        ffi.Function(library, "write")(0, (out.data_ptr(), 1.0))
