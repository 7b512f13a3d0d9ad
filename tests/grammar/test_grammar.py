"""GBNF against a plain recognizer, and JSON Schema against the `jsonschema` package."""

import contextlib
import itertools
import json
import random
import re

import gguf
import jsonschema
import pytest
from line_tool import LineTool, ToolError, mutate

END, CONTROL = "<|im_end|>", "<|call_begin|>"
WORDS = ['{"', '":', '",', '"}', '", "', "true", "null", "00", "é", "中", "😀", "\\u", "ab", "ab"]
PIECES = [*(bytes([byte]) for byte in range(256)), *(w.encode() for w in [*WORDS, END, CONTROL])]


class Driver(LineTool):
    def match(self, *texts):
        encoded = [text if isinstance(text, bytes) else text.encode() for text in texts]
        return self.ask({"match": [data.decode("latin-1") for data in encoded]})["matches"]

    def accepts(self, *texts):
        return [verdict in ("whole", "finished") for verdict in self.match(*texts)]

    def allowed(self, text):
        return [PIECES[token] for token in self.ask({"mask": text})["allowed"]]

    def walks(self, count):
        answers = [self.ask({"walk": seed}) for seed in range(count)]
        texts = [answer["text"].encode("latin-1").decode() for answer in answers if answer["ended"]]
        assert len(texts) > count / 2
        return texts


@pytest.fixture(scope="module")
def driver(build, tmp_path_factory):
    path = tmp_path_factory.mktemp("grammar") / "vocabulary.gguf"
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("llama")
    writer.add_token_list([*(f"<0x{byte:02X}>" for byte in range(256)), *WORDS, END, CONTROL])
    kinds = gguf.TokenType
    writer.add_token_types(256 * [kinds.BYTE] + len(WORDS) * [kinds.NORMAL] + 2 * [kinds.CONTROL])
    writer.add_eos_token_id(PIECES.index(END.encode()))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    with Driver(build / "tests" / "grammar" / "grammar_tool") as tool:
        tool.ask({"vocabulary": str(path)})
        yield tool


# ---- GBNF ----

RULES, LONGEST = ["root", "x", "y"], 6
ALL_TEXTS = ["".join(t) for n in range(LONGEST + 1) for t in itertools.product("ab", repeat=n)]


def concatenate(left, right):
    return {a + b for a in left for b in right if len(a + b) <= LONGEST}


def random_expression(generator, depth):
    """Returns GBNF, and a function from the rules' short texts to those of the expression."""
    kind = generator.randrange(5 if depth else 2)
    if kind == 0:
        text = generator.choice(["", "a", "b", "ab"])
        return f'"{text}"', lambda _: {text}
    if kind == 1:
        name = generator.choice(RULES)
        return name, lambda rules: rules[name]
    (a, left), (b, right) = (random_expression(generator, depth - 1) for _ in range(2))
    if kind == 2:
        return f"({a} | {b})", lambda rules: left(rules) | right(rules)
    if kind == 3:
        return f"({a} {b})", lambda rules: concatenate(left(rules), right(rules))
    suffixes = {
        "*": (0, 9),
        "+": (1, 9),
        "?": (0, 1),
        "{2}": (2, 2),
        "{0,2}": (0, 2),
        "{2,}": (2, 9),
    }
    suffix, (least, most) = generator.choice(list(suffixes.items()))

    def repeated(rules):
        powers = itertools.accumulate(most * [left(rules)], concatenate, initial={""})
        return set().union(*list(powers)[least:])

    return a + suffix, repeated


def test_random_grammars_have_their_language(driver):
    """Left recursion, empty rules and ambiguity all arise here."""
    generator = random.Random(1)
    for _ in range(150):
        bodies = {name: random_expression(generator, 3) for name in RULES}
        texts, previous = dict.fromkeys(RULES, frozenset()), None
        while texts != previous:
            texts, previous = {name: body[1](texts) for name, body in bodies.items()}, texts
        gbnf = "".join(f"{name} ::= {body[0]}\n" for name, body in bodies.items())
        try:
            driver.ask({"gbnf": gbnf})
        except ToolError as error:
            assert "no text" in str(error) and not texts["root"], gbnf
            continue
        assert driver.accepts(*ALL_TEXTS) == [text in texts["root"] for text in ALL_TEXTS], gbnf


