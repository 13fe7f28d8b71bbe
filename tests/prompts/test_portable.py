"""A rewritten template gives the original's text, both in Jinja and in genai's own engine."""

import json

import pytest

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
]


@pytest.fixture(scope="module")
def in_genai(tmp_path_factory):
    import onnxruntime_genai as genai

    handmade = Handmade(tmp_path_factory.mktemp("templates"))
    prompts.save(handmade, prompts.byte_level())
    attnc.compile(handmade.spec, handmade.out)
    tokenizer = genai.Tokenizer(genai.Model(str(handmade.out)))

    def rendered(template, **more):
        try:
            messages = json.dumps(MESSAGES)
            return tokenizer.apply_chat_template(messages=messages, template_str=template, **more)
        except RuntimeError:
            return None

    return rendered


def in_transformers(template, **more):
    from transformers.utils.chat_template_utils import render_jinja_template

    given = {"chat_template": template, "add_generation_prompt": True, **TOKENS, **more}
    return render_jinja_template([MESSAGES], **given)[0][0]


@pytest.mark.parametrize("template", MENDED)
def test_both_engines_give_transformers_text(template, in_genai):
    want, mended = in_transformers(template), portable(template, TOKENS)
    assert in_genai(template) != want, "genai no longer needs this rewrite"
    assert mended.lacking == ()
    assert render(template, MESSAGES, TOKENS) == want
    assert in_transformers(mended.text) == in_genai(mended.text) == want
    assert portable(mended.text, TOKENS) == mended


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


def test_a_template_that_genai_reads_rightly_is_left_alone():
    assert portable(prompts.PLAIN, TOKENS).text == prompts.PLAIN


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
