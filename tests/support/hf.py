"""Tiny random models of `transformers`, and a plain program that scores with one.

Importing this skips a test file if `transformers` is missing.
"""

import math

import pytest

from tests.support import prose

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

CONTEXT = 32


def byte_level():
    """As GPT-2's."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=["<|endoftext|>", "<s>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([prose(5000) + " 三國三囚 éa " * 50], trainer)
    return tokenizer


def save_model(folder, model_type="gpt2", saving=None, **keys):
    """Its weights are large enough that a prediction depends on its context."""
    shape = {
        "vocab_size": 400,
        "hidden_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "max_position_embeddings": CONTEXT,
        "initializer_range": 0.2,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **shape | keys)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder, **saving or {})
    byte_level().save(str(folder / "tokenizer.json"))
    return folder


def plain_model(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


@torch.no_grad()
def plain_bits(model, tokens, context):
    """Of the tokens after the start token, in windows that advance half a context."""
    tokens = torch.tensor([model.config.bos_token_id, *tokens])
    done, nats = 1, 0.0
    while done < len(tokens):
        stop = min(len(tokens), done + (context if done == 1 else context // 2))
        logits = model(tokens[max(0, stop - 1 - context) : stop - 1][None]).logits[0]
        loss = torch.nn.functional.cross_entropy
        nats += loss(logits[done - stop :], tokens[done:stop], reduction="sum").item()
        done = stop
    return nats / math.log(2)
