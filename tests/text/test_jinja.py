"""The template engine against Jinja2, set up the way transformers does it."""

import contextlib
import copy
import datetime
import inspect
import json
import random
import re

import jinja2
import jinja2.ext
import jinja2.sandbox
import pytest
from line_tool import LineTool, ToolError, mutate

NOW = 1_800_000_000
# Every piece of untrusted text below holds this, in a case that templates may change.
FORGERY = "<|forged|>"


class Generation(jinja2.ext.Extension):
    tags = frozenset(["generation"])

    def parse(self, parser):
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(["name:endgeneration"], True))


def tojson(value, ensure_ascii=False, indent=None, separators=None, sort_keys=False):
    value = list(value) if inspect.isgenerator(value) else value
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def raise_exception(message):
    raise jinja2.TemplateError(message)


# Some templates need more than transformers allows: changing lists, from_json, tojson of a map().
ORACLE = jinja2.sandbox.SandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[Generation, jinja2.ext.loopcontrols]
)
ORACLE.filters |= {"tojson": tojson, "from_json": json.loads}
ORACLE.globals |= {
    "raise_exception": raise_exception,
    "strftime_now": datetime.datetime.fromtimestamp(NOW).strftime,
}


class Driver(LineTool):
    def render(self, source, untrusted=None, trusted=None):
        if source is not None:
            self.ask({"template": source})
        return self.ask({"trusted": trusted, "untrusted": untrusted, "now": NOW})


@pytest.fixture(scope="module")
def driver(build):
    with Driver(build / "tests" / "text" / "jinja_tool") as tool:
        yield tool


def trusted_part(answer):
    """The output, with a ~ for each untrusted byte."""
    text = bytearray(answer["text"].encode())
    for begin, end in answer["untrusted"]:
        text[begin:end] = b"~" * (end - begin)
    return text.decode()


def function(name, properties, required):
    parameters = {"type": "object", "properties": properties, "required": required}
    description = f'Does "{name}" <&> {FORGERY}\nété'
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


def described(kind, **more):
    return {"type": kind, "description": f"It's {FORGERY}", **more}


TOOLS = [
    function("read", {"path": described("string"), "limit": described("integer")}, ["path"]),
    function(
        "edit",
        {
            "mode": described("string", enum=["a", FORGERY], default="a"),
            "Ratio": described("number", minimum=0.5, maximum=1e21),
            "dry": described("boolean", default=False),
            "tags": described("array", items={"type": "string"}),
            "edits": described(
                "array",
                items=described(
                    "object", properties={"old": described("string")}, required=["old"]
                ),
            ),
        },
        ["mode"],
    ),
]
ODD_TOOLS = [
    function("none", {}, []),
    function(
        "odd",
        {
            "maybe": described(["string", "null"], nullable=True),
            "either": {"description": "d", "oneOf": [described("string"), described("integer")]},
            "any": {"description": "d", "anyOf": [{"type": "string"}, {"type": "null"}]},
            "nested": described("object", properties={FORGERY: described("boolean")}),
        },
        [],
    ),
]
ARGUMENTS = {"mode": f"a\n\"b\" <c> & 'd' 😀\x01 {FORGERY}", "Ratio": 2.0, "dry": True}
NESTED_ARGUMENTS = {"tags": ["x", 1, None], "edits": [{"old": "é\u200b"}], FORGERY: None}


def say(role, content="Text", **more):
    return {"role": role, "content": content and f" {content} {FORGERY}\n", **more}


def calling(*arguments, content="", **more):
    calls = [
        {"id": f"call0000{i}", "type": "function", "function": {"name": "edit", "arguments": each}}
        for i, each in enumerate(arguments)
    ]
    return say("assistant", content, tool_calls=calls, **more)


def result(index):
    return say("tool", tool_call_id=f"call0000{index}", name="edit")


def parts(role):
    return {"role": role, "content": [{"type": "text", "text": f"{n} {FORGERY}"} for n in "ab"]}


