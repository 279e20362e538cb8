"""What Presidio, detect-secrets or GPT-2's tokenizer makes of a JSON list of texts.

Usage: peers.py TASK FILE. Prints JSON, as a rule a list with one entry for each text.
"""

import json
import os
import sys
import sysconfig
import tempfile
from collections.abc import Callable
from pathlib import Path

Spans = list[list[dict[str, object]]]


def presidio(texts: list[str], names: list[str]) -> Spans:
    import tldextract
    from presidio_analyzer import predefined_recognizers as all_recognizers

    # Its e-mail recognizer would otherwise fetch the public suffix list.
    tldextract.extract = tldextract.TLDExtract(suffix_list_urls=(), cache_dir=None)
    recognizers = [getattr(all_recognizers, f"{name}Recognizer")() for name in names]
    return [
        [
            {"type": result.entity_type, "start": result.start, "end": result.end}
            for recognizer in recognizers
            for result in recognizer.analyze(text, recognizer.supported_entities, None)
        ]
        for text in texts
    ]


def presidio_patterns(texts: list[str]) -> Spans:
    from presidio_analyzer import PatternRecognizer, predefined_recognizers

    names = [
        name.removesuffix("Recognizer")
        for name, member in vars(predefined_recognizers).items()
        if isinstance(member, type) and issubclass(member, PatternRecognizer)
    ]
    return presidio(texts, [*names, "Phone"])


def presidio_spacy(texts: list[str]) -> Spans:
    """Its default model finds people and places. It knows no addresses."""
    from presidio_analyzer import AnalyzerEngine
    from presidio_analyzer.nlp_engine import SpacyNlpEngine

    models = [{"lang_code": "en", "model_name": os.environ["STREAMGUARD_EVAL_SPACY"]}]
    analyzer = AnalyzerEngine(nlp_engine=SpacyNlpEngine(models))
    return [
        [
            {"type": result.entity_type, "start": result.start, "end": result.end}
            for result in analyzer.analyze(text, "en", ["PERSON", "LOCATION"])
        ]
        for text in texts
    ]


def detect_secrets(texts: list[str]) -> list[int]:
    """Counts the lines that it flags. Its default settings verify nothing over the network."""
    from detect_secrets.core.scan import scan_file
    from detect_secrets.settings import default_settings

    counts = []
    with tempfile.TemporaryDirectory() as folder, default_settings():
        path = Path(folder, "text")
        for text in texts:
            path.write_text(text)
            counts.append(len({secret.line_number for secret in scan_file(str(path))}))
    return counts


def tokens(texts: list[str]) -> list[list[int]]:
    """The length of each token in bytes: GPT-2 spells a byte as one character."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_pretrained("openai-community/gpt2")
    return [[len(token) for token in tokenizer.encode(text).tokens] for text in texts]


TASKS: dict[str, Callable[[list[str]], object]] = {
    "presidio": lambda texts: presidio(
        texts, ["CreditCard", "UsSsn", "Iban", "Email", "Ip", "Phone"]
    ),
    "presidio-cards": lambda texts: presidio(texts, ["CreditCard"]),
    "presidio-patterns": presidio_patterns,
    "presidio-spacy": presidio_spacy,
    "detect-secrets": detect_secrets,
    "tokens": tokens,
    "packages": lambda _: sysconfig.get_path("purelib"),
}

if __name__ == "__main__":
    json.dump(TASKS[sys.argv[1]](json.loads(Path(sys.argv[2]).read_bytes())), sys.stdout)
