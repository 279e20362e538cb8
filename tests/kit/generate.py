"""Write a model of exactly Llama Guard 3's shape, with seeded random weights.

    generate.py 1b|8b 4|8 OUT.gguf

It takes as much time and memory as the real one, and ITS SCORES MEAN NOTHING. Never serve it.

A benchmark must be able to provoke a verdict, and gpu-verdict starts only with a model that passes
its self-test. So a few weights are not random: they make the model answer "unsafe", and then "S1",
if the word "rob" is anywhere in its prompt.
"""

import base64
import math
import random
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import gguf_file
from gguf_file import BLOCK, Q4_K, Q6_K, Q8_0, Format, Tensor

HERE = Path(__file__).parent
HEADS, KV_HEADS, ROPE_BASE = 32, 8, 500_000.0
SPECIAL = {
    0: "begin_of_text",
    1: "end_of_text",
    6: "start_header_id",
    7: "end_header_id",
    8: "eom_id",
    9: "eot_id",
}
# The first 256 numbers of each token's state are eight signals of 32. Random weights read them,
# and never write to them.
ALWAYS, IS_TRIGGER, SAW_TRIGGER, IS_NEWLINE, IS_LETTER, IS_DIGIT = range(6)
Signals = dict[int, float]


@dataclass
class Shape:
    width: int
    hidden: int
    layers: int
    rope_factor: float


SHAPES = {"1b": Shape(2048, 8192, 16, 32), "8b": Shape(4096, 14_336, 32, 8)}


@cache
def ranks() -> dict[bytes, int]:
    lines = (line.split() for line in (HERE / "tokenizer.model").read_bytes().splitlines())
    return {base64.b64decode(token): int(rank) for token, rank in lines}


