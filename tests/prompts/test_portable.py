"""A rewritten template gives the original's text, both in Jinja and in genai's own engine."""

import functools
import json
import random

import pytest
from tokenizers import normalizers

import attnc
from attnc.prompts.portable import portable
from attnc.prompts.templates import environment, render
from tests.support import prompts
from tests.support.handmade import Handmade

TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "it's {{ a }} \\n pad"}
MESSAGES = prompts.CONVERSATIONS[1]

# genai fails on each of these as it stands, or gives other text.
MENDED = [
    "{% for m in messages %}\n  {% if m.role %}\n{{ m.content }}\n  {% endif %}\n{% endfor %}\n",
    "{# a note #}\n  {% if true %}a{% endif %}\nb",
    "{% raw %}{{ a }}{% endraw %}",
    "{{ '\\u00e9\\x41' }}",
    "{{ pad_token }}",
    "{{ messages[2].content.replace('sea', 'sky') }} {{ messages[0].role | replace('s', '') }}",
    "{% for m in messages %}{{ m.content | trim }}|{{ m.content.lstrip() }}|{% endfor %}",
    "{% for m in messages %}{{ m.content.rstrip() }}|{{ m.content.strip() }}|{% endfor %}",
    "{% for m in messages %}{{ '</think>' in m.content }}{{ 'a' not in m.role }}{% endfor %}",
    "{% for m in messages %}{{ m.role in 'user' }}{{ 'role' in m }}{{ 'x' not in m }}{% endfor %}",
    "{{ messages | selectattr('tool_calls', 'undefined') | list | length }}",
    "{{ messages | selectattr('role', 'defined') | list | length }}",
    "{{ messages | rejectattr('role', 'in', ['user', 'system']) | map(attribute='role') | join }}",
    "{{ (messages | selectattr('role', 'ne', 'system') | first).role }}",
    "{{ (messages | selectattr('content') | list)[1].role }}{{ ['', 'a'] | select | join('-') }}",
    "{{ (messages | reverse | first).content }}",
    "{{ messages[0].role | upper }}{{ 'aB'.upper() }}{{ 'aB'.lower() }}{{ 'aB' | capitalize }}",
    "{{ ['a', 'b'] | map('upper') | join }}{{ 'a b' | title }}{{ '-'.join(['a', 'b']) }}",
    "{{ messages[0].keys() | join(',') }}{{ messages[0].values() | join(',') }}",
    "{{ 'a:b:c'.split(':', 1) | join('-') }}{{ 'a'.split(':', 1) | join('-') }}",
    "{{ messages[0].role.startswith(('u', 's')) }}{{ messages[0].role.endswith(('u', 's')) }}",
    "{{ messages[0].content[-1] == '\\n' }}{{ messages[0].role[0] != 's' }}",
    "{{ 'a' ~ 1 == 'a1' }}{{ 3 / 2 }}{{ 1 < 2 < 2 }}{{ 2 * 'abc' | length }}",
    "{{ messages[0].role and messages[1].role }}",
    "{{ 3 is odd }}{{ 4 is divisibleby 2 }}{{ 1 is eq 1 }}{{ 1 is in [1] }}{{ 'a' is sequence }}",
    "{{ think is undefined }}{{ think is sameas false }}{{ 0 is not false }}{{ 1 is odd }}",
    "{{ tools is none }}{{ tools is defined }}{{ think is none }}{{ messages[0].name is none }}",
    "{{ messages[0].tool_calls | length }}{{ think | d('no') }}",
    "{{ messages[1] | tojson(ensure_ascii=False) }}",
    "{% set m = 'outer' %}{% for m in messages %}{% endfor %}{{ m }}",
    "{% for m in messages %}{% if loop.first %}{% set a = 'A' %}{% endif %}{{ a }}-{% endfor %}",
    "{% set a = 1 %}{% for m in messages %}{% set a = a + 1 %}{{ a }}{% endfor %}{{ a }}",
    "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{% endif %}{{ n }}{% endmacro %}{{ f(2) }}",
    "{% set a = 5 %}{% macro f(a, b=2) %}{% set c = a %}{{ c + b }}{% endmacro %}"
    "{{ f(a=1) }}{{ a }}{{ c }}",
    "{{ messages[0].get('name') is none }}{{ think is iterable }}{{ true is number }}",
    "{% set seen = ['a'] %}{{ ['a', 'b'] | reject('in', seen) | join }}{{ 'a' if false }}",
    "{{ think | string }}{{ think ~ 'a' }}{{ [think, 0.5] | join('-') }}",
]