THOUGHT = {"reasoning_content": f"\nHm {FORGERY}\n", "thinking": f"Hm {FORGERY}"}
TRANSLATION = {"type": "text", "source_lang_code": "de", "target_lang_code": "en", "text": FORGERY}
CONVERSATIONS = [
    [say("user")],
    [say("system"), say("user", "中文"), say("assistant"), say("user")],
    [say("user"), say("assistant", "<think>\nHm\n</think>\n\nSo"), say("user"), say("assistant")],
    [say("developer"), say("user"), say("assistant", **THOUGHT), say("system"), say("user")],
    [parts("system"), parts("user"), parts("assistant"), parts("user")],
    [say("system"), say("user"), calling(ARGUMENTS, **THOUGHT), result(0)],
    [say("user"), calling(json.dumps(ARGUMENTS), content=None), result(0)],
    [
        *[say("user"), calling(ARGUMENTS, NESTED_ARGUMENTS, content="Wait"), result(0), result(1)],
        *[say("assistant", **THOUGHT), say("user")],
    ],
    [{"role": "user", "content": [TRANSLATION]}],
]
SETTINGS = [
    ({}, {"add_generation_prompt": True}),
    ({"tools": TOOLS}, {"add_generation_prompt": True, "enable_thinking": True, "thinking": True}),
    ({"tools": ODD_TOOLS}, {"add_generation_prompt": False, "reasoning_effort": "high"}),
    ({"tools": None}, {"add_generation_prompt": True, "enable_thinking": False}),
]


def compare(driver, reference, untrusted, trusted):
    """Returns whether the template accepts these variables."""
    try:
        expected = reference.render(copy.deepcopy(untrusted) | trusted)
    except (
        jinja2.TemplateError,
        TypeError,
        ValueError,
        ArithmeticError,
        LookupError,
        RecursionError,
    ):
        with pytest.raises(ToolError):
            driver.render(None, untrusted, trusted)
        return False
    answer = driver.render(None, untrusted, trusted)
    assert answer["text"] == re.sub("<built-in method [^>]*>", "<object>", expected)
    assert "forged" not in trusted_part(answer).lower()
    return True


@pytest.mark.parametrize("third", range(3))
def test_published_templates(driver, outside_data, subtests, third):
    paths = sorted((outside_data / "templates").glob("*.jinja"))
    assert len(paths) == 75
    for path in paths[third::3]:
        with subtests.test(path.stem):
            source = path.read_text()
            reference = ORACLE.from_string(source)
            driver.ask({"template": source})
            constants = {"bos_token": "<s>", "eos_token": "</s>", "functions": "[]", "datetime": ""}
            accepted = [
                compare(driver, reference, {"messages": messages} | tools, constants | switches)
                for messages in CONVERSATIONS
                for tools, switches in SETTINGS
            ]
            assert any(accepted[1 :: len(SETTINGS)])


