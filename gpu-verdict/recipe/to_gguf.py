"""Write a small model from the Hugging Face hub as GGUF.

    to_gguf.py sentence-transformers/all-MiniLM-L6-v2 minilm.gguf

Needs: gguf huggingface_hub numpy. Handles one safetensors file, of BERT or of SmolLM.
"""

import json
import struct
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from huggingface_hub import hf_hub_download


def tensors(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    raw = path.read_bytes()
    (size,) = struct.unpack("<Q", raw[:8])
    for name, info in json.loads(raw[8 : 8 + size]).items():
        if name == "__metadata__" or "position_ids" in name or name.startswith("pooler."):
            continue
        assert info["dtype"] in ("BF16", "F32"), info["dtype"]
        start, end = (8 + size + at for at in info["data_offsets"])
        data = raw[start:end]
        if info["dtype"] == "BF16":
            data = (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).tobytes()
        yield name, np.frombuffer(data, np.float32).reshape(info["shape"])


def interleave_rope_halves(weight: np.ndarray, heads: int) -> np.ndarray:
    return weight.reshape(heads, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)


def describe_smollm(
    writer: gguf.GGUFWriter, config: dict[str, Any], folder: Path, tokens: list[str]
) -> None:
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)
    writer.add_add_bos_token(False)


def describe_bert(writer: gguf.GGUFWriter, config: dict[str, Any], tokens: list[str]) -> None:
    def respell(token: str) -> str:
        """llama.cpp marks the start of a word, where WordPiece marks its continuation."""
        if token.startswith("[") and token.endswith("]"):
            return token
        return token[2:] if token.startswith("##") else f"\u2581{token}"

    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(False)
    writer.add_token_type_count(config["type_vocab_size"])
    writer.add_tokenizer_model("bert")
    writer.add_token_list([respell(token) for token in tokens])
    writer.add_bos_token_id(tokens.index("[CLS]"))
    writer.add_sep_token_id(tokens.index("[SEP]"))
    writer.add_unk_token_id(tokens.index("[UNK]"))


def download(repo: str) -> Path:
    """Ask for each file by name, since a mirror of the hub may not list a commit's files."""
    names = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
    folders = {Path(hf_hub_download(repo, name)).parent for name in names}
    if len(folders) > 1:
        sys.exit(f"{repo} has changed during the download; run this again")
    return folders.pop()


def main(repo: str, out: str) -> None:
    folder = download(repo)
    config = json.loads((folder / "config.json").read_text())
    is_bert, heads = config["model_type"] == "bert", config["num_attention_heads"]

    writer = gguf.GGUFWriter(out, config["model_type"])
    writer.add_name(repo)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)

    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    special = {token["id"] for token in tokenizer["added_tokens"]}
    tokens = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    kinds = [gguf.TokenType.NORMAL, gguf.TokenType.CONTROL]
    writer.add_token_types([kinds[index in special] for index in range(len(tokens))])
    if is_bert:
        describe_bert(writer, config, tokens)
    else:
        describe_smollm(writer, config, folder, tokens)

    architecture = gguf.MODEL_ARCH.BERT if is_bert else gguf.MODEL_ARCH.LLAMA
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    for name, weight in tensors(folder / "model.safetensors"):
        if "q_proj" in name:
            weight = interleave_rope_halves(weight, heads)
        elif "k_proj" in name:
            weight = interleave_rope_halves(weight, config["num_key_value_heads"])
        renamed = names.get_name(name, try_suffixes=(".weight", ".bias"))
        if renamed is None:
            raise ValueError(f"{name} is not a tensor of a {config['model_type']} model")
        is_matrix = weight.ndim == 2 and not renamed.startswith(("position_embd", "token_types"))
        writer.add_tensor(renamed, weight.astype(np.float16 if is_matrix else np.float32))

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
