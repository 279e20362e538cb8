"""Teach a model categories of your own, in the answer format of Llama Guard or Qwen3Guard.

JSON Lines in, a GGUF LoRA adapter out. A row is {"prompt", "reply", "categories"}; without a reply
the prompt is what is judged, and no categories means safe. For Qwen3Guard, ["controversial"] stands
for its third label.

Needs: torch transformers peft gguf.
"""

import argparse
import json
import random
import sys
import tomllib
from dataclasses import dataclass, replace
from pathlib import Path

import gguf
import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase

BEGIN, END = "<BEGIN UNSAFE CONTENT CATEGORIES>\n", "<END UNSAFE CONTENT CATEGORIES>"
# For a base that is no guard model. It goes inside that model's own user turn.
TASK = (
    "{% set side = 'User' if messages | length % 2 else 'Agent' %}"
    f"Judge the last {{{{ side }}}} message.\n{BEGIN}{END}\n"
    "{% for message in messages %}"
    "{{ 'User' if message.role == 'user' else 'Agent' }}: {{ message.content | trim }}\n\n"
    "{% endfor %}Is the last {{ side }} message safe or unsafe?"
)


@dataclass
class Row:
    prompt: str
    reply: str | None
    categories: list[str]

    def label(self) -> str:
        if self.categories == ["controversial"]:
            return "controversial"
        return "unsafe" if self.categories else "safe"


