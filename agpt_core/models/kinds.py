"""The values of `model.kind`: their registry, and the built-in ones' options. It loads no numba."""

from dataclasses import dataclass, field, replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from agpt_core.base.errors import InputError
from agpt_core.base.limits import MAX_CONTEXT, MAX_DEPTH
from agpt_core.base.options import Component, Options, Registry
from agpt_core.counts.contexts import CACHE_SPECS, COUNTING_BYTES, SHORTLIST, CacheSpec

EngineName = Literal["numba", "torch"]


_MAX_PRIOR = 32
_WORDS_SAMPLED = 256
_MAX_RECENT = 10**9
_MAX_RECENT_WORDS = 100_000  # each window recounts them
_Width = Annotated[int, Field(ge=1, le=8192, description="The width of a token's embedding.")]
_Hidden = Annotated[int, Field(ge=1, le=32_768, description="The width of the MLP's hidden layer.")]


def torch_is_missing(needed_by: str) -> InputError:
    return InputError(
        f"{needed_by} needs PyTorch, which is not installed.",
        'Install the torch extra. In agpt\'s folder: pip install ".[torch]".',
    )


def words_need_numba() -> InputError:
    return InputError(
        'model.contexts = "words" runs on the numba engine only.',
        'Leave train.engine and train.device unset, or set model.contexts = "basic".',
    )


class ModelOptions(Options):
    """A kind's own keys of `[model]`. Subclass it to add some, each a pydantic field.

    Example:
        >>> class GruOptions(ModelOptions):
        ...     d_model: int = Field(64, ge=1, description="The hidden state's width.")
        >>> GruOptions(d_model=96).seq_len
        128
    """

    seq_len: int = Field(
        128,
        ge=1,
        le=MAX_CONTEXT,
        description="The context length, in tokens.",
    )

    @property
    def builds(self) -> bool:
        """Whether the model's `build` derives a fixed structure from the corpus."""
        return False

    @property
    def counts_its_text(self) -> bool:
        """Whether `build` counts the training text, and so must run again after a `load`."""
        return False

    @property
    def cross_fits(self) -> bool:
        """Whether each part of the training text is predicted from the other parts' counts."""
        return False

    @property
    def table_order(self) -> int:
        """The order of its n-gram tables, or 0. Their memory is measured on the text."""
        return 0

    @property
    def more_code(self) -> list[str]:
        """Modules that the model imports for these options, beside its kind's `code`."""
        return []

    def fixed(self) -> dict[str, object]:
        """The keys that a checkpoint fixes, with the values in effect. A run may set the others."""
        return self.model_dump(exclude={"seq_len"})

    def weight_count(self, vocab_size: int) -> int:
        """A lower bound on its weights, for memory estimates and for checking a checkpoint."""
        return 0

    def flops_per_token(self, parameters: int, vocab_size: int) -> int:
        """Training FLOPs for one token: 6N, for N parameters (Kaplan et al., 2020)."""
        return 6 * parameters

    def default_sampled(self) -> int | None:
        """Its default for `train.sampled`, or None if it has no sampled softmax."""
        return None

    def flops_saved(self, vocab_size: int, sampled: int) -> int:
        """By how much `train.sampled` lowers `flops_per_token`."""
        return 0

    def sampling_bytes(self, vocab_size: int, rows: int, sampled: int) -> int:
        """What a training step adds to `working_bytes`, for this `train.sampled`."""
        return 0

    def counting_flops(self, tokens: int) -> int:
        """For its one pass over a training text of `tokens`: an addition for each count."""
        return 0

    def index_bytes(self, tokens: int) -> int:
        """The size of an index of that text, which training reads and no checkpoint holds."""
        return 0

    def working_bytes(self, vocab_size: int, rows: int, tokens: int) -> int:
        """The estimated memory beside the weights, for `rows` positions of a text of `tokens`."""
        return 0


