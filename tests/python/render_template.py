"""Print what Jinja2 makes of a guard model's template, set up as transformers sets it up.

render_template.py TEMPLATE parts|strings TURN...
"""

import sys
from pathlib import Path

from jinja2.sandbox import ImmutableSandboxedEnvironment


def main(template: str, content: str, *turns: str) -> None:
    messages = [
        {
            "role": "assistant" if index % 2 else "user",
            "content": [{"type": "text", "text": text}] if content == "parts" else text,
        }
        for index, text in enumerate(turns)
    ]
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    compiled = environment.from_string(Path(template).read_text())
    text = compiled.render(messages=messages, excluded_category_keys=[], add_generation_prompt=True)
    sys.stdout.write(text)


if __name__ == "__main__":
    main(*sys.argv[1:])
