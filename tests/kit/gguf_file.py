"""Writes GGUF files of quantized weights. It needs only Python, as a bare GPU host has no more."""

import random
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

Value = str | int | float | list[str] | list[int]
ALIGNMENT = 32
# Every format here packs this many weights into whole blocks.
BLOCK = 256


@dataclass(frozen=True)
class Format:
    """A quantization. `pack` makes a block of eight scales, one for each 32 weights, and a source
    of bytes. Bytes that are all `top` give each weight its scale; random ones give it a mean of
    about 0 and `spread` times its scale as standard deviation."""

    number: int
    pack: Callable[[list[float], Callable[[int], bytes], bool], bytes]
    top: int
    spread: float

    def constant(self, values: list[float]) -> bytes:
        """Returns a block in which each 32 weights have one value, which is not negative."""
        return self.pack(values, lambda count: bytes([self.top]) * count, False)

    def random(self, deviation: float, blocks: int, source: random.Random) -> bytes:
        """Takes runs from a pool, which is fast enough for eight billion weights."""
        size = len(self.constant([0] * 8))
        pool = self.pool(deviation)
        runs = []
        for done in range(0, blocks, 4096):
            count = min(4096, blocks - done)
            start = source.randrange(len(pool) // size - count)
            runs.append(pool[start * size : (start + count) * size])
        return b"".join(runs)

    @cache  # noqa: B019
    def pool(self, deviation: float) -> bytes:
        source = random.Random(f"{self.number} {deviation}")
        scales = [deviation / self.spread] * 8
        return b"".join(self.pack(scales, source.randbytes, True) for _ in range(32_768))


def pack_q8(scales: list[float], fill: Callable[[int], bytes], _is_centred: bool) -> bytes:
    return b"".join(struct.pack("<e", scale / 127) + fill(32) for scale in scales)


def pack_q6(scales: list[float], fill: Callable[[int], bytes], _is_centred: bool) -> bytes:
    # A step of one sixteenth keeps the 16-bit scale of small weights from underflowing.
    largest = max(scales) or 1
    steps = bytes(round(16 * scale / largest) for scale in scales for _ in range(2))
    return fill(192) + steps + struct.pack("<e", largest / 16 / 31)


def pack_q4(scales: list[float], fill: Callable[[int], bytes], is_centred: bool) -> bytes:
    largest = max(scales) or 1
    steps = [round(15 * scale / largest) for scale in scales]
    # Each step serves as its weights' scale and as their offset.
    packed = bytes(steps[:4] + steps[:4] + [step | step << 4 for step in steps[4:]])
    unit = largest / 15 / 15
    return struct.pack("<ee", unit, 7.5 * unit * is_centred) + packed + fill(128)


Q8_0 = Format(8, pack_q8, 0x7F, 0.582)
Q6_K = Format(14, pack_q6, 0xFF, 0.596)
Q4_K = Format(12, pack_q4, 0xFF, 0.307)
F32 = 0


@dataclass
class Tensor:
    name: str
    # The innermost dimension comes first.
    shape: list[int]
    type_number: int
    size: int
    content: Callable[[], bytes | bytearray]


def floats(name: str, values: list[float]) -> Tensor:
    data = struct.pack(f"<{len(values)}f", *values)
    return Tensor(name, [len(values)], F32, len(data), lambda: data)


def write(path: Path, metadata: dict[str, Value], tensors: list[Tensor]) -> None:
    header = bytearray(b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(metadata)))
    for key, value in metadata.items():
        header += string(key) + b"".join(typed(value))
    offset = 0
    for tensor in tensors:
        rank = len(tensor.shape)
        header += string(tensor.name)
        header += struct.pack(f"<I{rank}QIQ", rank, *tensor.shape, tensor.type_number, offset)
        offset += tensor.size + -tensor.size % ALIGNMENT
    with path.open("wb") as file:
        for content in [lambda: header, *(tensor.content for tensor in tensors)]:
            file.write(bytes(-file.write(content()) % ALIGNMENT))


def string(text: str) -> bytes:
    return struct.pack("<Q", len(text.encode())) + text.encode()


def typed(value: Value) -> Iterator[bytes]:
    if isinstance(value, str):
        yield struct.pack("<I", 8) + string(value)
    elif isinstance(value, int):
        yield struct.pack("<II", 4, value)
    elif isinstance(value, float):
        yield struct.pack("<If", 6, value)
    else:
        yield struct.pack("<IIQ", 9, 8 if isinstance(value[0], str) else 5, len(value))
        for item in value:
            yield string(item) if isinstance(item, str) else struct.pack("<i", item)