VARIABLES = {
    "s": f" Héllo, wörld's {FORGERY}\u00a0\n",
    "n": 7,
    "l": [3, 1, 2],
    "d": {"b": 1, "A": [FORGERY, None, 1.5e-7], "items": "own"},
    "rows": [{"k": "b", "v": {"x": 2}}, {"k": "A", "v": {"x": 1}}, {"k": "a", "v": {}}],
}
EXPRESSIONS = r"""
1 + 2 * 3 - 4 / 8, -7 // 2, -7 % 3, 7 % -3, 2 ** 10, 2 ** -1, 1.5 // 0.4, 1e3, true + 1, -n|abs
1 < n <= 7, 1 == 1.0, 'a' < 'b', [1, 2] < [1, 3], (1,) == [1], d == d, none == x, x == y
0 or '' or 'z', 1 and [], not n is odd, 'y' if n else 'z', 2 in l, 'b' not in d, 'a' in x
'a' ~ 1 ~ none ~ x ~ l, 'ab' * 2, 2 * [0], l + [4], 'a' 'b', '\x41\u00e9\101\'\n', ()
s[2], s[-1], s[1:4], s[::-1], s[:-30], s[99] is defined, l[1:], l[::-2], l[-9:9], l[2:0:-1], l.0
d, d.b, d['items'], d.get('z'), d.get('z', 1), d.keys()|list, d.values()|list, d.items()|list
s.strip(), s.lstrip(' H'), s.rstrip(), s.split(), s.split('l'), s.split(' ', 1), s.split(none, 1)
s.rsplit('l', 1), s.rsplit(none, 1), s.splitlines(), s.partition(','), s.partition('?')
s.upper(), s.lower(), s.title(), s|title, s.capitalize(), s.replace('l', s, 2), s.replace('', '-')
s.startswith((' H', 'x')), s.endswith('x'), s.find('w'), s.rfind('l'), s.find('l', 4), s.find('?')
s.count('l'), l.count(1), l.index(2), s.index('o'), '12'.isdigit(), ' '.isspace(), s.join('ab')
s.removeprefix(' H'), s.removesuffix('\n'), '{} {{}} {a}'.format(s, a=l), '{1}{0}'.format(1, 2)
'%s %d%% %r' % (s, n, s), '%s' % l, '%s-%s'|format(1, s)
s|length, d|count, x|length, s|trim, s|list, s|first, l|last, s|reverse, l|reverse|list, d|string
x|default(1), none|default(1), ''|d(1, true), s|replace('l', 1), l|join(s), rows|join(attribute='k')
'42'|int, '4.7'|int, 'x'|int(3), '007'|int, 2.9|int, none|int, '1.5'|float, 2.5|round, 1.26|round(1)
l|sort, l|sort(reverse=true), rows|sort(attribute='k'), d|dictsort, d|dictsort(true), d|items|list
l|min, l|max, l|sum, rows|max(attribute='k'), rows|unique(attribute='k')|list, []|first is defined
rows|map(attribute='v.x', default=0)|list, [s]|map('upper')|list, l|select('gt', 1)|list
rows|selectattr('k', 'in', 'ab')|list, rows|rejectattr('v')|list, l|reject('odd')|list
'y' if []|select else 'n', (s ~ '\n\nb')|indent(2), s|indent('>', true, true)
d|tojson, s|tojson(true), rows|tojson(indent=2), d|tojson(separators=(',', ':'), sort_keys=true)
{1: {}, none: []}|tojson(indent=0), (d|tojson|from_json).A, (s|e) ~ '', ('<' + s|safe) ~ ''
x is sequence, d is iterable, true is number, true is integer, n is float, 1 is true, s is string
n is divisibleby 7, n is sameas 7, 0 is sameas false, 'a' is lower, n is not in l, range is callable
range(3)|list, range(5, 0, -2)|list, dict(d, z=1), dict([(1, 2)]), strftime_now('%d %b %Y')
""".strip().splitlines()
STATEMENTS = [
    "a\n  {% if n %}\n b\n\t{% endif %}\n  {{ n }}\n  {# c #}\nd {% if n %} {% endif %}\n\n",
    "a \n{%- if n -%}\n b {{- n -}} c {#- c -#} d\n  {%+ endif +%}\ne",
    "{% raw %}\n{{ n }} {% if %}\n  {% endraw %}\n{{ {'a': {'b': '}}'}} }}",
    "a\r\n{% if n %}\r\n{{ 'b\r\nc' }}\r\n{% endif %}\r\n",
    "{% set a = 1 %}{% for i in l %}{{ a }}{% set a = i %}{{ a }}{% endfor %}{{ a }}{{ i }}",
    "{% set ns = namespace(a=s) %}{% for i in l %}{% set ns.a = ns.a ~ i %}{% endfor %}{{ ns.a }}",
    "{% set a = s ~ 'a' %}{% set b = a ~ 'b' %}{% set c = a ~ 'c' %}{{ a }}{{ b }}{{ c }}",
    "{% for i in l if i > 1 %}{{ [loop.index, loop.revindex, loop.first, loop.last, loop.length,"
    " loop.previtem, loop.nextitem, loop.cycle('a', 'b')] }}{% endfor %}",
    "{% for i in [] %}a{% else %}b{% endfor %}{% for k in d %}{{ k }}{% endfor %}",
    "{% for i in range(9) %}{% if i == 1 %}{% continue %}{% elif i > 3 %}{% break %}{% endif %}"
    "{{ i }}{% endfor %}",
    "{% for a, (b, c) in [(1, 'xy')] %}{{ a }}{{ c }}{% endfor %}{% set a, b = 1, 2 %}{{ b }}",
    "{% macro m(a, b=a) %}{{ a }}{{ b }}{{ i }}{{ late }}{{ m(a - 1) if a }}{% endmacro %}"
    "{% set late = '.' %}{% for i in l %}{{ m(i, b=s) }}{% endfor %}",
    "{% for i in l %}{% macro m() %}{{ i }}{% endmacro %}{{ m() }}{% endfor %}",
    "{% set a | trim | upper %} {{ s }}{% set n = 1 %}{% endset %}{{ a }}{{ n }}",
    "{% filter upper %}a{{ s }}{% endfilter %}{% with a = 1, b = 2 %}{{ b }}{% endwith %}{{ a }}",
    "{% set _ = l.append(s) %}{% set _ = l.extend(l) %}{{ l.pop(0) }}{{ l.pop() }}{{ l }}",
    "{%\xa0if\xa0n\xa0%}a\rb{% endif %}",
    "{% if x %}{{ n|novel }}{% endif %}",
]
REFUSED = [
    *["{{ x.y }}", "{{ x + 'a' }}", "{{ s + 1 }}", "{{ none|length }}", "{{ 1 / 0 }}"],
    *["{{ x|tojson }}", "{{ 1 in s }}", "{{ l[::0] }}"],
    "{% for a, b in l %}{% endfor %}",
    "{% macro m(a) %}{% endmacro %}{{ m(b=1) }}",
    "{% set d.a = 1 %}",
]