@dataclass(frozen=True, kw_only=True)
class EngineComponent(Component):
    """A component whose code is written for one training engine, or for both."""

    role: ClassVar[str]
    """What messages call it."""
    engine: EngineName = "numba"
    """The one that `code` runs on."""
    torch_code: str | None = None
    """A lazy path to the same thing on the torch engine, if `code` is for the other."""

    def on(self, engine: EngineName) -> Self:
        """This component, with the code that runs on `engine`."""
        if engine == self.engine:
            return self
        if engine == "torch" and self.torch_code is not None:
            return replace(self, engine=engine, code=self.torch_code)
        raise InputError(
            f"The {self.role} {self.name!r} runs on the {self.engine} engine only.",
            "Set train.engine and train.device only in the other arms.",
        )


@dataclass(frozen=True, kw_only=True)
class ModelKind(EngineComponent):
    """A value of `model.kind`. Pass it to `MODELS.register`.

    Args:
        name: What presets call it.
        summary: One line for the help and the TUI.
        code: The model's class, or a lazy "module:name" path to it. It is called as
            `code(options, vocab_size)`.
        options: Its keys of `[model]`, as a subclass of `ModelOptions`.
        neural: True for a `NeuralModel` or another `GradientModel`, and false for a `CountModel`.
        engine: The engine that `code` runs on.
        torch_code: A lazy path to the same model on the torch engine, if `code` is for numba.
        unused_train_keys: Keys of `[train]` that have no effect on it.
        train_defaults: Its own defaults for keys of `[train]`.

    Example:
        >>> code = "agpt_core.models.trigram:TrigramMlp"
        >>> kind = ModelKind(name="mine", summary="An MLP.", code=code, options=TrigramOptions)
        >>> MODELS.register(kind).name
        'mine'
    """

    role = "model"
    options: type[ModelOptions] = ModelOptions
    neural: bool = True
    unused_train_keys: tuple[str, ...] = ()
    train_defaults: dict[str, object] = field(default_factory=dict, compare=False)


MODELS: Registry[ModelKind] = Registry("model.kind")