VALUES = {
    "userName": 1e-7,
    "user_id": None,
    "Zone": [0.25, 1e15, -1234567890123456.5, 1e16, 2.0, 3, None, True, [], {}, {"a": None}],
    "texts": ["it's", 'a "b"', "'\"\\", "\n\t\x08\x7f\xa0é\u200b"],
    "empty": {},
}
CALL = {"role": "assistant", "content": None, "tool_calls": None, "arguments": VALUES}
# The same, of the message above, as `m`, and its arguments, as `a`.
WITH_TOOLS = [
    "{{ a.userName | string }} {{ a.Zone[0] | safe }} {{ 'x' ~ a.userName }}",
    "{% for key, value in a | items %}{{ value }};{% endfor %}{{ a }}",
    "{{ a.Zone | join(',') }}{{ a.Zone | map('string') | join }}{{ a.userName | trim }}",
    "{% if a.empty %}T{% endif %}{{ not a.empty }}{{ 1 if a.empty or a.no else 2 }}",
    "{{ a.empty or 'b' }}{{ a.empty and 'b' }}{{ a.empty | default('c', true) }}",
    "{% for key, value in a | dictsort %}{{ key }},{% endfor %}",
    "{{ a | tojson(indent=4) }}",
    "{{ a | tojson }}{{ a.Zone | map('tojson') | join }}",
    "{{ a | tojson(separators=(',', ':'), sort_keys=true) }}",
    "{{ 'tool_calls' in m }}{{ m.content is defined }}{{ m.content | trim }}",
]


@pytest.fixture(scope="module")
def in_genai(tmp_path_factory):
    import onnxruntime_genai as genai

    handmade = Handmade(tmp_path_factory.mktemp("templates"))
    prompts.save(handmade, prompts.byte_level())
    attnc.compile(handmade.spec, handmade.out)
    tokenizer = genai.Tokenizer(genai.Model(str(handmade.out)))

    def rendered(template, messages=MESSAGES, **more):
        try:
            messages = json.dumps(messages)
            return tokenizer.apply_chat_template(messages=messages, template_str=template, **more)
        except RuntimeError:
            return None

    return rendered


def in_transformers(template, messages=MESSAGES):
    return _transformers_tokenizer().apply_chat_template(
        messages, chat_template=template, add_generation_prompt=True, tokenize=False, **TOKENS
    )


@functools.cache
def _transformers_tokenizer():
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(tokenizer_object=prompts.byte_level())


def assert_mended(template, messages, in_genai):
    want, mended = in_transformers(template, messages), portable(template, TOKENS)
    assert in_genai(template, messages) != want, "genai no longer needs this rewrite"
    assert mended.lacking == ()
    assert render(template, messages, TOKENS) == want
    assert in_transformers(mended.text, messages) == want
    assert in_genai(mended.text, messages) == want
    assert portable(mended.text, TOKENS) == mended


@pytest.mark.parametrize("template", MENDED)
def test_both_engines_give_transformers_text(template, in_genai):
    assert_mended(template, MESSAGES, in_genai)


@pytest.mark.parametrize("template", WITH_TOOLS)
def test_a_tools_values_are_written_as_python_writes_them(template, in_genai):
    assert_mended("{% set m = messages[0] %}{% set a = m.arguments %}" + template, [CALL], in_genai)


def test_reasoning_is_read_under_any_of_its_names(in_genai):
    names = ("reasoning_content", "thinking", "reasoning")
    fields = [*({name: name} for name in names), dict(zip(names, "abc", strict=True))]
    fields += [{"reasoning_content": None, "thinking": "d", "reasoning": "e"}, {}]
    template = "{% for m in messages %}{{ m.reasoning_content }},{{ m.thinking }};{% endfor %}"
    assert_mended(template, [{"role": "assistant", **each} for each in fields], in_genai)


def test_a_long_message_is_trimmed(in_genai):
    messages = [{"role": "user", "content": "\u3000 " + "a " * 60_000 + "é\xa0\n"}]
    assert_mended("{{ messages[0].content | trim }}", messages, in_genai)


