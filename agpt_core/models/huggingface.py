"""Export to Hugging Face: a `LlamaForCausalLM` and its `tokenizer.json`. It needs no PyTorch."""

import json
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors.numpy import save

from agpt_core.base.arrays import Matrix
from agpt_core.base.errors import InputError
from agpt_core.base.files import write_together
from agpt_core.base.workspace import Arrays
from agpt_core.models.checkpoint import Checkpoint
from agpt_core.models.kinds import TransformerOptions
from agpt_core.text.symbols import SEPARATOR
from agpt_core.text.tokenizers import BYTE_LEVEL, BpeTokenizer, HfTokenizer, Tokenizer

_LLAMA_OPTIONS = {"norm": "rms", "mlp": "swiglu", "bias": False, "prior": 0, "recent": 0}
_NORM_EPS = 1e-5
_ROPE_BASE = 10_000.0


_UNKNOWN = "<unk>"
_CONFIG_FILE = "config.json"
_WEIGHTS_FILE = "model.safetensors"
Json = dict[str, Any]


def save_huggingface(checkpoint: Checkpoint, folder: Path, *, force: bool = False) -> None:
    """Write the folder. `force` replaces an earlier export's files, and leaves others alone."""
    options = _check_architecture(checkpoint)
    _check_folder(folder, force=force)
    tokenizer = checkpoint.tokenizer()
    # A marker's row is left out, as it is when we score or generate.
    weights = _llama_weights(options, checkpoint.tensors, tokenizer.size)
    eos = _eos_token(tokenizer)
    settings = {
        _CONFIG_FILE: _llama_config(options, tokenizer.size, eos),
        "generation_config.json": {"eos_token_id": eos, "max_length": options.seq_len + 1},
        "tokenizer.json": tokenizer_json(tokenizer),
        "tokenizer_config.json": _tokenizer_config(tokenizer, options.seq_len),
    }
    files = {
        folder / name: json.dumps(plain, indent=1).encode() for name, plain in settings.items()
    }
    files[folder / _WEIGHTS_FILE] = save(dict(weights), {"format": "pt"})
    folder.mkdir(exist_ok=True)
    write_together(files)


def _check_folder(folder: Path, *, force: bool) -> None:
    if folder.is_file() or not folder.parent.is_dir():
        raise InputError(
            f"{folder} is a file, or the folder above it is missing.", "Name a folder to write."
        )
    weights = folder / _WEIGHTS_FILE
    if weights.exists() and not (folder / _CONFIG_FILE).exists():  # as in a run's own folder
        raise InputError(f"That would overwrite the checkpoint {weights}.", "Name another folder.")
    if folder.is_dir() and any(folder.iterdir()) and not force:
        raise InputError(f"{folder} is not empty.", "Pick another, or write into it with --force.")


# The model.


def _check_architecture(checkpoint: Checkpoint) -> TransformerOptions:
    """Refuse any model but one of Llama's shape, and name the keys that would give it that."""
    kind = checkpoint.description.model.get("kind")
    if kind != "transformer":
        needed = {"kind": "transformer"} | _keys_to_set(TransformerOptions())
        raise _refusal(f"This model is of kind {kind}, and only Llama's shape exports.", needed)
    options = checkpoint.options()
    assert isinstance(options, TransformerOptions)
    if needed := _keys_to_set(options):
        raise _refusal("This transformer does not have Llama's shape.", needed)
    return options


def _keys_to_set(options: TransformerOptions) -> dict[str, object]:
    needed = {key: value for key, value in _LLAMA_OPTIONS.items() if getattr(options, key) != value}
    if options.head_size % 2:  # Llama's RoPE rotates every feature, in pairs
        needed["d_model"] = options.heads * (options.head_size + 1)
        needed["n_heads"] = options.heads
    return needed


def _refusal(cause: str, needed: dict[str, object]) -> InputError:
    sets = " ".join(f"--set model.{key}={str(value).lower()}" for key, value in needed.items())
    return InputError(cause, f"For transformers, train it with: {sets}")