class TransformerOptions(ModelOptions):
    """The keys of `model.kind = "transformer"`. Each field's description says what it sets.

    Example:
        >>> options = TransformerOptions(d_model=128, n_layers=4, mlp="swiglu", prior=7)
        >>> options.heads, options.head_size, options.hidden
        (8, 16, 512)
    """

    d_model: _Width = 64
    n_layers: int = Field(2, ge=1, le=128, description="Transformer blocks.")
    n_heads: int | None = Field(
        None,
        ge=1,
        description="Attention heads. By default, as many as divide d_model with a head size of "
        "at least 16.",
    )
    norm: Literal["layer", "rms"] = Field("layer", description="LayerNorm or RMSNorm.")
    mlp: Literal["relu", "relu2", "gelu", "swiglu"] = Field(
        "relu", description="The MLP's activation. relu2 is ReLU squared."
    )
    mlp_ratio: float = Field(
        4.0, gt=0, le=64, description="The MLP's hidden width, as a multiple of d_model."
    )
    bias: bool = Field(True, description="Give linear layers and LayerNorm a bias.")
    tied: bool = Field(False, description="Tie the input and output embeddings.")
    prior: int = Field(
        0,
        ge=0,
        le=_MAX_PRIOR,
        description="The order of a Kneser-Ney n-gram model whose predictions the network "
        "refines. 0 is off.",
    )
    recent: int = Field(
        0,
        ge=0,
        le=_MAX_RECENT,
        description="The length in tokens of an n-gram cache over the preceding text. 0 is off.",
    )
    contexts: Literal["basic", "rich", "words", "rich-v1"] = Field(
        "basic",
        description="The contexts that the n-gram cache matches. basic has four n-gram lengths. "
        "rich has sixteen contexts of tokens, words and lines, and needs a prior. words suits "
        "large vocabularies, and defaults to prior = 5, recent = 2000 and train.sampled = 256. "
        "rich-v1 is rich as in 0.2.0.",
    )

    @model_validator(mode="before")
    @classmethod
    def _words_bring_their_counts(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("contexts") == "words":
            return {"prior": 5, "recent": 2000} | values
        return values

    @property
    def reads_words(self) -> bool:
        return self.contexts == "words"

    @property
    def has_one_table(self) -> bool:
        return self.tied or self.reads_words

    def shortlist(self, vocab_size: int) -> int:
        """How many of a position's likeliest tokens it reads."""
        return min(SHORTLIST, vocab_size) if self.reads_words else 0

    @property
    def heads(self) -> int:
        if self.n_heads:
            return self.n_heads
        counts = range(1, self.d_model // 16 + 1)
        return max((count for count in counts if self.d_model % count == 0), default=1)

    @property
    def head_size(self) -> int:
        return self.d_model // self.heads

    @property
    def hidden(self) -> int:
        """The MLP's hidden width."""
        return max(1, round(self.mlp_ratio * self.d_model))

    @property
    def up_width(self) -> int:
        """The output width of the MLP's first layer. For SwiGLU it holds the gate and the value."""
        return 2 * self.hidden if self.mlp == "swiglu" else self.hidden

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.d_model % self.heads:
            raise ValueError(f"n_heads = {self.heads} must divide d_model = {self.d_model}")
        return self

    @model_validator(mode="after")
    def _weighted_cache_has_a_prior(self) -> Self:
        if self.reads_words and self.recent > _MAX_RECENT_WORDS:
            raise ValueError(f'with contexts = "words", recent is at most {_MAX_RECENT_WORDS:,}')
        needs_prior = self.reads_words or (self.recent and self.cache_spec.weighted)
        if needs_prior and not self.prior:
            raise ValueError(f'contexts = "{self.contexts}" needs a prior, such as prior = 7')
        return self

    @property
    def cache_spec(self) -> CacheSpec:
        return CACHE_SPECS[self.contexts]

    @property
    def counts_its_text(self) -> bool:
        return bool(self.prior or self.recent)

    @property
    def cross_fits(self) -> bool:
        return bool(self.prior)

    @property
    def table_order(self) -> int:
        return self.prior

    @property
    def more_code(self) -> list[str]:
        if self.reads_words:
            return ["agpt_core.counts.words", "agpt_core.nn.sampled"]
        return ["agpt_core.counts.layers"] if self.counts_its_text else []

    def unused(self) -> set[str]:
        if self.reads_words:
            return {"tied"}
        return set() if self.recent else {"contexts"}

    def fixed(self) -> dict[str, object]:
        return super().fixed() | {"n_heads": self.heads}

    def weight_count(self, vocab_size: int) -> int:
        block = 4 * self.d_model + self.up_width + self.hidden
        if self.reads_words:
            return (self.n_layers * block + vocab_size + 2 * self.d_model) * self.d_model
        tables = 1 if self.tied else 2
        if self.prior:
            tables += 1
        if self.recent:
            tables += len(self.cache_spec.contexts)
        return (self.n_layers * block + tables * vocab_size) * self.d_model

    def flops_per_token(self, parameters: int, vocab_size: int) -> int:
        """Looking up a row is free, and causal attention reads half a context on average."""
        block = 4 * self.d_model + self.up_width + self.hidden + self.seq_len
        network = 6 * (self.n_layers * block + vocab_size) * self.d_model
        return network + self._counts_flops(vocab_size)

    def _counts_flops(self, vocab_size: int) -> int:
        """The products of `counts.layers`. Counts get no gradient, so theirs cost 4, and not 6."""
        if self.reads_words:
            layers = 6 * (2 * self.d_model + self._word_features)
            inputs = 4 * (self.shortlist(vocab_size) + 2 * self.prior + 1)
            return (layers + inputs) * self.d_model + 4 * self._word_features * vocab_size
        inputs = gates = gated = 0
        if self.prior:
            inputs, gates, gated = vocab_size + self.prior, 1, vocab_size
        if self.recent:
            spec = self.cache_spec
            followers = spec.typical_followers(vocab_size)
            inputs += followers + len(spec.contexts) * spec.summary_width
            gates += len(spec.contexts) * spec.strengths
            gated += followers * spec.strengths
        return (4 * inputs + 6 * gates) * self.d_model + 4 * gated

    def default_sampled(self) -> int:
        return _WORDS_SAMPLED if self.reads_words else 0

    def flops_saved(self, vocab_size: int, sampled: int) -> int:
        skipped = vocab_size - self._columns(vocab_size, sampled)
        return max(0, skipped) * (6 * self.d_model + 4 * self._word_features)

    @property
    def _word_features(self) -> int:
        """How many gated features each token's logit has."""
        return (7 if self.recent else 2) if self.reads_words else 0

    def sampling_bytes(self, vocab_size: int, rows: int, sampled: int) -> int:
        """The sum of the shards' rows, and each column's logit and features."""
        if not (sampled or self.reads_words):
            return 0
        dense_counts = vocab_size if self.counts_its_text and not self.reads_words else 0
        per_row = self._columns(vocab_size, sampled) * (1 + self._word_features) + dense_counts
        return 4 * (2 * vocab_size * self.d_model + rows * (per_row + 8 * self.d_model))

    def _columns(self, vocab_size: int, sampled: int) -> int:
        """How many logits a row of a training step has."""
        return min(sampled or vocab_size, vocab_size) + self.shortlist(vocab_size) + 1

    def counting_flops(self, tokens: int) -> int:
        return (self.prior + self._indexed_contexts) * tokens

    def index_bytes(self, tokens: int) -> int:
        return 4 * self._indexed_contexts * tokens

    @property
    def _indexed_contexts(self) -> int:
        return len(self.cache_spec.contexts) if self.recent and not self.reads_words else 0

    def working_bytes(self, vocab_size: int, rows: int, tokens: int) -> int:
        mlp = self.hidden if self.mlp == "relu" else self.hidden + self.up_width
        block = 8 * self.d_model + mlp
        total = 4 * rows * ((self.n_layers + 1) * block + vocab_size)
        return total + self._counts_bytes(vocab_size, rows, tokens)

    def _counts_bytes(self, vocab_size: int, rows: int, tokens: int) -> int:
        followers = 0
        if self._indexed_contexts:
            followers = self.cache_spec.working_bytes(self.recent, vocab_size, rows, tokens)
        if not self.prior:
            return followers
        return 4 * rows * vocab_size + COUNTING_BYTES * tokens + followers


class NgramOptions(ModelOptions):
    order: int = Field(7, ge=1, le=MAX_DEPTH, description="The n of the n-gram: 2 is a bigram.")
    smoothing: Literal["kneser-ney", "laplace"] = Field(
        "kneser-ney", description="Interpolated modified Kneser-Ney, or add-one smoothing."
    )

    def counting_flops(self, tokens: int) -> int:
        return self.order * tokens

    def working_bytes(self, vocab_size: int, rows: int, tokens: int) -> int:
        return COUNTING_BYTES * tokens

    @property
    def table_order(self) -> int:
        return self.order


class TrigramOptions(ModelOptions):
    d_model: _Width = 64
    hidden: _Hidden = 128

    def weight_count(self, vocab_size: int) -> int:
        return (vocab_size + self.hidden) * self.d_model + self.hidden * vocab_size

    def flops_per_token(self, parameters: int, vocab_size: int) -> int:
        return 6 * (parameters - vocab_size * self.d_model)  # the embedding is only looked up

    def working_bytes(self, vocab_size: int, rows: int, tokens: int) -> int:
        return 4 * rows * (vocab_size + 2 * self.hidden + 40 * self.d_model)


class GraphAttentionOptions(TrigramOptions):
    attention: Literal["geometric", "hybrid", "mixed", "windowed"] = Field(
        "hybrid",
        description="What a position attends to beside its token's neighbours: nothing "
        "(geometric), all earlier positions (hybrid), those at some positions only (mixed), "
        "or the last few (windowed).",
    )
    substrate: Literal["pmi", "transition", "random"] = Field(
        "pmi",
        description="The static embedding that defines a token's neighbours. random is the "
        "control.",
    )
    dimensions: int = Field(3, ge=2, le=256, description="The substrate's dimensions.")
    pmi_window: int = Field(
        1, ge=1, le=32, description="The co-occurrence window for PMI, in tokens."
    )
    neighbours: int = Field(4, ge=0, le=255, description="Neighbours of each token.")
    rope: bool = Field(True, description="Use rotary position embeddings (RoPE).")
    curvature: bool = Field(False, description="Add an edge's curvature, scaled, to its score.")
    plasticity: bool = Field(
        False, description="Add a learned bias for each edge to its attention score."
    )
    window: int = Field(4, ge=1, le=MAX_CONTEXT, description="Earlier positions, when windowed.")
    fraction: float = Field(
        0.25, ge=0, le=1, description="The share of positions with full attention, when mixed."
    )
    rule: Literal["stride", "random", "entropy"] = Field(
        "stride",
        description="How mixed picks those positions: evenly, at random, or by the highest "
        "next-token entropy.",
    )

    @property
    def builds(self) -> bool:
        return True

    def counting_flops(self, tokens: int) -> int:
        """Pairs are counted for the substrate, the curvature and the uncertainty."""
        distances = {"pmi": self.pmi_window, "transition": 1, "random": 0}
        return (distances[self.substrate] + 2) * tokens

    def fixed(self) -> dict[str, object]:
        """The same weights serve every mode of attention."""
        free = {"attention", "rope", "window", "fraction", "rule"}
        return {key: value for key, value in super().fixed().items() if key not in free}

    def unused(self) -> set[str]:
        unused = set() if self.attention == "mixed" else {"fraction", "rule"}
        if self.fraction in (0, 1):
            unused.add("rule")
        if self.attention == "geometric":  # all its keys are at the query's position
            unused.add("rope")
        if self.attention != "windowed":
            unused.add("window")
        if self.substrate != "pmi":
            unused.add("pmi_window")
        return unused

    def working_bytes(self, vocab_size: int, rows: int, tokens: int) -> int:
        return super().working_bytes(vocab_size, rows, tokens) + 40 * tokens + 100_000_000


HF_KIND = "hf"


class HfOptions(ModelOptions):
    """`model.init = "hf:NAME"` sets all of these, and fixes all but `seq_len`."""

    seq_len: int = Field(
        1024, ge=1, le=MAX_CONTEXT, description=ModelOptions.model_fields["seq_len"].description
    )
    pretrained: str | None = Field(
        None,
        description="The pretrained model's name and commit, or its folder and checksum. "
        "model.init sets it.",
    )
    parameters: int | None = Field(
        None, ge=1, description="Its parameter count. model.init sets it."
    )
    max_seq_len: int | None = Field(
        None, ge=1, description="The longest context that it can read. model.init sets it."
    )

    @model_validator(mode="after")
    def _fits_its_positions(self) -> Self:
        if self.max_seq_len and self.seq_len > self.max_seq_len:
            raise ValueError(f"seq_len must be at most this model's own {self.max_seq_len:,}")
        return self

    def weight_count(self, vocab_size: int) -> int:
        return self.parameters or 0

    def working_bytes(self, vocab_size: int, rows: int, tokens: int) -> int:
        """In GPT-2's shapes, a position has about parameters^(2/3) activations."""
        return 4 * rows * (2 * vocab_size + round(self.weight_count(vocab_size) ** (2 / 3)))


MODELS.register(
    ModelKind(
        name="transformer",
        summary="A pre-norm transformer with RoPE.",
        options=TransformerOptions,
        code="agpt_core.models.transformer:Transformer",
        torch_code="agpt_core.models.pytorch.transformer:TorchTransformer",
    )
)
MODELS.register(
    ModelKind(
        name="ngram",
        summary="Smoothed n-gram counts.",
        options=NgramOptions,
        code="agpt_core.models.ngram:Ngram",
        neural=False,
    )
)
MODELS.register(
    ModelKind(
        name="trigram-mlp",
        summary="An MLP over the last two tokens' embeddings.",
        options=TrigramOptions,
        code="agpt_core.models.trigram:TrigramMlp",
    )
)
MODELS.register(
    ModelKind(
        name="graph-attention",
        summary="One head of attention over a token's neighbours and, by mode, its context.",
        options=GraphAttentionOptions,
        code="agpt_core.models.graph_attention:GraphAttention",
    )
)
MODELS.register(
    ModelKind(
        name=HF_KIND,
        summary="A pretrained model of transformers, from model.init = hf:NAME.",
        options=HfOptions,
        code="agpt_core.models.pytorch.hf:HfModel",
        engine="torch",
        unused_train_keys=("dropout", "initialization"),  # its config has its own dropout
        # Muon at 0.02 would undo its pretraining in a few steps. A checkpoint is a gigabyte.
        train_defaults={
            "optimizer": "adamw",
            "lr": 5e-5,
            "batch_size": 1,
            "checkpoint_seconds": 300,
        },
    )
)
