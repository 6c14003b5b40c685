"""What the compiler says of a kernel that is slow or wrong."""

import importlib.metadata

import pytest

from jaxkern.compile import compiler, cuda_version, nvrtc
from jaxkern.compile.compiler import compile_kernel

# 1024 threads in each of two CTAs leave 32 registers a thread, for 48 values that are all live at once.
CROWDED = "__launch_bounds__(1024, 2)"
SPILLS = """
  volatile float* memory = data;
  float values[48];
  UNROLL for (int i = 0; i < 48; ++i) values[i] = memory[i];
  UNROLL for (int i = 0; i < 48; ++i) memory[i] = values[47 - i];
"""
INDEXES_REGISTERS = """
  float values[64];
  UNROLL for (int i = 0; i < 64; ++i) values[i] = data[i];
  NO_UNROLL for (int i = 0; i < threadIdx.x; ++i) values[i] += values[i + 1];
  data[0] = values[threadIdx.y];
"""
READS_A_PRODUCT_IN_FLIGHT = """
  float d[4] = {};
  asm volatile("wgmma.fence.sync.aligned;");
  UNROLL for (int i = 0; i < 2; ++i) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, %4, %4, 1, 1, 1, 0, 0;"
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "l"(u64(data)));
    data[i] = d[0];
  }
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
  data[2] = d[1];
"""


@pytest.mark.filterwarnings("error")
def test_a_clean_kernel_has_the_assemblers_report_and_no_slowdown(write_kernel):
    compiled = compile_kernel(write_kernel())
    assert "0 bytes spill stores" in compiled.log
    assert compiled.slowdowns == []


@pytest.mark.parametrize(
    ("body", "qualifier", "report"),
    [
        (SPILLS, CROWDED, r"[1-9]\d* bytes spill stores"),
        (INDEXES_REGISTERS, "", "256 bytes stack frame"),
        (READS_A_PRODUCT_IN_FLIGHT, "", r"C75\d\d.*serialized"),
    ],
    ids=["spill", "stack", "serialised"],
)
def test_a_slow_kernel_is_warned_of_by_name_and_its_report_survives_the_cache(body, qualifier, report, write_kernel):
    kernel = write_kernel(body, qualifier=qualifier)
    with pytest.warns(UserWarning, match=f"tiny_kernel is right but may be slow: .*{report}"):
        slowdowns = compile_kernel(kernel).slowdowns
    compiler._compiled.clear()
    assert compile_kernel(kernel).slowdowns == slowdowns != []


def test_an_error_gives_the_file_the_line_and_the_message_and_is_not_cached(write_kernel, cache):
    with pytest.raises(RuntimeError, match=r'tiny\.cu\(3\): error: identifier "missing" is undefined'):
        compile_kernel(write_kernel("data[0] = missing;"))
    assert not cache.exists()
    assert compile_kernel(write_kernel()).cubin


def test_an_error_names_the_kernel_since_many_share_a_file(write_kernel):
    with pytest.raises(RuntimeError, match=r"could not compile .*tiny_kernel"):
        compile_kernel(write_kernel("data[0] = missing;"))


@pytest.mark.parametrize("value", [True, -(2**31) + 1, 2**31, 2**40 + 1, 0.125, 2.0**-100])
def test_a_constant_reaches_the_kernel_exactly(value, write_kernel):
    body = f"static_assert(Plan::value == {str(value).lower()}); data[0] = 1;"
    assert compile_kernel(write_kernel(body, value=value)).cubin


def test_the_compilers_identity_has_its_release():
    wheel = "nvidia-cuda-nvrtc-cu12" if cuda_version.required().major == 12 else "nvidia-cuda-nvrtc"
    assert importlib.metadata.version(wheel) in nvrtc.identity()
