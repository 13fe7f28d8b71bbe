import pytest

from tests.support.masked import Masked, largest_error, text


@pytest.mark.parametrize("form", ["external", "gqa"])
@pytest.mark.parametrize(("head_dim", "rotated"), [(24, 16), (32, 8), (32, 16)])
def test_part_of_a_head_is_rotated(tmp_path, form, head_dim, rotated):
    """GroupQueryAttention's own RoPE takes only sizes that are multiples of 16."""
    rope = f"rotation([0.5 ** i for i in range({rotated // 2})])"
    model = Masked(tmp_path, head_dim=head_dim, rope=rope)
    assert largest_error(model.driver(form=form), model.reference, [text(6)], [[5], [1]]) < 1e-3
