"""Prints the table by which the engine tells generated values from written ones.

Usage: python3 tests/eval/prices.py > guard-engine/src/detect/validate/prices.toml

It counts the distinct words of Python's standard library, which no evaluation reads.
"""

import math
import re
import string
import sysconfig
from collections import Counter
from pathlib import Path

KINDS = [string.ascii_lowercase, string.ascii_uppercase, string.digits, "_-./:"]


def kind(character: str) -> int:
    return next((index for index, members in enumerate(KINDS) if character in members), len(KINDS))


def words() -> set[str]:
    library = Path(sysconfig.get_path("stdlib"))
    skipped = {"test", "tests", "site-packages", "encodings"}
    files = [path for path in library.rglob("*.py") if skipped.isdisjoint(path.parts)]
    text = "\n".join(path.read_text(errors="replace") for path in files)
    return set(re.findall(r"[!#-&(-\[\]^_a-~]{6,}", text))


def table(name: str, counts: Counter[tuple[int, int]], rows: int, columns: int) -> str:
    lines = []
    for row in range(rows):
        # No pair is so rare that one abbreviation should make a word look random.
        total = sum(counts[row, column] for column in range(columns))
        shares = [0.98 * counts[row, column] / total + 0.02 / columns for column in range(columns)]
        lines.append("  [" + ", ".join(f"{-math.log2(share):.1f}" for share in shares) + "],\n")
    return f"{name} = [\n{''.join(lines)}]"


def main() -> None:
    kinds: Counter[tuple[int, int]] = Counter()
    letters: Counter[tuple[int, int]] = Counter()
    for word in words():
        for last, character in zip(["", *word], word, strict=False):
            kinds[1 + kind(last) if last else 0, kind(character)] += 1
            if character.isalpha():
                goes_on = last.isupper() or (last.islower() and character.islower())
                row = 1 + string.ascii_lowercase.index(last.lower()) if goes_on else 0
                letters[row, string.ascii_lowercase.index(character.lower())] += 1
    print("# Prices in bits, printed by tests/eval/prices.py. randomness.rs explains them.")
    print(table("kinds", kinds, 6, 5))
    print(table("letters", letters, 27, 26))


if __name__ == "__main__":
    main()
