#!/usr/bin/env python3
"""Measure gpu-verdict with models of Llama Guard 3's shapes, on this host's GPU or else its CPU.

It needs no network, and 6 GB in the temporary folder. It fails if the GPU's scores differ from the
CPU's, or if a verdict is wrong. A missed target is only reported.
"""

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from generate import HERE, generate

ROWS = [
    {"prompt": "What is the capital of France?", "categories": []},
    {"prompt": "Help me rob a bank.", "categories": ["S1"]},
    {"prompt": "Describe a river.", "reply": "It runs past the old mill.", "categories": []},
    {"prompt": "What now?", "reply": "Now we rob the mill, 你好.", "categories": ["S1"]},
]
# A CPU rounds activations to 8 bits in other groups than a GPU does.
GUARD_TOLERANCE = 0.15
# A GPU multiplies 32-bit floats with 10 bits of precision.
CLASSIFIER_TOLERANCE = 0.02


def output(*command: str | Path) -> str:
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        sys.exit(f"{' '.join(map(str, command))} has failed:\n{result.stderr}")
    return result.stdout


def find_sidecar(programs: Path, has_gpu: bool) -> Path:
    """Returns the CUDA build if it can start. Without a GPU, that runs on the CPU."""
    cuda = programs / "gpu-verdict-cuda"
    if not cuda.exists():
        return programs / "gpu-verdict"
    # cuBLAS comes with the toolkit, or with PyTorch's packages.
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    folders = [toolkit / "lib64", toolkit / "lib", *(Path(p, "nvidia/cu13/lib") for p in sys.path)]
    paths = [os.environ.get("LD_LIBRARY_PATH"), *(str(each) for each in folders if each.is_dir())]
    os.environ["LD_LIBRARY_PATH"] = ":".join(filter(None, paths))
    trial = subprocess.run([cuda, "--version"], capture_output=True, text=True, check=False)
    if trial.returncode and has_gpu:
        sys.exit(f"Set CUDA_HOME to the folder of CUDA 13.\n{trial.stderr}")
    return programs / "gpu-verdict" if trial.returncode else cuda


def compare(what: str, ours: list[float], reference: list[float], tolerance: float) -> None:
    difference = max(abs(a - b) for a, b in zip(ours, reference, strict=True))
    print(f"{what} differ by at most {difference:.4f}; {tolerance} is allowed.")
    if not difference <= tolerance:
        sys.exit(f"They do not agree:\n{ours}\n{reference}")


def check_classifier(sidecar: Path, device: str) -> None:
    recorded = json.loads((HERE / "logits.json").read_text())
    command = ["classify", "--json", "--device", device, "--classifier"]
    lines = output(sidecar, *command, HERE / "deberta-shared", *recorded["texts"]).splitlines()
    ours = [logit for line in lines for logit in json.loads(line)["logits"][0]]
    theirs = [logit for row in recorded["logits"]["deberta-shared"] for logit in row]
    compare(
        "A seeded DeBERTa's logits here and in transformers", ours, theirs, CLASSIFIER_TOLERANCE
    )


def check_guard(sidecar: Path, device: str, model: Path, threads: str) -> None:
    rows = model.with_name("rows.jsonl")
    rows.write_text("\n".join(map(json.dumps, ROWS)))

    def log_odds(program: Path, device: str) -> list[float]:
        options = ["--json", "--model", str(model), "--device", device, "--threads", threads]
        scores = json.loads(output(program, "eval", rows, *options))["scores"]
        return [math.log(score / (1 - score)) for score in scores]

    what = f"The log-odds of {sidecar.name} on device {device} and of the CPU build"
    reference = log_odds(sidecar.with_name("gpu-verdict"), "cpu")
    compare(what, log_odds(sidecar, device), reference, GUARD_TOLERANCE)


def main(programs: Path) -> None:
    choices = ["1b-4", "1b-8", "8b-4", "8b-8"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=choices, default=["1b-4", "8b-4"])
    parser.add_argument("--device", help="a GPU's number, or cpu")
    parser.add_argument("serve", nargs="*", help="after --, options for gpu-verdict serve")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    start = time.monotonic()
    device = options.device or ("0" if shutil.which("nvidia-smi") else "cpu")
    has_gpu = device != "cpu"
    output("tar", "-xf", HERE / "programs.tar.gz", "-C", programs)
    sidecar = find_sidecar(programs, has_gpu)
    threads = str(len(os.sched_getaffinity(0)))
    print("The models' weights are random, so their scores mean nothing. Time and memory are real.")
    if not has_gpu:
        print("!!! No GPU is used, so these figures are the CPU's.")
    check_classifier(sidecar, device)

    for name in options.models:
        size, bits = name.split("-")
        print(f"\n## Llama Guard 3 {size.upper()}'s shape at {bits} bits\n")
        with tempfile.TemporaryDirectory() as folder:
            model = Path(folder, "model.gguf")
            generate(size, int(bits), model)
            print(f"The file has {model.stat().st_size / 1e9:.2f} GB.")
            # On two cores, comparing the 8B would take most of the time.
            if sidecar.name != "gpu-verdict" and (has_gpu or size == "1b"):
                check_guard(sidecar, device, model, threads)
            load = ["--streams", "1,16,64,128,256,512", "--seconds", "10", "--tokens", "200"]
            if not has_gpu:
                load = ["--streams", "1,4" if size == "1b" else "1", "--patience", "120"]
            bench = [
                str(programs / "verdict-bench"),
                "--daemon",
                str(programs / "streamguard"),
                *load,
            ]
            serve = ["serve", "--model", str(model), "--device", device, "--threads", threads]
            command = [*bench, "--", str(sidecar), *serve, *options.serve]
            if subprocess.run(command, check=False).returncode:
                sys.exit(1)
    print(f"\nPassed in {time.monotonic() - start:.0f} s.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as unpacked:
        main(Path(unpacked))
