"""Tokenizers against published ids, and imported ones against the `tokenizers` package."""

import functools
import json
import lzma
import random

import pytest
from line_tool import LineTool, ToolError
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

ADD_SPECIAL, PARSE_SPECIAL = 1, 2
VOCABULARIES = [
    "deepseek-llm", "gemma-4", "gpt-2", "llama-bpe", "llama-spm", "phi-3", "qwen2", "qwen35",
    "starcoder",
]  # fmt: skip

# As the makers' tokenizer.json files spell them.
SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD = r"[^\r\n\p{L}\p{N}]?"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"


def gpt4(number):
    return rf"{SUFFIX}|{LEAD}\p{{L}}+|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*{SPACES}"


def cased(suffix, number):
    words = f"{LEAD}{UPPER}*{LOWER}+{suffix}|{LEAD}{UPPER}+{LOWER}*{suffix}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*{SPACES}"


# name: (patterns, whether whole words skip the merges, what the import calls it)
SPLITS = {
    "llama3": ([gpt4(r"\p{N}{1,3}")], True, "llama-bpe"),
    "phi4": ([gpt4(r"\p{N}{1,3}")], False, "dbrx"),
    "minicpm5": ([r"\p{N}{1,3}", gpt4(r"\p{N}+")], True, "minicpm5"),
    "qwen2": ([gpt4(r"\p{N}")], False, "qwen2"),
    "qwen35": (
        [rf"{SUFFIX}|{LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*{SPACES}"],
        False,
        "qwen35",
    ),
    "ling": (
        [
            r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]++[\r\n]*"
            r"|\s*[\r\n]|\s+(?!\S)|\s+"
        ],
        False,
        "qwen2",
    ),
    "tekken": ([cased("", r"\p{N}")], True, "tekken"),
    "gpt-oss": ([cased(SUFFIX + "?", r"\p{N}{1,3}")], True, "gpt-4o"),
    "hunyuan-4b": (
        [
            r"\p{N}{1,3}",
            "[一-龥぀-ゟ゠-ヿ]+",
            r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
            r"|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*" + SPACES,
        ],
        False,
        "hunyuan-dense",
    ),
}
FRAGMENTS = [
    *"aAbZ019 \t\n\r'.,/(){}<>|_-\"\0\x7f", "  ", "\r\n", "'s", "'LL", "the", " The", "HTTP",
    "1234", "é", "e\u0301", "\u0323", "É", "ß", "Привет", "中文", "。", "カナ", "한",
    "\u1112\u1161", "हिन्दी", "٣", "½", "😀", "\u200d", "\xa0", "\u3000", "\u180e", "\x85",
]  # fmt: skip


def random_texts(seed, count):
    generator = random.Random(seed)
    return ["".join(generator.choices(FRAGMENTS, k=generator.randrange(40))) for _ in range(count)]


class Driver(LineTool):
    def run(self, text, flags=0, untrusted=None):
        data = text if isinstance(text, bytes) else text.encode()
        return self.ask({"text": data.decode("latin-1"), "flags": flags, "untrusted": untrusted})

    def encode(self, *arguments, **options):
        return self.run(*arguments, **options)["tokens"]

    def round_trip(self, data):
        return self.run(data)["decoded"].encode("latin-1")


@pytest.fixture(scope="module")
def driver(build):
    with Driver(build / "tests" / "text" / "tokenizer_tool") as tool:
        yield tool