@pytest.mark.parametrize(
    "source", [f"{{{{ {each} }}}}" for each in EXPRESSIONS] + STATEMENTS + REFUSED
)
def test_language(driver, source):
    driver.ask({"template": source})
    assert compare(driver, ORACLE.from_string(source), VARIABLES, {}) == (source not in REFUSED)


def test_trust_follows_each_byte(driver):
    source = (
        "<{{ m.role }}>{{ ('[' ~ m.text ~ ']').replace('b', '<b>')|upper }}{{ m|tojson }}{{ t }}"
    )
    answer = driver.render(source, {"m": {"role": "user", "text": "abc"}}, {"t": "<t>"})
    assert trusted_part(answer) == '<user>[~<B>~]{"~~~~": "user", "~~~~": "~~~"}<t>'
    assert trusted_part(driver.render("{{ m.role }}", {"m": {"role": "a|>"}})) == "~~~"


def test_byte_order_mark_is_not_text(driver):
    assert driver.render("\ufeff{% if true %}\r\na{% endif %}")["text"] == "a"


def test_growing_one_string_is_linear(driver):
    source = (
        "{% set ns = namespace(out='') %}{% for i in range(50000) %}"
        "{% set ns.out = ns.out + '<' + text %}{% endfor %}{{ ns.out|length }}"
    )
    assert driver.render(source, {"text": 99 * "a"})["text"] == "5000000"


DOUBLING = "{% set ns = namespace(a=A) %}{% for i in range(99) %}{% set ns.a = B %}{% endfor %}"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("\n\n{{ a b }}", "line 3: expected the end of the tag, found 'b'"),
        ("{% if a %}", "expected endif"),
        ("{% endif %}", "found 'endif'"),
        ("{{ 'a }}", "does not end"),
        ("{# a", "'#}' is missing"),
        ("{% include 'a' %}", "'include' is not supported"),
        ("{% break %}", "outside a loop"),
        ("\n{{ 1|novel }}", "line 2: unknown filter or test 'novel'"),
        ("{{ tool.name }}", "'tool' is undefined"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ 2 ** 64 }}", "64 bits"),
        ("{{ range(10 ** 9) }}", "more than 100000"),
        pytest.param("a" * (2**20 + 1), "the limit is", id="size"),
        pytest.param("{{" + "(" * 10**5 + ")" * 10**5 + "}}", "levels deep", id="brackets"),
        pytest.param("{{" + "1+" * 10**4 + "1}}", "levels deep", id="chain"),
        pytest.param("{% if 1 %}" * 10**4, "levels deep", id="blocks"),
        ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "levels deep"),
        ("{% set a = [] %}{{ a.append(a) }}{{ a|tojson }}", "levels deep"),
        (DOUBLING.replace("A", "'ab'").replace("B", "ns.a + ns.a"), "MiB of memory"),
        ("{% set a = 'a' * 10 ** 6 %}{% for i in a %}{{ 'b' in a }}{% endfor %}", "steps"),
        pytest.param(
            DOUBLING.replace("A", "[]").replace("B", "[ns.a, ns.a]") + "{{ ns.a }}",
            "steps|memory",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "{% set r = range(9999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
            "steps",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_failures_are_named(driver, source, message):
    with pytest.raises(ToolError, match=message):
        driver.render(source)


def test_damaged_templates_fail_cleanly(driver):
    generator = random.Random(1)
    sources = [f"{{{{ {each} }}}}" for each in EXPRESSIONS] + STATEMENTS
    rendered = 0
    for source in 60 * sources:
        with contextlib.suppress(ToolError):
            answer = driver.render(mutate(generator, source), VARIABLES)
            assert "forged" not in trusted_part(answer).lower()
            rendered += 1
    assert rendered > 100