def test_classes_cover_exactly_their_characters(driver):
    edges = [0, 0x7F, 0x80, 0x7FF, 0x800, 0xFFF, 0xD7FF, 0xE000, 0xFFFF, 0x10000, 0x3FFFF, 0x10FFFF]
    generator = random.Random(2)
    points = {p + d for p in edges + generator.sample(range(0x30000), 40) for d in (-1, 0, 1)}
    points = sorted(p for p in points if 0 <= p <= 0x10FFFF and not 0xD800 <= p <= 0xDFFF)
    for negated in 30 * ["", "^"]:
        low, high = sorted(generator.sample(points, 2))
        driver.ask({"gbnf": f"root ::= [{negated}\\U{low:08x}-\\U{high:08x}]"})
        expected = [(low <= point <= high) != bool(negated) for point in points]
        assert driver.accepts(*map(chr, points)) == expected
    driver.ask({"gbnf": "root ::= ."})
    assert set(driver.match(b"\x80", b"\xc0", b"\xed\xa0", b"\xf4\x90", b"\xe0\x80")) == {"refused"}


def test_notation(driver):
    source = '\ufeff# A list\rroot ::= item_1 ("," # more\r\n item_1){1, 2}\r\n | <a>\r\n'
    driver.ask({"gbnf": source + 'item_1 ::= [a\\]-] | "\\x41\\n\\"é"'})
    verdicts = driver.match("a", "a,]", 'a,-,A\n"é', "<a>", "b")
    assert verdicts == ["begun", "whole", "finished", "finished", "refused"]


@pytest.mark.parametrize(
    ("gbnf", "text"),
    [
        ('root ::= "[" root "]" | "[" root ")" | ""', 2000 * "[" + 1000 * "])"),
        ('root ::= root "+" "1" | "1"', "1" + 50000 * "+1"),
        ('root ::= "a" root | ""', 100000 * "a"),
        ("root ::= word*\nword ::= [a-z]+", 100000 * "a"),
        ('root ::= root root | "a"', 150 * "a"),
        ('root ::= ("a"{0,1000}){1000000}', 300 * "a"),
    ],
    ids=["nested", "left", "right", "words", "cubic", "counted"],
)
def test_recursion_and_ambiguity_do_not_blow_up(driver, gbnf, text):
    driver.ask({"gbnf": gbnf})
    assert driver.accepts(text, text + "!") == [True, False]


def test_work_is_bounded(driver):
    driver.ask({"gbnf": 'root ::= root root | "a"'})
    with pytest.raises(ToolError, match="too ambiguous"):
        driver.match(100000 * "a")


def test_special_tokens_match_only_literals(driver):
    driver.ask({"gbnf": f'root ::= "{CONTROL}" [^!]* "!"'})
    assert driver.allowed("") == [b"<", CONTROL.encode()]
    inside = driver.allowed(CONTROL)
    assert inside.count(b"ab") == 2
    assert END.encode() not in inside and CONTROL.encode() not in inside
    assert driver.allowed(CONTROL + "!") == [END.encode()]
    driver.ask({"gbnf": f'root ::= "a{END}" | "b{END}c"'})
    assert (driver.allowed("a"), driver.allowed("b")) == ([b"<", END.encode()], [b"<"])