def _llama_config(options: TransformerOptions, vocab_size: int, eos: int | None) -> dict[str, Any]:
    """`config.json`. `eos` is the token that ends a document."""
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": vocab_size,
        "hidden_size": options.d_model,
        "intermediate_size": options.hidden,
        "num_hidden_layers": options.n_layers,
        "num_attention_heads": options.heads,
        "num_key_value_heads": options.heads,
        "head_dim": options.head_size,
        "max_position_embeddings": options.seq_len,
        "hidden_act": "silu",
        "rms_norm_eps": _NORM_EPS,
        "rope_theta": _ROPE_BASE,
        "attention_bias": False,
        "mlp_bias": False,
        "tie_word_embeddings": options.tied,
        # Left out, these two would be Llama's own 1 and 2, which are ordinary tokens here.
        "bos_token_id": None,
        "eos_token_id": eos,
        "dtype": "float32",
    }


def _llama_weights(options: TransformerOptions, tensors: Arrays, vocab_size: int) -> Arrays:
    """Our weights are [in, out] and PyTorch's are [out, in], so each is transposed."""
    weights = {
        "model.embed_tokens": tensors["embedding"][:vocab_size],
        "model.norm": tensors["norm.gain"][0],
    }
    if not options.tied:
        weights["lm_head"] = tensors["head.weight"].T[:vocab_size]
    for layer in range(options.n_layers):
        block = _block_weights(tensors, f"block{layer}", options.heads)
        weights |= {f"model.layers.{layer}.{name}": weight for name, weight in block.items()}
    return {f"{name}.weight": np.ascontiguousarray(weight) for name, weight in weights.items()}


def _block_weights(tensors: Arrays, block: str, heads: int) -> Arrays:
    query, key, value = np.split(tensors[f"{block}.qkv.weight"].T, 3)
    gate, up = np.split(tensors[f"{block}.up.weight"].T, 2)
    return {
        "input_layernorm": tensors[f"{block}.norm1.gain"][0],
        "self_attn.q_proj": _pairs_to_halves(query, heads),
        "self_attn.k_proj": _pairs_to_halves(key, heads),
        "self_attn.v_proj": value,
        "self_attn.o_proj": tensors[f"{block}.out.weight"].T,
        "post_attention_layernorm": tensors[f"{block}.norm2.gain"][0],
        "mlp.gate_proj": gate,
        "mlp.up_proj": up,
        "mlp.down_proj": tensors[f"{block}.down.weight"].T,
    }


def _pairs_to_halves(projection: Matrix, heads: int) -> Matrix:
    """Our RoPE rotates a head's features (2i, 2i + 1) together, and Llama's (i, i + half)."""
    outputs, inputs = projection.shape
    return projection.reshape(heads, -1, 2, inputs).swapaxes(1, 2).reshape(outputs, inputs)


# The tokenizer.


class _Pipeline(NamedTuple):
    """The parts of `tokenizer.json` that depend on the kind of tokenizer."""

    pre_tokenizer: Json | None
    model: Json
    decoder: Json


def _eos_token(tokenizer: Tokenizer) -> int | None:
    """The token that ends a document, if the vocabulary has one."""
    if isinstance(tokenizer, HfTokenizer):
        return tokenizer.end
    separator = SEPARATOR.encode()
    return tokenizer.pieces.index(separator) if separator in tokenizer.pieces else None


def tokenizer_json(tokenizer: Tokenizer) -> Json:
    """`tokenizer.json`, with the same token ids as `tokenizer`."""
    if isinstance(tokenizer, HfTokenizer):
        return tokenizer.parts()
    parts = _PIPELINES[tokenizer.kind](tokenizer)
    eos = _eos_token(tokenizer)
    # As a corpus is read: accents composed, and a newline for any line end.
    normalizers = [{"type": "NFC"}, _replace(r"\r\n?", "\n")]
    return {
        "version": "1.0",
        "added_tokens": [] if eos is None else [_added_token(SEPARATOR, eos)],
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "post_processor": None,
        **parts._asdict(),
    }


