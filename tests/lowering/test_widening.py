from attnc.ir.program import Norm
from attnc.ir.recurrent import Recur
from tests.support.planned import CUDA, instructions, ready


def test_norms_compute_in_f32_unless_the_kernel_sums_in_it():
    for without, compute in ((["narrow_norms"], "f32"), ([], "f16")):
        planned = ready("llama3.2", contrib=False, without=without, **CUDA)
        assert {each.compute for each in instructions(planned, Norm)} == {compute}


def test_a_recurrence_computes_in_f32():
    assert {each.compute for each in instructions(ready("qwen3.5", **CUDA), Recur)} == {"f32"}
