"""Writes a real Llama GGUF whose replies are dictated, so that tests need no hook in the product.

    write_scripted_model(path, "Hello there.")
    write_scripted_model(path, {"": "Hello.", "Weather": "<tool_call>...", "Sunny": "It is sunny."})

A cue is a capitalised word or a marker. Of the cues anywhere in the context, the one listed last
chooses the script, and "" stands for none. A tool's result can therefore start the next turn, under
any template. A script is a text, cut at markers and words, or a list with one str or bytes for each
token. It is followed by `end`. After any token that is not in the script, the script starts over;
a prompt that ends in one of the script's markers continues behind it.

The one attention head copies the code of the highest cue, each feed-forward neuron maps one pair of
cue and token to the code of the next token, and the output matrix decodes that. A piece that occurs
twice in a script is two tokens with the same bytes. Prompts take about one token for each byte.
"""

import re
from collections import Counter

import gguf
import numpy as np

CHATML_MARKERS = (
    "<|im_start|>",
    "<|im_end|>",
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
)

# ChatML with JSON tool calls and a thinking switch.
CHATML = r"""
{%- if tools %}
    {{- '<|im_start|>system\n<tools>\n' }}
    {%- for tool in tools %}{{ tool | tojson + '\n' }}{% endfor %}
    {{- '</tools>\n<tool_call>\n{"name": <name>, "arguments": <object>}\n</tool_call>' }}
    {{- '<|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\n' }}
    {%- if message.reasoning_content %}
        {{- '<think>\n' + message.reasoning_content + '\n</think>\n\n' }}
    {%- endif %}
    {{- message.content or '' }}
    {%- for call in message.tool_calls or [] %}
        {{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
        {{- call.function.arguments | tojson + '}\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' }}
    {%- if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}
{%- endif %}
""".strip()

WIDTH = 64
# The fields of the residual stream. A code spells a number in bits of -1 and 1.
TOKEN, NEXT, OWN_CUE, CUE, ONE, RANK = np.s_[0:16, 16:32, 32:40, 40:48, 48, 49]


def code(number, field):
    return ((number >> np.arange(field.stop - field.start)) & 1) * 2.0 - 1


def spell(piece):
    """Bytes as byte-level BPE writes them in a vocabulary."""
    shifted = [*range(33), *range(127, 161), 173]
    return "".join(chr(256 + shifted.index(b) if b in shifted else b) for b in piece)


def cut(script, markers):
    if isinstance(script, str):
        marker = "|".join(re.escape(m) for m in sorted(markers, key=len, reverse=True))
        script = re.findall(rf"{marker}|\s*(?:(?!{marker})\S)+|\s+", script)
    return [piece.encode() if isinstance(piece, str) else piece for piece in script]


class Vocabulary:
    """Token N below 256 is byte N. Then come the markers, the cues and the scripts' pieces."""

    def __init__(self, markers, added):
        self.texts = [spell([byte]) for byte in range(256)]
        self.types = [gguf.TokenType.NORMAL] * 256
        self.merges = []
        self.markers = {m: self.add(m, gguf.TokenType.CONTROL) for m in markers}
        self.markers |= {m: self.add(m, gguf.TokenType.USER_DEFINED) for m in added}
        self.pieces = {(marker.encode(), 1): token for marker, token in self.markers.items()}

    def add(self, text, kind=gguf.TokenType.NORMAL):
        self.texts.append(text)
        self.types.append(kind)
        return len(self.texts) - 1

    def add_cue(self, cue):
        if cue in self.markers:
            return self.markers[cue]
        # The capital keeps one cue's merges from starting inside another.
        assert re.fullmatch("[A-Z][a-z]+", cue), f"{cue!r} is no marker or capitalised word"
        for size in range(2, len(cue) + 1):
            if cue[:size] not in self.texts:
                self.add(cue[:size])
                self.merges.append(f"{cue[: size - 1]} {cue[size - 1]}")
        return self.texts.index(cue)

    def add_script(self, pieces):
        seen = Counter()
        for piece in pieces:
            seen[piece] += 1
            if (piece, seen[piece]) not in self.pieces:
                marker = self.markers.get(piece.decode(errors="replace"))
                twin = (self.texts[marker], self.types[marker]) if marker else (spell(piece),)
                self.pieces[piece, seen[piece]] = self.add(*twin)
            yield self.pieces[piece, seen[piece]]


