"""What a user sees for each mistake. A case's statements replace those of a small right spec."""

import pytest

from attnc.frontend.load import load
from tests.support.kv import completed, refusal, refusals, transcript, write


def value(expression):
    return f"cache {{ capacity = {expression} }}"


def group(fields):
    return f"attention a {{ heads = 4, head_dim = 8, mask = k <= q, {fields} }}"


def mask(expression):
    return f"attention a {{ heads = 4, head_dim = 8, mask = {expression} }}"


def block(expression):
    return f"fn block(x, layer) = {expression}"


def model(fields):
    return f"model {{ decoder = forward, layers = [a, a], {fields} }}"


def media(encode="pixels", token=3, processor="record()", embedded="with_media(rows(tokens))"):
    return f"""
fn rows(tokens) = lookup(tokens, weight("embed.weight", [50, 32]))
fn embedded(tokens) = {embedded}
let image = image_encoder({token}, 32, fn(pixels, x, y) = {encode}, {processor})
{model('media = media("kind", image)')}"""


CASES = {
    "names": [
        "import std.masks\n" + mask("casual"),
        mask("causal and window(8)"),
        "fn unused(count) = cuont + 1",
        value("if true then 8k else smal"),
        "let tied = True",
        "let choice = internal",
        "fn limit(x) = capped(x)",
        "import std.masks\nlet s = _slopes(4, 8)",
        "let x = 1\nfn x() = 2",
        "fn f(n, n) = n\n" + value("f(1, 2)"),
        "let none = 1",
        "fn f(n) = f(n - 1)",
        "fn f(n) = g(n)\nfn g(n) = f(n)\n" + value("f(1)"),
        "import std.masks\nattention causal { heads = 4, head_dim = 8, mask = causal }",
        "fn f() {\n  fn again(n) = again(n)\n  again(1)\n}",
    ],
    "calls": [
        "fn unused(x) = rms_norm(x, epsilon = 1e-6)",
        "fn unused(x) = rms_norm(x, epss = 1e-6)",
        value("max(1, a = 2)"),
        value("max(1)"),
        value("max(1, 2, 3)"),
        value("max(a = 1, 2)"),
        value("record(1)"),
        value("3(4)"),
        value("fold([1], 0, fn(x) = x)"),
        value('require(1 > 2, "this model needs an even width", 8k)'),
    ],
    "values": [
        value("8k / 2"),
        value("1 // 0"),
        value("2 ** 64"),
        value("10.0 ** 400"),
        value("(-8) ** 0.5"),
        value("sqrt(-1)"),
        value("log(0)"),
        value('"layers." + 1'),
        value("[a] * 4"),
        value("[a] + a"),
        value("sqrt + 1"),
        value('-"text"'),
        value("[1, 2][2]"),
        value("[1, 2][0.5]"),
        value("3[0]"),
        value("record(width = 1).widht"),
        value("cycle([], 3)"),
        value("[i for i in 3]"),
        value("if 1 then 2 else 3"),
        value("1 and true"),
        value("not none"),
        block("if layer.name == a then x else x"),
        block("layer.window"),
    ],
    "masks": [
        mask("q - k"),
        "import std.masks\n" + mask("causal and window"),
        mask("none"),
        mask("q - k < 8 / 2"),
        mask("(k <= q) * 2"),
        mask("if k <= q then true else false"),
        mask("q // k == 1"),
        mask("q % -2 == 1"),
        mask("q ** 2 < k"),
        mask("q - k < 2 ** 31"),
        mask("q - k < [4, 8][head]"),
        mask("q - k < [4, 8][q]"),
        mask('q - k < ["wide"][head]'),
        mask("together([3])"),
        mask("together(runs_of([]))"),
        mask("k <= q or together(runs_of([50]))"),
        "mask m(n) = n\n" + mask("m(3)"),
        group("bias = k <= q"),
        group("bias = q / k"),
        group("bias = select(k < 4, 0, -1e30)"),
    ],
    "groups": [
        group("kv_heads = 3"),
        group("kv_head = 2"),
        group("window = 8"),
        group("capacity = 8k"),
        group("heads = 2"),
        group("kv_heads = heads"),
        "attention a { heads = 4, head_dim = 8 }",
        "attention a { heads = 4, head_dims = 8, mask = k <= q }",
        "attention unused { heads = 0, head_dim = 8, mask = k <= q }",
        group("scale = 0"),
        group("softcap = -30"),
        group("scores = softmx"),
        group("rope = 1e4"),
        "import std.rope\n" + group("rope = rotary"),
        group("rope = rotation(repeat(1, 5))"),
        group("rope = rotation([])"),
    ],
    "tensors": [
        block('x + linear(x, "up", 64)'),
        block("x * [1, 2]"),
        block('x * weight("w", [32]) ** 2'),
        'cache { capacity = 1 + weight("w", [32]) }',
        block("x / 0"),
        block("x * 1e39"),
        block('x * weight("w", [1, 1, 1, 1, 1, 1])'),
        block('x * weight("w", [0])'),
        block("rms_norm(x, per = 5)"),
        block("rms_norm(x, offset = 1)"),
        block("slice(x, 30, 4)"),
        block("within none { x }"),
        block("attend(a, x, x, x)"),
        block("attend(layer, x)"),
        block("attend(layer, x, slice(x, 0, 16), x)"),
        "model { decoder = forward, layers = [a, borrow(a)] }",
        "fn embedded(tokens) = silu(tokens)",
        'fn embedded(tokens) = lookup(tokens, weight("w", [50]))',
        "fn embedded(tokens) = positions(positions(tokens))",
    ],
    "models": [
        "model { decoder = forward, layers = a }",
        "model { decoder = forward, layers = [] }",
        "model { decoder = forward, layers = [repeat(a, 2), a] }",
        "model { decoder = forward, layers = [borrow(a), a] }",
        "model { decoder = 3, layers = [a] }",
        "import std.llama\nmodel { decoder = llama, layers = [a] }",
        "model { layers = [a] }",
        model('revision = "main"'),
        model('weights = ""'),
        model("stop_tokens = [2, 50]"),
        model("ignore = [3]"),
        "fn forward(tokens, layers) = 3",
        block("x"),
        block("attend(layer, attend(layer, x, x, x), x, x)"),
        "fn forward(tokens, layers) = block(block(embedded(tokens), layers[1]), layers[0])",
        block('slice(linear(attend(layer, x, x, x), "o", 32 + layer.index), 0, 32)'),
        'fn forward(tokens, layers) = linear(fold(layers, embedded(tokens), block), "head", 60)',
    ],
    "stdlib": [
        "import std.llama\nmodel { decoder = llama(100, 0, 64), layers = [a] }",
        "import std.llama\nmodel { decoder = llama(100, 32, 64, eps = -1), layers = [a] }",
        "import std.masks\n" + mask("window(8.5)"),
    ],
    "media": [
        media(embedded="rows(tokens)"),
        media(embedded="with_media(with_media(rows(tokens)))"),
        media(embedded="with_media(rows(tokens) + rows(positions(tokens)))"),
        media(encode="slice(pixels, 0, 8)"),
        media(encode="x"),
        media(token=50),
        media(processor="record(step = silu)"),
        media().replace("image)", "image, image)"),
        media().replace("image)", "image, audio_encoder(3, 32, silu, record()))"),
        block("""{
  let image = image_encoder(3, 32, fn(pixels, i, j) = pixels + x, record())
  x
}"""),
        block("""{
  let audio = audio_encoder(3, 32, fn(s) = attend(layer, s, s, s), record())
  x
}"""),
    ],
    "targets": [
        "target cpu { provider = cpu }",
        "target gpu { provider = gpu, ort = 1.32 }",
        "target cpu { ort = 1.32 }\ntarget other { ort = 1.32, dtype = f8 }",
        "target cpu { ort = 1.32 }\ntarget cpu { ort = 1.31 }",
        "let pin = 1.30\ntarget cpu { ort = pin }",
        "target cpu { ort = 1.32, quant_overrides = [int8] }",
        'target cpu { ort = 1.32, quant_overrides = [["*", "int3"]] }',
        "target cpu { ort = 1.32, dtype = if supports(nonpad) then f16 else f32 }",
        "feature small = true\ntarget cpu { ort = 1.32, dtype = if small then f16 else f32 }",
        ("", {"target": "cuda"}),
        ("", {"ort": 1.30}),
        ("", {"dtype": "fp8"}),
    ],
    "caches": [
        "cache { form = masless }",
        "cache { needs = [beam] }",
        "cache { needs = 3 }",
        value("0"),
        value('"lots"'),
        "cache { }\ncache { }",
        ("", {"capacity": "-1", "form": "paged"}),
    ],
    "features": [
        "feature f = supports(tensor_scater)",
        'feature f = supports("non-pad")',
        "feature f = 1",
        ("feature fast = true", {"features": {"fats": True}}),
        ("", {"features": {"fast": True}}),
        ("feature fixed = supports(nonpad)", {"ort": "1.23", "features": {"fixed": True}}),
    ],
    "together": [
        """
        import std.masks
        attention a { heads = 4, kv_heads = 3, head_dim = 8, scale = 0, mask = casual }
        cache { capacity = 8k / 2, form = extrenal }
        target cpu { ort = 1.32, dtype = f17 }
        """
    ],
}


@pytest.mark.parametrize("topic", CASES)
def test_message(topic, tmp_path, snapshot):
    snapshot(refusals(tmp_path, CASES[topic]))


def test_missing_blocks(tmp_path, snapshot):
    pairs = []
    for head in ("model", "target cpu"):
        text = completed(without=[head])
        pairs.append((text.strip(), refusal(load, write(tmp_path, text), {})))
    snapshot(transcript(pairs))