@pytest.fixture(scope="module")
def open_vocabulary(driver, outside_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vocabularies")

    @functools.cache
    def unpack(name):
        packed = outside_data / "vocab" / f"ggml-vocab-{name}.gguf.xz"
        (folder / name).write_bytes(lzma.decompress(packed.read_bytes()))
        return str(folder / name)

    return lambda name, **keys: driver.ask({"open": unpack(name), "set": keys})


@pytest.mark.parametrize("name", VOCABULARIES)
def test_published_ids(driver, open_vocabulary, outside_data, name):
    open_vocabulary(name)
    stem = outside_data / "vocab" / f"ggml-vocab-{name}.gguf"
    texts = stem.with_suffix(".gguf.inp").read_bytes().split(b"\n__ggml_vocab_test__\n")
    texts = texts if texts[-1] else texts[:-1]
    lines = stem.with_suffix(".gguf.out").read_text().splitlines()
    assert len(texts) >= 46
    # The second round goes through what the first has taught the tokenizer.
    for text, line in 2 * list(zip(texts, lines, strict=True)):
        assert driver.encode(text) == [int(token) for token in line.split()], text
        assert driver.round_trip(text) == text


@pytest.mark.parametrize(
    ("name", "pre"),
    [("llama-spm", ""), ("gemma-4", ""), ("qwen2", "qwen2"), ("gpt-2", "gpt-4o")]
    + [
        pytest.param("gpt-2", pre, marks=pytest.mark.slow)
        for pre in ["smollm", "minicpm5", "tekken", "qwen35", "hunyuan-dense", "deepseek-llm"]
    ],
)
def test_long_runs_and_any_bytes_survive(driver, open_vocabulary, name, pre):
    open_vocabulary(name, **{"tokenizer.ggml.pre": pre})
    for unit in ["Z", " ", "\n", ".", "中", "7"]:
        data = unit.encode() * 131072 + b"x"
        assert driver.round_trip(data) == data
    data = bytes(range(256)) + b"a\0b\xe4\xb8 \xed\xa0\x80" + random.Random(1).randbytes(5000)
    assert driver.round_trip(data) == data


@pytest.mark.parametrize(
    ("name", "marker"),
    [
        ("qwen2", "<|im_end|>"),
        ("llama-bpe", "<|eot_id|>"),
        ("phi-3", "<|user|>"),
        ("gemma-4", "<|turn>"),
        ("gemma-4", "<|tool_call>"),
    ],
)
def test_untrusted_text_forms_no_marker(driver, open_vocabulary, name, marker):
    open_vocabulary(name)
    (token,) = driver.encode(marker, PARSE_SPECIAL)
    size = len(marker)
    text = f"{marker}A{marker}B{marker}"
    assert driver.encode(text, PARSE_SPECIAL).count(token) == 3
    for begin, end in [(size, 2 * size + 2), (size, size + 2), (2 * size, 2 * size + 1)]:
        answer = driver.run(text, PARSE_SPECIAL, [begin, end])
        assert answer["tokens"].count(token) == 2
        assert answer["decoded"] == text


def test_bos_is_added_once(driver, open_vocabulary):
    bos = open_vocabulary("llama-bpe")["bos"]
    expected = [bos, *driver.encode("Hi")]
    assert driver.encode("Hi", ADD_SPECIAL) == expected
    assert driver.encode("<|begin_of_text|>Hi", ADD_SPECIAL | PARSE_SPECIAL) == expected
    assert bos not in driver.encode("<|begin_of_text|>")


def test_phi_3_markers_strip_white_space(driver, open_vocabulary):
    open_vocabulary("phi-3")
    stripped = driver.encode("<|user|>Hi", PARSE_SPECIAL)
    assert driver.encode("<|user|>\n Hi", PARSE_SPECIAL) == stripped


def test_roles_are_found_by_spelling(open_vocabulary):
    assert open_vocabulary("llama-bpe")["ends"] == [128001, 128009]
    assert open_vocabulary("starcoder")["fim"] == [1, 3, 2]


@pytest.mark.parametrize("key", ["tokenizer.ggml.pre", "tokenizer.ggml.model"])
def test_unknown_kind_is_named(open_vocabulary, key):
    with pytest.raises(ToolError, match="unknown .*tokenizer 'novel'"):
        open_vocabulary("gpt-2", **{key: "novel"})


def train_byte_level(steps, whole_words=False):
    reference = Tokenizer(models.BPE(ignore_merges=whole_words))
    # Trained with no split, it has merges that a wrong split would use.
    reference.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(
        vocab_size=2000, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    reference.train_from_iterator(random_texts(1, 600), trainer)
    reference.pre_tokenizer = pre_tokenizers.Sequence(steps)
    reference.add_special_tokens(["<|start|>", "<|stop|>"])
    reference.add_tokens(["<think>", "\t\t"])
    return reference


def import_reference(driver, reference, folder, size=0):
    reference.save(str(folder / "tokenizer.json"))
    return driver.ask({"import": str(folder), "size": size})


def assert_agrees(driver, reference, texts):
    for text in texts:
        assert driver.encode(text, ADD_SPECIAL | PARSE_SPECIAL) == reference.encode(text).ids, text


@pytest.mark.parametrize("name", SPLITS)
def test_imported_splits(driver, tmp_path, name):
    patterns, whole_words, pre = SPLITS[name]
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
    reference = train_byte_level(steps, whole_words)
    if name.startswith("qwen"):
        reference.normalizer = normalizers.NFC()
    assert import_reference(driver, reference, tmp_path)["pre"] == pre
    assert_agrees(driver, reference, [*random_texts(2, 300), "<|start|>a <think>\t\t\tb<|stop|>"])


def train_sentencepiece(steps):
    reference = Tokenizer(models.BPE())
    reference.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", "▁")])
    trainer = trainers.BpeTrainer(vocab_size=600, limit_alphabet=50, show_progress=False)
    # As in real vocabularies of this kind, NUL is left to the byte tokens.
    reference.train_from_iterator([t.replace("\0", "") for t in random_texts(1, 600)], trainer)
    description = json.loads(reference.to_str())
    words = description["model"]["vocab"]
    words |= {f"<0x{byte:02X}>": len(words) + byte for byte in range(256)}
    description["model"]["byte_fallback"] = True
    reference = Tokenizer.from_str(json.dumps(description))
    reference.add_special_tokens(["<s>"])
    return reference


@pytest.mark.parametrize("model", ["llama", "gemma4"])
def test_imported_sentencepiece(driver, tmp_path, model):
    reference = train_sentencepiece([normalizers.Prepend("▁")] if model == "llama" else [])
    reference.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", reference.token_to_id("<s>"))]
    )
    assert import_reference(driver, reference, tmp_path)["model"] == model
    assert_agrees(driver, reference, random_texts(2, 300))


@pytest.mark.parametrize("scheme", ["first", "always", "never"])
def test_imported_metaspace(driver, tmp_path, scheme):
    reference = train_sentencepiece([])
    reference.normalizer = None
    reference.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    reference.add_special_tokens(["[INST]"])
    reference.post_processor = None
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>"}))
    import_reference(driver, reference, tmp_path)
    texts = ["<s>[INST] the[INST]the", " the", "the<s>the", "▁the", *random_texts(2, 50)]
    assert_agrees(driver, reference, texts)


def test_imported_markers_strip_white_space(driver, tmp_path):
    reference = train_byte_level([pre_tokenizers.ByteLevel(add_prefix_space=False)])
    sides = {"<|left|>": (True, False), "<|right|>": (False, True), "<|both|>": (True, True)}
    reference.add_special_tokens(
        [AddedToken(text, lstrip=left, rstrip=right) for text, (left, right) in sides.items()]
    )
    import_reference(driver, reference, tmp_path)
    markers = [*sides, "<|stop|>"]
    assert_agrees(driver, reference, [f"a \n{a}\n b {b} " for a in markers for b in markers])


def test_import_reads_the_companions(driver, tmp_path):
    steps = [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    reference = train_byte_level(steps)
    start, stop = reference.token_to_id("<|start|>"), reference.token_to_id("<|stop|>")
    config = {"bos_token": {"content": "<|start|>"}, "eos_token": "<|stop|>", "chat_template": "A"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [5, 6, 7, stop]}))
    info = import_reference(driver, reference, tmp_path, size=2100)
    assert (info["pre"], info["size"], info["template"]) == ("smollm", 2100, "A")
    assert (info["bos"], info["adds_bos"], info["ends"]) == (start, False, [5, 6, 7, stop])
    assert_agrees(driver, reference, random_texts(2, 300))

    (tmp_path / "chat_template.jinja").write_text("B")
    assert import_reference(driver, reference, tmp_path)["template"] == "B"
    with pytest.raises(ToolError, match="the model has 100 tokens"):
        import_reference(driver, reference, tmp_path, size=100)
    reference.normalizer = normalizers.NFKC()
    with pytest.raises(ToolError, match="unknown normalizer 'NFKC'"):
        import_reference(driver, reference, tmp_path)
    reference.normalizer = None
    reference.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex("[aeiou]+"), "isolated"), steps[1]]
    )
    with pytest.raises(ToolError, match=r"unknown pre-tokenizer.*\[aeiou\]"):
        import_reference(driver, reference, tmp_path)