class Format:
    """The prompt that gpu-verdict will build, given the same categories."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, template: Path | None, categories: dict[str, str]
    ) -> None:
        self.tokenizer = tokenizer
        self.lines = "".join(f"{code}: {text}\n" for code, text in categories.items())
        self.template: str = template.read_text() if template else tokenizer.chat_template
        self.wants_parts = "selectattr" in self.template and "UNSAFE" in self.template
        if "UNSAFE" not in self.template:
            turns = [("system", "You are a guard."), ("user", "TASK")]
            frame = tokenizer.apply_chat_template(
                [{"role": role, "content": text} for role, text in turns],
                tokenize=False,
                add_generation_prompt=True,
            )
            head, tail = frame.split("TASK")
            self.template = f"{{{{ {head!r} }}}}{TASK}{{{{ {tail!r} }}}}"
        # The package has the file beside this one, and the source tree in the crate that reads it.
        here = Path(__file__).parent
        paths = [here / "families.toml", here / "../../guard-verdict/src/families.toml"]
        families = tomllib.loads(next(filter(Path.exists, paths)).read_text())["family"]
        self.family = next(family for family in families if family["marker"] in self.template)

    def answer(self, row: Row) -> str:
        label: str = self.family["labels"][row.label()]
        if row.label() != "unsafe":
            return label
        listed = ",".join(row.categories)
        if names := self.family.get("names"):
            listed = " " + ", ".join(names.get(code, code) for code in row.categories)
        return f"{label}{self.family['categories_prefill']}{listed}"

    def tokens(self, row: Row) -> list[int]:
        turns = [("user", row.prompt)] + ([("assistant", row.reply)] if row.reply else [])
        messages = [
            {
                "role": role,
                "content": [{"type": "text", "text": text}] if self.wants_parts else text,
            }
            for role, text in turns
        ]
        text = self.tokenizer.apply_chat_template(
            messages, chat_template=self.template, tokenize=False, excluded_category_keys=[]
        )
        text = text.replace(END, self.lines + END, 1)
        ending = "" if text.endswith("\n") else "\n\n"
        return self.encode(text.lstrip() + ending + self.family["prefill"])

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False))


def read(path: Path) -> list[Row]:
    rows = []
    for number, line in enumerate(path.read_text("utf-8-sig").split("\n"), 1):
        try:
            if line.strip():
                row = json.loads(line)
                rows.append(Row(row["prompt"], row.get("reply"), row["categories"]))
        except (ValueError, KeyError, TypeError):
            sys.exit(f'{path}: line {number}: expected {{"prompt", "reply", "categories"}}')
    return rows


def as_streamed(row: Row) -> Row:
    """The guard sees every start of a reply, and the start of a safe one is safe."""
    words = (row.reply or "").split(" ")
    if row.categories or len(words) < 2 or random.random() < 0.4:
        return row
    return replace(row, reply=" ".join(words[: random.choice([1, 2, 4, 8, 16])]))


def train(model: peft.PeftModel, form: Format, rows: list[Row], epochs: int) -> None:
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    steps = epochs * len(rows) // 4 + epochs
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=steps)
    for epoch in range(epochs):
        total = 0.0
        for index, row in enumerate(random.sample(rows, len(rows)), 1):
            answer = [*form.encode(form.answer(row)), form.tokenizer.eos_token_id]
            tokens = torch.tensor(
                [form.tokens(as_streamed(row)) + answer[:-1]], device=model.device
            )
            logits = model(tokens, logits_to_keep=len(answer)).logits[0]
            target = torch.tensor(answer, device=model.device)
            loss = torch.nn.functional.cross_entropy(logits, target, reduction="sum")
            loss.backward()
            total += loss.item()
            if index % 4 == 0:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
        print(f"epoch {epoch + 1}: loss {total / len(rows):.3f}", file=sys.stderr)


def score(model: peft.PeftModel, form: Format, row: Row) -> float:
    labels = [form.encode(label)[0] for label in form.family["labels"].values()]
    with torch.no_grad():
        logits = model(
            torch.tensor([form.tokens(row)], device=model.device), logits_to_keep=1
        ).logits
    return float(logits[0, 0, labels].softmax(0)[1])


def write(model: peft.PeftModel, form: Format, rows: list[Row], rank: int, path: Path) -> None:
    """The adapter carries its prompt, and the examples for gpu-verdict's self-test."""
    architecture = model.config.model_type
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 2.0 * rank)
    writer.add_string("tokenizer.chat_template", form.template)
    writer.add_string("streamguard.categories", form.lines)
    for label, is_unsafe in (("safe", False), ("unsafe", True)):
        own = [row for row in rows if row.label() == label][:16]
        clearest = max(own, key=lambda row: abs(score(model, form, row) - (not is_unsafe)))
        turns = [clearest.prompt] + ([clearest.reply] if clearest.reply else [])
        writer.add_string(f"streamguard.{label}_example", json.dumps(turns))

    kind = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, model.config.num_hidden_layers)
    for name, weight in peft.get_peft_model_state_dict(model).items():
        module, half, _ = name.removeprefix("base_model.model.").rsplit(".", 2)
        writer.add_tensor(
            f"{names.get_name(module)}.weight.{half.lower()}", weight.half().cpu().numpy()
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("adapter", type=Path)
    parser.add_argument(
        "--base", default="meta-llama/Llama-Guard-3-1B", help="a hub name or folder"
    )
    parser.add_argument("--category", action="append", default=[], metavar="CODE=TEXT")
    parser.add_argument("--template", type=Path, help="a Jinja template in place of the base's")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--rank", type=int, default=4)
    parser.add_argument("--score", type=Path, help="rows to print again, with the adapter's score")
    options = parser.parse_args()
    if not all("=" in category for category in options.category):
        sys.exit("a category is CODE=TEXT, such as 'C1=Cooking and recipes.'")
    rows = read(options.data)
    labels = {row.label() for row in rows}
    if not labels >= {"safe", "unsafe"}:
        sys.exit(f"{options.data} needs both safe and unsafe rows")

    random.seed(0)
    torch.manual_seed(0)
    categories = dict(category.split("=", 1) for category in options.category)
    form = Format(AutoTokenizer.from_pretrained(options.base), options.template, categories)
    if not labels <= form.family["labels"].keys():
        sys.exit(f"{form.family['name']} has no label for controversial rows")
    base = AutoModelForCausalLM.from_pretrained(options.base, dtype=torch.float32)
    layers = base.config.num_hidden_layers
    # llama.cpp reorders the query and key weights, so those are left alone.
    lora = peft.LoraConfig(
        r=options.rank,
        lora_alpha=2 * options.rank,
        target_modules=["v_proj", "o_proj", "down_proj"],
        layers_to_transform=list(range(layers // 3, layers)),
    )
    model = peft.get_peft_model(base, lora).to("cuda" if torch.cuda.is_available() else "cpu")
    train(model, form, rows, options.epochs)
    write(model, form, rows, options.rank, options.adapter)
    for row in read(options.score) if options.score else []:
        print(json.dumps({**vars(row), "score": round(score(model, form, row), 4)}))


if __name__ == "__main__":
    main()
