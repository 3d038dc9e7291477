"""A causal model of `transformers`, on the torch engine.

Its checkpoint holds its `config.json` as one more tensor, so it opens without the network. Only
architectures that are part of `transformers` are built: see `_architecture`.
"""

import inspect
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn

from agpt_core.base.arrays import Floats, Tokens, Windows
from agpt_core.base.errors import AgptError, InputError
from agpt_core.base.workspace import Arrays, json_array, json_value
from agpt_core.models.base import Decoder, LanguageModel, VocabularyGrowth
from agpt_core.models.checkpoint import TRAINER_PREFIX, Checkpoint, Description
from agpt_core.models.kinds import HF_KIND, HfOptions
from agpt_core.models.pytorch.model import ParamGroup, TorchModel, to_arrays
from agpt_core.nn.batch import Batch
from agpt_core.text.hub import TOKENIZER_FILE, require
from agpt_core.text.tokenizers import HfTokenizer, read_tokenizer_json

_CONFIG = "config"
_CAUSAL_HINT = "Name a model that predicts the next token, such as hf:distilbert/distilgpt2."
_PROBED_TOKENS = 8


class HfModel(TorchModel):
    """It has a module once `load` has given it its config and weights."""

    module: "_Logits"

    def __init__(self, options: HfOptions, vocab_size: int, device: str = "cpu") -> None:
        require("transformers", "hf", "A pretrained model")
        super().__init__(options, vocab_size, device)

    def is_pretrained(self) -> bool:
        return True

    def initialize(self, seed: int, scheme: str) -> None:
        """It has no random start: `load` builds its module afresh."""

    def weights(self) -> dict[str, Tensor]:
        return _weights(self.module.network)

    def tensors(self) -> Arrays:
        return {**super().tensors(), _CONFIG: self._config}

    def load(self, tensors: Arrays) -> None:
        with _quietly("transformers cannot build its model"):
            self._config = np.array(tensors[_CONFIG])
            weights = {
                name: torch.tensor(array)
                for name, array in tensors.items()
                if name != _CONFIG and not name.startswith(TRAINER_PREFIX)
            }
            config = _architecture("Its model", json_value(self._config))
            network = _load_network("Its model", None, config, state_dict=weights)
        if _vocab_size(network) != self.vocab_size:
            raise InputError("Its model and its vocabulary differ in size.")
        self.module = _Logits(network).to(self.device).eval()

    def load_grown(self, tensors: Arrays, growth: VocabularyGrowth) -> None:
        LanguageModel.load_grown(self, tensors, growth)

    def param_groups(self) -> dict[ParamGroup, list[nn.Parameter]]:
        network = self.module.network
        tables = {layer.weight for layer in network.modules() if isinstance(layer, nn.Embedding)}
        tables.add(network.get_output_embeddings().weight)
        groups: dict[ParamGroup, list[nn.Parameter]] = {"hidden": [], "table": [], "vector": []}
        for weight in network.parameters():
            if weight in tables or weight.ndim > 2:
                groups["table"].append(weight)
            else:
                groups["hidden" if weight.ndim == 2 else "vector"].append(weight)
        return groups

    def _forward(self, batch: Batch, inputs: Windows, last: int) -> Tensor:
        self.set_training(False)
        return self.module(self._tokens(inputs), last)

    def decoder(self) -> Decoder:
        return _KVCacheDecoder(self)