def _tokenizer_config(tokenizer: Tokenizer, context: int) -> Json:
    config: Json = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": context,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    if (eos := _eos_token(tokenizer)) is not None:
        added = tokenizer_json(tokenizer)["added_tokens"]
        config["eos_token"] = next(token["content"] for token in added if token["id"] == eos)
    return config


def _characters(tokenizer: Tokenizer) -> _Pipeline:
    """`<unk>` is named but absent, so a character that we lack is an error, and not dropped."""
    names = [piece.decode() for piece in tokenizer.pieces[: tokenizer.size]]
    return _Pipeline(None, _bpe_model(names, unk_token=_UNKNOWN), {"type": "Fuse"})


def _bytes(tokenizer: Tokenizer) -> _Pipeline:
    level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": False,
        "use_regex": False,
    }
    return _Pipeline(level, _bpe_model(_with_separator(BYTE_LEVEL, tokenizer)), level)


def _byte_pairs(tokenizer: Tokenizer) -> _Pipeline:
    """SentencePiece merges the pair that makes its highest-scoring piece, and lists those first."""
    from sentencepiece import SentencePieceProcessor

    assert isinstance(tokenizer, BpeTokenizer)
    processor = SentencePieceProcessor(model_proto=tokenizer.model)
    names = []
    mergeable = []
    for token in range(tokenizer.size):
        if processor.is_byte(token) or processor.is_unknown(token):
            names.append(processor.id_to_piece(token))
        else:
            names.append(tokenizer.pieces[token].decode())
            mergeable.append(names[-1])
    model = _bpe_model(_with_separator(names, tokenizer), _merges(mergeable), byte_fallback=True)
    decoder = _decoders({"type": "ByteFallback"}, {"type": "Fuse"})
    return _Pipeline(_matches_of(" *[^ ]+| +"), model, decoder)


def _merges(pieces: Sequence[str]) -> list[tuple[str, str]]:
    """The BPE merges: every split of a piece into two other pieces."""
    known = set(pieces)
    halves = ((piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece)))
    return [(left, right) for left, right in halves if left in known and right in known]


def _words(tokenizer: Tokenizer) -> _Pipeline:
    names = [piece.decode().removeprefix(" ") for piece in tokenizer.pieces[: tokenizer.size]]
    model = {"type": "WordLevel", "vocab": _numbered(names), "unk_token": _UNKNOWN}
    # The \s of `tokenizers` matches fewer characters than Python's does.
    spaces = "".join(filter(str.isspace, map(chr, range(sys.maxunicode + 1))))
    decoder = _decoders(
        {"type": "WordPiece", "prefix": "\0", "cleanup": False},  # a space between any two
        {"type": "Fuse"},
        _replace(rf" (?=\n|{re.escape(SEPARATOR)})|(?<=\n) ", ""),
    )
    return _Pipeline(_matches_of(f"[^{spaces}]+|\n"), model, decoder)


_PIPELINES: dict[str, Callable[[Tokenizer], _Pipeline]] = {
    "char": _characters,
    "byte": _bytes,
    "bpe": _byte_pairs,
    "word": _words,
}


def _with_separator(names: Sequence[str], tokenizer: Tokenizer) -> list[str]:
    eos = _eos_token(tokenizer)
    return [SEPARATOR if token == eos else name for token, name in enumerate(names)]


def _numbered(names: Sequence[str]) -> dict[str, int]:
    return {name: token for token, name in enumerate(names)}


def _bpe_model(names: Sequence[str], merges: Iterable[tuple[str, str]] = (), **more: Any) -> Json:
    return {"type": "BPE", "vocab": _numbered(names), "merges": list(merges), **more}


def _added_token(content: str, token: int) -> Json:
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {"id": token, "content": content, "special": True, **flags}


def _matches_of(pattern: str) -> Json:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Removed", "invert": True}


def _replace(pattern: str, content: str) -> Json:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}


def _decoders(*steps: Json) -> Json:
    return {"type": "Sequence", "decoders": list(steps)}
