import pytest

from attnc.diagnostics import Source
from attnc.syntax.layout import formatted

UNTIDY = """


# A comment stays.\t
kv   1
import std . masks



let   x=- 1+f (a ,b=[ 1,2, ] , )[0] . y   # and so does this one
fn f ( a , b=2 )=within["a",a]{in_f32{a*-(b-1)}}
mask m=not(k>q)and(
q//8==k//8
)
let choice = if x
then 1
\t# about the other branch
else fn(y){

    let z = y +
    1
    z

}
attention a{heads=4,
\thead_dim = 8,
      mask=m,   # a field
  # the last word
}
model {
decoder = family(1,
hidden = [
i
for i in xs
],
last = 2 # no comma
)
}
cache{ }
target cpu{ort=1.30,}

# For init.
reader:
fn init_it(config){
config.skip( "a" )
[g(key)for key in keys if key not  in[1]]
if a in b
then refuse()
1
}"""

TIDY = """\
# A comment stays.
kv 1
import std.masks

let x = -1 + f(a, b = [1, 2])[0].y  # and so does this one
fn f(a, b = 2) = within ["a", a] { in_f32 { a * -(b - 1) } }
mask m = not (k > q) and (
  q // 8 == k // 8
)
let choice = if x
  then 1
  # about the other branch
  else fn(y) {
    let z = y +
      1
    z
  }
attention a { heads = 4
  head_dim = 8
  mask = m  # a field
  # the last word
}
model {
  decoder = family(1,
    hidden = [
      i
      for i in xs
    ],
    last = 2,  # no comma
  )
}
cache {}
target cpu { ort = 1.30 }

# For init.
reader:
fn init_it(config) {
  config.skip("a")
  [g(key) for key in keys if key not in [1]]
  if a in b
    then refuse()
  1
}
"""


def test_layout():
    assert formatted(Source("spec.kv", UNTIDY)) == TIDY


def test_a_comma_that_starts_a_line_moves_up():
    text = formatted(Source("spec.kv", "kv 1\nlet x = [1 # one\n, ]"))
    assert text == "kv 1\nlet x = [1,  # one\n]\n"


@pytest.mark.parametrize(
    "text",
    [
        TIDY,
        "kv 1\n",
        "kv 1\n# the end\n",
        'kv 1\nlet x = "  # not a comment, \\" "\n',
        "kv 1\nlet x = 8K + 1_000 + 1E-05\n",
        "kv 1\ncache {\n  form = 1,\n  and = 2\n}\n",
        "kv 1\nfn f(\n  a,\n) = fn(b) {\n  b\n}\n",
    ],
)
def test_tidy_text_is_left_alone(text):
    assert formatted(Source("spec.kv", text)) == text