@pytest.mark.parametrize(
    ("gbnf", "message"),
    [
        ("", "no rule defines 'root'"),
        ('root ::= "a"\n\n  other', "line 3: no rule defines 'other'"),
        ('root ::= "a"\nroot ::= "b"', "line 2: a second definition of 'root'"),
        ('root ::= "a\n\n', "line 1: nothing closes '\"'"),
        ("root ::= ([a]", r"nothing closes '\('"),
        ('root ::= "a")', r"found '\)'"),
        ('root = "a"', "expected a name and ::="),
        ("root ::= [z-a]", "runs backward"),
        ('root ::= "a"{3,2}', "runs backward"),
        ('root ::= "\\q"', "broken escape"),
        ("root ::= <[1]>", "not supported"),
        ('root ::= "a" root', "no text can satisfy"),
        pytest.param("root ::= " + 10**5 * "(", "too deep", id="deep"),
        pytest.param("root ::= " + 10**5 * ".", "too large", id="large"),
    ],
)
def test_faults_are_named(driver, gbnf, message):
    with pytest.raises(ToolError, match=message):
        driver.ask({"gbnf": gbnf})


# ---- JSON Schema ----


def typed(kind, **keywords):
    return {"type": kind, **keywords}


def record(required="", **properties):
    return typed("object", properties=properties, required=list(required))


INTEGER, STRING = typed("integer"), typed("string")
TREE = record("v", v=INTEGER, kids=typed("array", items={"$ref": "#"}, maxItems=2))
# A schema, and values that it must let a model write.
SCHEMAS = [
    (True, [None, [1.5e-7, {"a": ["\n😀"]}]]),
    (typed("object"), [{}, {"a": {}, "b": [True]}]),
    (typed(["string", "null"], minLength=2, maxLength=3), [None, 'é"', "😀\\\x01"]),
    ({"enum": ["a", 'b"', 3, None, {"k": [1]}, "long"], "maxLength": 2}, ['b"', 3, None]),
    (typed("integer", enum=[1, "a", 2.5, 9], maximum=5), [1]),
    (record("b", a=STRING, b=INTEGER, c={"const": "x"}, d=False), [{"b": 1}, {"a": "", "b": 1}]),
    (record(a=INTEGER, ab=INTEGER) | {"additionalProperties": STRING}, [{"a": 1, "abc": "x"}]),
    (record("z", a=INTEGER) | {"maxProperties": 3, "additionalProperties": True}, [{"z": []}]),
    (typed("object", propertyNames={"pattern": "^[a-c]$"}, minProperties=1), [{"a": 1, "c": 2}]),
    (typed("array", items=typed("boolean"), minItems=2, maxItems=4), [[True, False]]),
    (typed("array", prefixItems=[INTEGER, STRING], items=False, minItems=1), [[1], [1, "a"]]),
    (typed("array", prefixItems=[STRING], items=INTEGER, minItems=3), [["a", 1, 2, 3]]),
    (TREE, [{"v": 1, "kids": [{"v": 2, "kids": []}, {"v": 3}]}]),
    (
        {
            "$defs": {"a/b c": {"allOf": [INTEGER]}},
            "$ref": "#/$defs/a~1b%20c/allOf/0",
            "minimum": 5,
        },
        [5, 10**12],
    ),
    (
        {"allOf": [record("a", a=INTEGER), record("b", a={"maximum": 0}, b=STRING)]},
        [{"a": 0, "b": ""}],
    ),
    (
        record(a=INTEGER, b=STRING) | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"b": ""}],
    ),
    (
        {"oneOf": [record("k", k={"const": k}, v=INTEGER) for k in "ab"] + [STRING]},
        [{"k": "b"}, ""],
    ),
    ({"oneOf": [record("a", a=INTEGER), record("b", b=INTEGER)]}, [{"a": 1}, {"b": 1}]),
    (typed("integer", minimum=-10, maximum=30, multipleOf=5), [-10, 0, 25]),
    (typed("number", exclusiveMinimum=0, exclusiveMaximum=1), [0.0001, 0.999]),
    (typed("integer", minimum=-(2**63), maximum=2**63 - 1), [-(2**63), 2**63 - 1]),
    (typed("number", minimum=1e-30, maximum=1.7e308), [0.5, 10**18]),
    (typed("string", pattern=r'^(?:[A-Z]\d{2,3}|"\\|a+?\.)[^a-z]?$'), ["A123", '"\\\n', "aa.é"]),
    (typed("string", pattern="a.c|^x|y$"), ["-a\tc-", "x-", "-y"]),
    (typed("string", pattern=r"^#(\w\w)+;$", minLength=5, maxLength=9), ["#abcd;", "#abcdef;"]),
    (typed("string", format="date"), ["2024-02-29", "1999-12-31"]),
    (typed("string", format="date-time"), ["2024-01-01T23:59:00.5+01:00"]),
    (typed("string", format="uuid"), ["123e4567-e89b-12d3-a456-426614174000"]),
    (typed("string", format="ipv4"), ["10.0.255.1"]),
    (typed("string", format="email"), ["a.b+c@example.org"]),
    (typed("string", format="uri"), ["https://example.org/a%20b?c=d#e"]),
]