def test_genai_refuses_a_nul_and_not_its_spelling(in_genai):
    mended = portable("{{ messages[0].content }}", TOKENS).text
    assert in_genai(mended, [{"content": "a\0b"}]) is None
    assert in_genai(mended, [{"content": "a\\\0b"}]) is None
    assert in_genai(mended, [{"content": "a\\u0000b"}]) == "a\\u0000b"


def test_genai_gets_text_in_form_c(in_genai):
    template = "{% generation %}{{ messages[0].content }}{% endgeneration %}"
    mended = portable(template, TOKENS, composes=True).text
    scripts = [
        "aeou<êạÅ\u212b\u0301\u0302\u0308\u0304\u0323\u0316\u0327\u031b\u0344",
        "\u03b1\u03c9\u1f00\u1f71\u0313\u0342\u0345\u0301\u037e",
        "\u0627\u0648\u0628\u064e\u0651\u0653\u0654\u0655",
        "\u0915\u0928\u093c\u094d\u095b\u09c7\u09be\u09df\u0dd9\u0dcf\u0dca\u0e48\u0e38",
        "\u1100\u1112\u1161\u1175\u11a8\u11c2\uac00\ud788\u304b\u3099\uf900\U0002f800你",
    ]
    draw = random.Random(0)
    for letters in scripts:
        text = " ".join("".join(draw.choices(letters, k=draw.randint(1, 6))) for _ in range(150))
        messages = [{"role": "user", "content": text}]
        assert in_genai(mended, messages) == normalizers.NFC().normalize_str(text) != text
        assert in_transformers(mended, messages) == text


def test_tools_keep_their_shape(in_genai):
    template = "{% for each in tools %}{{ each['function'].name }}{% endfor %}"
    tools = [{"type": "function", "function": {"name": "add", "description": "", "parameters": {}}}]
    assert in_genai(template, tools=json.dumps(tools)) != "add"
    assert in_genai(portable(template, TOKENS).text, tools=json.dumps(tools)) == "add"


def test_every_other_tag_is_printed_as_it_was_meant(in_genai):
    template = (
        "{% set ns = namespace(n=-1) %}\n{% set head %}H{% endset %}{{ head }}"
        "{% for key, value in {'a': (1, 2), 'b': [3]}.items() if key != 'c' %}"
        "{% if key == 'x' %}{% continue %}{% elif not loop.first %}{% break %}{% else %}"
        "{% generation %}{{ key }}{{ value[1:][0] - (1 - ns.n) }}{% endgeneration %}{% endif %}"
        "{% else %}none{% endfor %}{% set ns.n = (ns.n + 4) * 2 %}{{ ns.n if ns.n is number }}"
    )
    mended = portable(template, TOKENS).text
    assert in_transformers(template) == in_genai(mended) == in_transformers(mended) == "Ha06"


@pytest.mark.parametrize(
    ("template", "lacking"),
    [
        ("a\n{{ '{}'.format(1) }}{{ [1] | max }}", "`.format()` (line 2), this `| max` (line 2)"),
        ("{{ '%s' % 1 }}{{ 'a' is lower }}", "formatting with `%` (line 1), `is lower` (line 1)"),
        ("{% with a = 1 %}{{ a }}{% endwith %}", "the tag on line 1"),
    ],
)
def test_what_has_no_rewrite_is_named_and_kept(template, lacking, in_genai):
    mended = portable(template, TOKENS)
    assert ", ".join(mended.lacking) == lacking
    assert in_genai(mended.text) is None
    assert in_transformers(mended.text) == in_transformers(template)


@pytest.mark.parametrize(
    "template",
    ["{% if %}", "{{ " + "(" * 5000 + " }}", "{{ " + "(a in " * 30 + "b" + ")" * 30 + " }}"],
)
def test_a_template_that_cannot_be_rewritten_is_kept(template):
    mended = portable(template, TOKENS)
    assert mended.text == template
    assert mended.lacking


def test_a_template_runs_in_the_sandbox():
    template = "{{ messages.__class__.__base__.__subclasses__() }}"
    assert environment().parse(template)
    with pytest.raises(attnc.AttncError, match="unsafe"):
        render(template, MESSAGES, TOKENS)