class _Logits(nn.Module):
    """From [batch, length] tokens to their logits, as the engine expects of a module."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network
        self.arguments = set(inspect.signature(network.forward).parameters)

    def forward(self, tokens: Tensor, last: int = 0) -> Tensor:
        """`last` keeps that many final positions, and 0 keeps all."""
        return self.output(tokens, last, use_cache=False).logits[:, -last:]

    def output(self, tokens: Tensor, last: int, **more: Any) -> Any:
        if "logits_to_keep" in self.arguments:  # the output layer is half of a small model's work
            more["logits_to_keep"] = last
        return self.network(input_ids=tokens, return_dict=True, **more)


class _KVCacheDecoder(Decoder):
    """Keeps the model's own cache. A full context restarts from its later half, as scoring does."""

    model: HfModel

    def __init__(self, model: HfModel) -> None:
        super().__init__(model)
        self.length = 0
        """How many positions the model has read."""
        self._cache: Any = None

    def feed(self, tokens: Tokens) -> Floats:
        model = self.model
        self.append(tokens)
        self.length += len(tokens)
        if self.length > model.context:
            self._cache = None
            self.length = min(model.context, model.context // 2 + len(tokens))
        unread = self.tokens[-self.length :] if self._cache is None else tokens
        model.set_training(False)
        with model.explaining_errors(), torch.no_grad():
            output = model.module.output(
                model._tokens(unread[None]), 1, use_cache=True, cache=self._cache
            )
        self._cache = output.get("cache")  # without one, each token rereads the window
        return output.logits[0, -1].cpu().numpy()


def check_architecture(name: str, config_file: Path) -> Any:
    """The config of a causal model that `transformers` has the code for."""
    with _quietly(f"Cannot read the {config_file.name} of {name}"):
        return _architecture(name, json.loads(config_file.read_bytes()))


def to_checkpoint(name: str, origin: str, folder: Path, config: Any) -> Checkpoint:
    """The model in `folder`, with its tokenizer. What it was trained on is recorded as unknown."""
    with _quietly(f"transformers cannot load {name}"):
        text_config = config.get_text_config()
        tokenizer = HfTokenizer.of_model(
            read_tokenizer_json(folder / TOKENIZER_FILE),
            text_config.vocab_size,
            getattr(text_config, "bos_token_id", None),
            getattr(text_config, "eos_token_id", None),
        )
        network = _load_network(name, folder, config, use_safetensors=True, local_files_only=True)
        most = getattr(text_config, "max_position_embeddings", None) or -1
        _check_causal(name, _Logits(network), min(most, _PROBED_TOKENS))
        stored = _without_code(json.loads(network.config.to_json_string(use_diff=False)))
    default = HfOptions().seq_len
    options = HfOptions(
        seq_len=min(most, default) if most > 0 else default,
        pretrained=origin,
        parameters=sum(weight.numel() for weight in network.parameters()),
        max_seq_len=most if most > 0 else None,
    )
    description = Description(
        model={"kind": HF_KIND, **options.model_dump()},
        vocab_size=tokenizer.size,
        tokenizer=tokenizer.describe(),
    )
    return Checkpoint(description, to_arrays(_weights(network)) | {_CONFIG: json_array(stored)})


def _architecture(name: str, keys: dict[str, Any]) -> Any:
    """A config from its JSON, which can pick a class of `transformers` and nothing else."""
    from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING

    if _names_timm(keys):  # which fetches and unpickles whatever its arguments name
        raise InputError(f"{name} is, or holds, an image model of timm.", _CAUSAL_HINT)
    kind = keys.get("model_type")
    if kind not in CONFIG_MAPPING:
        raise InputError(
            f"{name} is of type {kind!r}, which this version of transformers has no code for.",
            "Upgrade transformers. agpt never runs a model's own code.",
        )
    if keys.get("quantization_config"):
        raise InputError(f"{name} is quantized.", "Name the model that it was made from.")
    config = CONFIG_MAPPING[kind].from_dict(_without_code(keys))
    is_masked = any(built.endswith("ForMaskedLM") for built in config.architectures or ())
    if is_masked or config.is_encoder_decoder or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise InputError(f"{name} is not a causal language model, but a {kind}.", _CAUSAL_HINT)
    return config


def _names_timm(keys: Any) -> bool:
    if not isinstance(keys, dict):
        return False
    is_wrapper = str(keys.get("model_type")).startswith("timm")
    has_arguments = "architecture" in keys or "model_args" in keys
    return is_wrapper or has_arguments or any(map(_names_timm, keys.values()))


def _without_code(keys: Any) -> Any:
    """A config without the keys that name code, files or the Hub's kernels and backbones."""
    if not isinstance(keys, dict):
        return keys
    named = ("auto_map", "custom_pipelines", "quantization_config", "transformers_weights")
    endings = ("_implementation", "backbone")
    return {
        key: _without_code(value)
        for key, value in keys.items()
        if not (key in named or key.startswith("_") or key.endswith(endings))
    }


def _load_network(name: str, folder: Path | None, config: Any, **source: Any) -> Any:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    # A model may fetch a kernel as it is built, whatever `use_kernels` and USE_HUB_KERNELS say.
    # RWKV does, and falls back to PyTorch.
    refusal = ImportError("agpt runs no kernel from the Hub")
    with patch("transformers.integrations.hub_kernels.get_kernel", side_effect=refusal):
        network, found = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(
            folder,
            config=config,
            dtype=torch.float32,
            output_loading_info=True,
            use_kernels=False,  # by default it may swap layers for code from the Hub
            **source,
        )
    if missing := sorted(found["missing_keys"]):  # which transformers would fill at random
        lacking = f"it lacks {len(missing)} of its weights, such as {missing[0]}"
        raise InputError(
            f"{name} is not a complete causal language model: {lacking}.", _CAUSAL_HINT
        )
    return network


@torch.no_grad()
def _check_causal(name: str, module: _Logits, length: int) -> None:
    """An encoder has a causal class too, which reads ahead unless its config says otherwise."""
    tokens = torch.arange(length if length > 1 else _PROBED_TOKENS) % _vocab_size(module.network)
    changed = torch.cat((tokens[:-1], (tokens[-1:] + 1) % _vocab_size(module.network)))
    first, second = module(torch.stack((tokens, changed)))[:, :-1]
    if (first - second).abs().max() > 1e-4 * first.std():
        raise InputError(
            f"{name} is not a causal language model: it sees future tokens.", _CAUSAL_HINT
        )


def _vocab_size(network: Any) -> int:
    return network.config.get_text_config().vocab_size


def _weights(network: Any) -> dict[str, Tensor]:
    """Tied weights are held once, under their first name."""
    first_names: dict[int, str] = {}
    state = network.state_dict(keep_vars=True)
    for name, weight in state.items():
        first_names.setdefault(id(weight), name)
    return {name: state[name].detach() for name in first_names.values()}


@contextmanager
def _quietly(failure: str) -> Iterator[None]:
    """Without the progress bars and advice of `transformers`, and with its errors as messages."""
    from transformers.utils import logging

    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    logging.disable_progress_bar()
    try:
        yield
    except AgptError:
        raise
    except Exception as error:  # noqa: BLE001 (a damaged file can raise anything)
        reason = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}".rstrip(".")
        raise InputError(f"{failure}. {reason}.", "Download or save it again.") from None
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()