def assert_walks_conform(driver, schema, count):
    checker = jsonschema.FormatChecker(["date", "uuid", "ipv4", "email"])
    validator = jsonschema.Draft202012Validator(schema, format_checker=checker)
    for text in driver.walks(count):
        assert validator.is_valid(json.loads(text)), (schema, text)


@pytest.mark.parametrize("relaxed", [False, True])
@pytest.mark.parametrize(("schema", "values"), SCHEMAS)
def test_schemas(driver, schema, values, relaxed):
    dropped = driver.ask({"schema": schema, "relaxed": relaxed})["relaxed"]
    for style in [{"separators": (",", ":")}, {}, {"indent": 2}]:
        texts = [json.dumps(value, ensure_ascii=False, **style) for value in values]
        assert all(driver.accepts(*texts)), texts
    # Relaxed formats are notes, and a walk hardly ever spells a required key among free ones.
    if not relaxed or not (dropped or re.search('"format"|"required": ."', json.dumps(schema))):
        assert_walks_conform(driver, schema, 40)


def random_schema(generator, depth):
    def inner():
        return random_schema(generator, depth - 1)

    def some(**keywords):
        return {name: value for name, value in keywords.items() if generator.random() < 0.5}

    def small():
        return generator.randrange(4)

    def bound():
        return round(generator.uniform(-30, 30), small() - 1)

    makers = [
        lambda: some(enum=[1, 2.5, "a", "bc", None, True], type=["integer", "string", "null"]),
        lambda: typed("string", **some(minLength=small(), maxLength=small(), pattern="^[ab]+$")),
        lambda: typed("integer", **some(exclusiveMinimum=bound(), maximum=bound())),
        lambda: some(type="number", minimum=bound(), exclusiveMaximum=bound()),
        lambda: some(type="array", items=inner(), prefixItems=[inner()], minItems=small()),
        lambda: some(
            type="object",
            properties=some(a=inner(), ab=inner(), c=inner()),
            required=generator.sample(["a", "ab", "c"], small()),
            additionalProperties=generator.choice([False, inner()]),
        ),
        lambda: inner() | {generator.choice(["anyOf", "allOf", "oneOf"]): [inner(), inner()]},
    ]
    return generator.choice(makers[: 7 if depth else 4])()


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 9))]
)
def test_walks_of_random_schemas_conform(driver, seed):
    generator = random.Random(seed)
    compiled = 0
    for _ in range(200):
        schema = random_schema(generator, 3)
        try:
            driver.ask({"schema": schema})
        except ToolError as error:
            assert re.search('no text can|"oneOf"|pattern', str(error)), schema
            continue
        compiled += 1
        assert_walks_conform(driver, schema, 10)
    assert compiled > 140