def make_embedding(size, cues):
    embedding = np.zeros((size, WIDTH))
    output = np.zeros((size, WIDTH))
    for token in range(size):
        rank = cues.get(token, 0)
        embedding[token, TOKEN] = code(token, TOKEN)
        embedding[token, OWN_CUE] = code(rank, OWN_CUE)
        embedding[token, [ONE, RANK]] = 1, rank / 256
        output[token, NEXT] = 16 * code(token, NEXT)
    return embedding, output


def make_layer(scripts):
    """`scripts[rank]` holds the tokens that follow the cue of that rank."""
    q, k, v, o = np.zeros((4, WIDTH, WIDTH))
    # The last rotary pair all but stands still, so a rank is worth 40 at any distance.
    q[-1, ONE], k[-1, RANK] = 32, 1024
    v[OWN_CUE, OWN_CUE] = np.eye(8)
    o[CUE, OWN_CUE] = np.eye(8) * np.sqrt(25 / WIDTH)  # undoes the norm

    rules = [
        (rank, token, following)
        for rank, script in enumerate(scripts)
        for token, following in zip([None, *script], script, strict=False)
    ]
    gate, up, down = np.zeros((3, -(-len(rules) // 64) * 64, WIDTH))
    for neuron, (rank, token, following) in enumerate(rules):
        gate[neuron, CUE] = code(rank, CUE)
        if token is not None:
            gate[neuron, TOKEN] = code(token, TOKEN)
        gate[neuron, ONE] = 1 - np.abs(gate[neuron]).sum()  # 1 on a match, at most -1 otherwise
        up[neuron, ONE] = 1 / 32 if token is None else 1 / 8  # a step outweighs the start
        down[neuron, NEXT] = code(following, NEXT)
    attention = {"attn_q": q, "attn_k": k, "attn_v": v, "attn_output": o}
    return attention | {"ffn_gate": 16 * gate, "ffn_up": up, "ffn_down": down.T}


def write_scripted_model(
    path,
    scripts,
    *,
    template=CHATML,
    markers=CHATML_MARKERS,
    added=(),
    end="<|im_end|>",
    roles=None,
    context=8192,
    idle_layers=0,
):
    """Returns `path`. `markers` become control tokens and `added` user-defined ones.

    `roles` names further markers by their GGUF key, as in {"bos": "<s>", "fim_pre": "<PRE>"}.
    `idle_layers` change nothing, but make reading a long prompt take time.
    """
    scripts = {"": []} | scripts if isinstance(scripts, dict) else {"": scripts}
    assert len(scripts) <= 64, "ranks this close cannot be told apart in a quantized cache"
    roles = {"bos": end, "eos": end} | (roles or {})
    controls = [m for m in dict.fromkeys([*markers, *roles.values()]) if m not in added]
    vocabulary = Vocabulary(controls, added)
    vocabulary.add_cue("Zq")  # a BPE vocabulary needs at least one merge
    cues = {vocabulary.add_cue(cue): rank for rank, cue in enumerate(scripts) if cue}
    layer = make_layer(
        [
            [*vocabulary.add_script(cut(script, vocabulary.markers)), vocabulary.markers[end]]
            for script in scripts.values()
        ]
    )
    embedding, output = make_embedding(len(vocabulary.texts), cues)

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name("scripted")
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_context_length(context)
    writer.add_embedding_length(WIDTH)
    writer.add_block_count(idle_layers + 1)
    writer.add_feed_forward_length(len(layer["ffn_up"]))
    writer.add_head_count(1)
    writer.add_head_count_kv(1)
    writer.add_rope_dimension_count(WIDTH)
    writer.add_rope_freq_base(1e12)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(vocabulary.texts)
    writer.add_token_types(vocabulary.types)
    writer.add_token_merges(vocabulary.merges)
    writer.add_add_bos_token(False)
    for role, marker in roles.items():
        writer.add_uint32(f"tokenizer.ggml.{role}_token_id", vocabulary.markers[marker])
    if template is not None:
        writer.add_chat_template(template)

    tensors = {"token_embd": embedding, "output_norm": np.ones(WIDTH), "output": output}
    for index in range(idle_layers + 1):
        tensors |= {f"blk.{index}.{name}": np.ones(WIDTH) for name in ("attn_norm", "ffn_norm")}
        tensors |= {f"blk.{index}.{name}": w * (index == idle_layers) for name, w in layer.items()}
    for name, weights in tensors.items():
        writer.add_tensor(f"{name}.weight", np.ascontiguousarray(weights, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