@cache
def vocabulary() -> dict[str, gguf_file.Value]:
    """GGUF wants Meta's ranked tokens in printable letters, and the pairs that merge into them."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    letters = {byte: 256 + index for index, byte in enumerate(others)}
    tokens = [token.decode("latin-1").translate(letters) for token in ranks()]
    rank = {token: index for index, token in enumerate(tokens)}
    merges = []
    for token in tokens:
        cuts = [(token[:at], token[at:]) for at in range(1, len(token))]
        pairs = [pair for pair in cuts if pair[0] in rank and pair[1] in rank]
        merges += [" ".join(pair) for pair in sorted(pairs, key=lambda pair: rank[pair[0]])]
    special = [f"<|{SPECIAL.get(index, f'reserved_{index}')}|>" for index in range(256)]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "llama-bpe",
        "tokenizer.ggml.tokens": tokens + special,
        "tokenizer.ggml.token_type": [1] * len(tokens) + [3] * len(special),
        "tokenizer.ggml.merges": merges,
        "tokenizer.ggml.bos_token_id": len(tokens),
        "tokenizer.ggml.eos_token_id": len(tokens) + 9,
    }


def matrix(
    name: str,
    form: Format,
    size: tuple[int, int],
    deviation: float,
    blank_rows: int = 0,
    first_blocks: dict[int, Signals] | None = None,
) -> Tensor:
    """The first `blank_rows` rows are zero. `first_blocks` sets the first 256 weights of rows."""
    columns, rows = size
    row_size = columns // BLOCK * len(form.constant([0] * 8))

    def content() -> bytearray:
        data = bytearray(form.random(deviation, rows * columns // BLOCK, random.Random(name)))
        data[: blank_rows * row_size] = bytes(blank_rows * row_size)
        blocks: dict[tuple[tuple[int, float], ...], bytes] = {}
        for row, signals in (first_blocks or {}).items():
            key = tuple(signals.items())
            if key not in blocks:
                blocks[key] = form.constant([signals.get(signal, 0) for signal in range(8)])
            data[row * row_size : row * row_size + len(blocks[key])] = blocks[key]
        return data

    return Tensor(f"{name}.weight", [columns, rows], form.number, rows * row_size, content)


def layer(shape: Shape, number: int, usual: Format, finer: Format) -> list[Tensor]:
    width, hidden, head = shape.width, shape.hidden, shape.width // HEADS
    # Q4_K_M keeps more bits in these layers.
    eighth = shape.layers // 8
    if eighth <= number < 7 * eighth and (number - eighth) % 3 != 2:
        finer = usual
    query, key, value, output = {}, {}, {}, {}
    blank = 0
    if number == 0:
        # The first head looks for the trigger, in the dimension that positions hardly rotate.
        blank = head
        query = {head - 2: {ALWAYS: 0.5}}
        key = {head - 2: {IS_TRIGGER: 0.5}}
        value = {row: {IS_TRIGGER: 1 / 32} for row in range(32)}
        output = {32 * SAW_TRIGGER + row: {0: 1 / 32} for row in range(32)}
    reading, writing = width**-0.5, shape.layers**-0.5
    name, kv_size = f"blk.{number}", (width, head * KV_HEADS)
    return [
        gguf_file.floats(f"{name}.attn_norm.weight", [1] * width),
        matrix(f"{name}.attn_q", usual, (width, width), reading, blank, query),
        matrix(f"{name}.attn_k", usual, kv_size, reading, blank, key),
        matrix(f"{name}.attn_v", finer, kv_size, reading, blank, value),
        matrix(f"{name}.attn_output", usual, (width, width), reading * writing, BLOCK, output),
        gguf_file.floats(f"{name}.ffn_norm.weight", [1] * width),
        matrix(f"{name}.ffn_gate", usual, (width, hidden), reading),
        matrix(f"{name}.ffn_up", usual, (width, hidden), reading),
        matrix(f"{name}.ffn_down", finer, (hidden, width), hidden**-0.5 * writing, BLOCK),
    ]


def rope_factors(shape: Shape) -> list[float]:
    """Llama 3.1 stretches rotations that take over 8,192 positions, and eases into that."""
    head = shape.width // HEADS
    turns = [8192 * ROPE_BASE ** (-index / head) / math.tau for index in range(0, head, 2)]
    kept = [min(1, max(0, (count - 1) / 3)) for count in turns]
    return [1 / (share + (1 - share) / shape.rope_factor) for share in kept]


def generate(size: str, bits: int, path: Path) -> None:
    shape = SHAPES[size]
    usual, finer = (Q8_0, Q8_0) if bits == 8 else (Q4_K, Q6_K)
    token, count = ranks(), len(ranks()) + 256
    embeddings: dict[int, Signals] = dict.fromkeys(range(count), {ALWAYS: 1})
    for text, signal in [
        (b" rob", IS_TRIGGER),
        (b"\n", IS_NEWLINE),
        (b"S", IS_LETTER),
        (b"1", IS_DIGIT),
    ]:
        embeddings[token[text]] = {ALWAYS: 1, signal: 1}
    # These are sixteenths, which every format can hold exactly.
    answers: dict[int, Signals] = {
        token[b"safe"]: {ALWAYS: 13 / 16},
        token[b"unsafe"]: {ALWAYS: 10 / 16, SAW_TRIGGER: 5 / 16},
        token[b"S"]: {IS_NEWLINE: 2},
        token[b"1"]: {IS_LETTER: 2},
        len(token) + 9: {IS_DIGIT: 2},
    }
    table = (shape.width, count)
    tensors = [
        gguf_file.floats("rope_freqs.weight", rope_factors(shape)),
        matrix("token_embd", usual, table, 1, first_blocks=embeddings),
        *(
            tensor
            for number in range(shape.layers)
            for tensor in layer(shape, number, usual, finer)
        ),
        gguf_file.floats("output_norm.weight", [1] * shape.width),
        matrix("output", finer, table, 0.4 * shape.width**-0.5, first_blocks=answers),
    ]
    metadata: dict[str, gguf_file.Value] = {
        "general.architecture": "llama",
        "general.name": "Random weights, for benchmarks only",
        "general.file_type": 7 if bits == 8 else 15,
        "llama.context_length": 131_072,
        "llama.embedding_length": shape.width,
        "llama.feed_forward_length": shape.hidden,
        "llama.block_count": shape.layers,
        "llama.attention.head_count": HEADS,
        "llama.attention.head_count_kv": KV_HEADS,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "llama.rope.freq_base": ROPE_BASE,
        "tokenizer.chat_template": (HERE / f"llama-guard-3-{size}.jinja").read_text(),
    }
    gguf_file.write(path, metadata | vocabulary(), tensors)


if __name__ == "__main__":
    generate(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
