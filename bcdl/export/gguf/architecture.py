"""A model's config as llama.cpp's keys, and its tensors by llama.cpp's names."""

from dataclasses import dataclass
from math import pi
from typing import Any

import gguf
import numpy as np

from bcdl.codec.state import Entry
from bcdl.errors import require
from bcdl.graph.weights import Array

_ARCHITECTURES = {
    "LlamaForCausalLM": "llama",
    "MistralForCausalLM": "llama",
    "SmolLM3ForCausalLM": "smollm3",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
}
# The keys that each kind of RoPE may have, beside these. llama.cpp would ignore any other.
_ANY_ROPE = {"rope_type", "type", "rope_theta"}
_ORIGINAL = "original_max_position_embeddings"
_ROPES = {
    "default": set(),
    "linear": {"factor"},
    "yarn": {"factor", _ORIGINAL},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", _ORIGINAL},
}
_WITHOUT_ROPE = 4  # every such block of SmolLM3, which llama.cpp takes as given


@dataclass(frozen=True)
class Architecture:
    name: str
    config: dict[str, Any]

    @classmethod
    def of(cls, config: dict[str, Any]) -> "Architecture":
        """Refuses whatever llama.cpp would compute otherwise than the model does."""
        kind = (config.get("architectures") or ["unknown"])[0]
        require(
            kind in _ARCHITECTURES,
            f"This model is a {kind}, and GGUF is written for {', '.join(_ARCHITECTURES)}.",
        )
        self = cls(_ARCHITECTURES[kind], config)
        rope, blocks = self._rope, range(1, config["num_hidden_layers"] + 1)
        usual = {"hidden_act": "silu", "partial_rotary_factor": 1}
        if self.name != "llama":
            usual |= {"attention_bias": False, "mlp_bias": False}
        if self.name == "qwen2":
            usual["head_dim"] = config["hidden_size"] // config["num_attention_heads"]
        if self.name == "smollm3":
            usual["no_rope_layers"] = [int(block % _WITHOUT_ROPE > 0) for block in blocks]
        odd = [f"{k}={config[k]}" for k, value in usual.items() if config.get(k, value) != value]
        scaling = rope["rope_type"]
        if scaling not in _ROPES or (scaling == "llama3" and self.name != "llama"):
            odd.append(f"RoPE of the type {scaling}")
        else:
            odd += [f"{key} in its RoPE" for key in rope.keys() - _ANY_ROPE - _ROPES[scaling]]
        require(not odd, f"GGUF is not written for a {kind} with {', '.join(odd)}.")
        return self

    @property
    def _rope(self) -> dict[str, Any]:
        """As transformers 5 has it, from either version's keys."""
        given = self.config.get("rope_parameters") or self.config.get("rope_scaling") or {}
        given = {key: value for key, value in given.items() if value is not None}
        older = {"rope_type": given.get("type", "default")}
        return older | {"rope_theta": self.config.get("rope_theta")} | given

    @property
    def _head(self) -> int:
        config = self.config
        return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]

    def add_to(self, writer: gguf.GGUFWriter) -> None:
        config, rope = self.config, self._rope
        heads, length = config["num_attention_heads"], config["max_position_embeddings"]
        # llama.cpp attends to all of a text, which is the same only within a sliding window.
        window = config.get("use_sliding_window", True) and config.get("sliding_window")
        writer.add_context_length(min(length, window or length))
        writer.add_block_count(config["num_hidden_layers"])
        writer.add_vocab_size(config["vocab_size"])
        writer.add_embedding_length(config["hidden_size"])
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_head_count(heads)
        writer.add_head_count_kv(config.get("num_key_value_heads") or heads)
        writer.add_key_length(self._head)
        writer.add_value_length(self._head)
        writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
        writer.add_rope_dimension_count(self._head)
        writer.add_rope_freq_base(rope["rope_theta"])
        if rope["rope_type"] in ("linear", "yarn"):
            writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
            writer.add_rope_scaling_factor(rope["factor"])
        if rope["rope_type"] == "yarn":
            writer.add_rope_scaling_orig_ctx_len(rope.get(_ORIGINAL, length))

    def constants(self) -> dict[str, Array]:
        """Llama 3 divides its slow frequencies by `factor`, and blends into that from the fast."""
        rope = self._rope
        if rope["rope_type"] != "llama3":
            return {}
        frequencies = rope["rope_theta"] ** -(np.arange(0, self._head, 2) / self._head)
        turns = frequencies * rope[_ORIGINAL] / (2 * pi)
        ends = rope["low_freq_factor"], rope["high_freq_factor"]
        kept = np.interp(turns, ends, (1 / rope["factor"], 1))
        return {"rope_freqs.weight": (1 / kept).astype(np.float32)}

    def names(self, entries: list[Entry]) -> dict[Entry, str]:
        """A head that is tied to the table goes by the table's name alone."""
        (kind,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == self.name)
        known = gguf.get_tensor_name_map(kind, self.config["num_hidden_layers"])
        names = {}
        for entry in entries:
            found = {known.get_name(name, (".weight", ".bias")) for name in entry.names}
            found -= {"output.weight"} if "token_embd.weight" in found else set()
            name = found.pop()
            require(name and not found, f"llama.cpp has no place for {', '.join(entry.names)}.")
            names[entry] = str(name)
        shapes = {name: tuple(entry.shape) for entry, name in names.items()}
        for name, shape in self._shapes().items():
            require(
                (held := shapes.get(f"{name}.weight")) == shape,
                f"The model's config gives {name} the shape {shape}, but the model has "
                f"{held or 'no such tensor'}. Mend the config, which llama.cpp goes by.",
            )
        return names

    def _shapes(self) -> dict[str, tuple[int, int]]:
        """Of a tensor for each size in the config."""
        config = self.config
        width, heads = config["hidden_size"], config["num_attention_heads"]
        rows = {"token_embd": config["vocab_size"]}
        for block in range(config["num_hidden_layers"]):
            rows[f"blk.{block}.attn_q"] = self._head * heads
            rows[f"blk.{block}.attn_k"] = self._head * (config.get("num_key_value_heads") or heads)
            rows[f"blk.{block}.ffn_up"] = config["intermediate_size"]
        return {name: (count, width) for name, count in rows.items()}

    def ordered(self, name: str, rows: Array) -> Array:
        """transformers rotates a head's first half against its second. For these architectures,
        llama.cpp rotates neighbours."""
        if self.name.startswith("qwen") or name.split(".")[-2] not in ("attn_q", "attn_k"):
            return rows
        return (
            rows.reshape(-1, 2, self._head // 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)
        )