def test_number_bounds_are_exact(driver):
    generator = random.Random(3)
    for kind, digits in 40 * [("integer", 0), ("number", 2)]:
        scale = 10 ** generator.randrange(5)
        low, high = sorted(round(generator.uniform(-scale, scale), digits) for _ in range(2))
        driver.ask({"schema": typed(kind, minimum=low, maximum=high)})
        near = [edge + step * 10**-digits for edge in (low, high, 0, 10) for step in (-1, 0, 1)]
        far = [generator.uniform(-scale, scale) for _ in range(30)]
        texts = [f"{round(number, digits) + 0:.{digits}f}" for number in near + far]
        assert driver.accepts(*texts) == [low <= float(text) <= high for text in texts], (low, high)
        assert not any(driver.accepts("00", "01", "1.", ".5", "-"))


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"not": STRING}, "not"),
        (record(a={"if": STRING, "then": STRING}), "if"),
        (typed("array", uniqueItems=True), "uniqueItems"),
        (typed("object", patternProperties={"a": STRING}), "patternProperties"),
        (typed("number", multipleOf=0.1), "multipleOf"),
        (typed("string", pattern="(?=a)b"), "pattern"),
        (typed("string", pattern=r"\S", maxLength=65536), "pattern"),
        (typed("text"), "type"),
        ({"$ref": "other.json"}, "$ref"),
        ({"$ref": "#"}, "$ref"),
    ],
)
def test_unsupported_keywords_are_named_or_dropped(driver, schema, keyword):
    with pytest.raises(ToolError, match=re.escape(f'"{keyword}" is not supported')):
        driver.ask({"schema": schema})
    assert driver.ask({"schema": schema, "relaxed": True})["relaxed"] == keyword
    assert driver.walks(3)


def test_overlapping_one_of_is_refused(driver):
    with pytest.raises(ToolError, match="oneOf"):
        driver.ask({"schema": {"oneOf": [INTEGER, typed("number")]}})


def test_relaxed_properties_come_in_any_order(driver):
    driver.ask({"schema": record("ac", a=INTEGER, b=INTEGER, c=INTEGER), "relaxed": True})
    orders = [keys for size in range(5) for keys in itertools.permutations("abcz", size)]
    texts = [json.dumps(dict.fromkeys(keys, 1)) for keys in orders]
    assert driver.accepts(*texts) == [{"a", "c"} <= set(keys) for keys in orders]


def test_schema_composes_with_other_rules(driver):
    driver.ask({"gbnf": 'root ::= "<" value ">"\n', "schema": INTEGER, "name": "value"})
    assert driver.accepts("<12>", "<a>") == [True, False]


def test_long_strings_are_counted(driver):
    driver.ask({"schema": typed("string", maxLength=65536)})
    assert driver.accepts(json.dumps(65536 * "a"), json.dumps(65537 * "a")) == [True, False]


def test_white_space_is_bounded(driver):
    driver.ask({"schema": typed("object")})
    assert driver.match("{\n" + 40 * " ", "{\n" + 41 * " ", "{\n\n") == ["begun", *2 * ["refused"]]


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (record("a", a={"$ref": "#"}), "no text can satisfy"),
        (
            {"allOf": [{"anyOf": [{"minimum": i}, {"maximum": i}, INTEGER]} for i in range(11)]},
            "large",
        ),
    ],
)
def test_impossible_schemas(driver, schema, message):
    with pytest.raises(ToolError, match=message):
        driver.ask({"schema": schema})
    assert "whole schema" in driver.ask({"schema": schema, "relaxed": True})["relaxed"]
    assert driver.accepts('{"a": 1}') == [True]


def test_damaged_input_fails_cleanly_and_leaves_no_dead_end(driver):
    generator = random.Random(4)
    gbnf = 'root ::= (x | "a\\n"){2,3} <b>\nx ::= "(" [^\\x00-"a-é]? root? ")" | "." . # c\n'
    requests = [{"gbnf": mutate(generator, gbnf)} for _ in range(300)]
    for schema, _ in 20 * SCHEMAS:
        with contextlib.suppress(ValueError):
            damaged = json.loads(mutate(generator, json.dumps(schema)))
            requests.append({"schema": damaged, "relaxed": generator.random() < 0.5})
    walked = 0
    for request in requests:
        try:
            driver.ask(request)
        except ToolError:
            assert not request.get("relaxed"), request
            continue
        walked += driver.ask({"walk": 1})["ended"]
    assert walked > 100
