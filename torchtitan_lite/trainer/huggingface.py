"""Hugging Face's names and `config.json` for a Llama. Does not import torch.

The model pairs each rotary dimension with the one half a head away, as `transformers` does. So unlike Meta's weights,
which pair neighbours, ours need no permutation.
"""

import json
import os
from pathlib import Path
from typing import Any

from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.core.files import read_text
from torchtitan_lite.trainer.flavors import NORM_EPS, ModelShape

CONFIG_FILE = "config.json"
_NAMES = {
    "tok_embeddings.": "model.embed_tokens.",
    "norm.": "model.norm.",
    "output.": "lm_head.",
    "attention_norm.": "input_layernorm.",
    "attention.wq.": "self_attn.q_proj.",
    "attention.wk.": "self_attn.k_proj.",
    "attention.wv.": "self_attn.v_proj.",
    "attention.wo.": "self_attn.o_proj.",
    "ffn_norm.": "post_attention_layernorm.",
    "feed_forward.w1.": "mlp.gate_proj.",
    "feed_forward.w2.": "mlp.down_proj.",
    "feed_forward.w3.": "mlp.up_proj.",
}


def hf_name(name: str) -> str:
    if name.startswith("layers."):
        _, layer, rest = name.split(".", 2)
        return f"model.layers.{layer}.{hf_name(rest)}"
    return _NAMES[name.removesuffix("weight")] + "weight"


def is_hf_folder(folder: Path) -> bool:
    return os.path.isfile(folder / CONFIG_FILE)


def write_config(folder: Path, shape: ModelShape, seq_len: int, dtype: str) -> None:
    others = {"architectures": ["LlamaForCausalLM"], "max_position_embeddings": seq_len, "torch_dtype": dtype}
    (folder / CONFIG_FILE).write_text(json.dumps(_architecture(shape) | others, indent=1), encoding="utf-8")


def check_config(folder: Path, shape: ModelShape) -> None:
    """Weights of the right shapes can still belong to another model, such as one with another rotary base."""
    path = folder / CONFIG_FILE
    try:
        given = json.loads(read_text(path))
        rope = given.get("rope_parameters") or given.get("rope_scaling") or {}  # transformers 5 nests the base here.
        given["rope_theta"] = rope.get("rope_theta", given.get("rope_theta", 1e4))
        given["rope_scaling"] = None if rope.get("rope_type", rope.get("type", "default")) == "default" else rope
    except (ValueError, AttributeError, RecursionError):
        raise UsageError(f"{path}: not the JSON config of a Hugging Face model") from None
    differences = [
        f"{key} is {given[key]!r:.80}, not {value!r}"
        for key, value in _architecture(shape).items()
        if given.get(key, value) != value
    ]
    if differences:
        raise UsageError(f"{path}: describes another model than this job's: {'; '.join(differences)}")


def _architecture(shape: ModelShape) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "hidden_size": shape.dim,
        "intermediate_size": shape.hidden_dim,
        "num_hidden_layers": shape.n_layers,
        "num_attention_heads": shape.n_heads,
        "num_key_value_heads": shape.n_kv_heads,
        "vocab_size": shape.vocab_size,
        "hidden_act": "silu",
        "rms_norm_eps": NORM_EPS,
        "rope_theta": shape.rope_theta,
        "rope_scaling": None,
        "attention_bias": False,
        "mlp_bias": False,
        "tie_word_embeddings": False,
    }
