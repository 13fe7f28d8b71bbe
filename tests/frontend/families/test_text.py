from hypothesis import given
from hypothesis import strategies as st

from attnc.frontend.families.text import literal, pattern, wrap


@given(st.floats(min_value=1e-30, max_value=1e30))
def test_numbers_are_written_exactly(number):
    assert float(literal(number)) == number


@given(st.lists(st.sampled_from("abc"), min_size=1, max_size=6), st.integers(1, 20))
def test_a_pattern_gives_its_layers(period, count):
    groups = (period * count)[:count]
    names = {
        "repeat": lambda group, n: [group] * n,
        "cycle": lambda groups, n: (groups * n)[:n],
        **{name: name for name in "abc"},
    }
    assert eval(pattern(groups), names) == groups


def test_only_code_is_wrapped():
    numbers = ", ".join(["1.5e-7"] * 30)
    wrapped = wrap(f"  rope = f(base = 1, short = [{numbers}])")
    assert max(map(len, wrapped.splitlines())) <= 100
    assert wrapped.count("1.5e-7,") == 30
    for line in (f"# see f({numbers})", f'  x = f("{numbers}")', f"  x = f({numbers}) + g(1)"):
        assert wrap(line) == line
