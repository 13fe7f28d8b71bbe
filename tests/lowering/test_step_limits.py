from tests.support.planned import CUDA, ready


def test_on_cuda_the_widest_tensor_stays_within_32_bit_offsets():
    assert ready("llama3.2", **CUDA).step_limits.tokens == (2**31 - 1) // 8192  # its MLP's


def test_tiles_leave_the_cpu_no_limit():
    assert ready("llama3.2", capacity="128k").step_limits.longest(2**17) == 2**17
