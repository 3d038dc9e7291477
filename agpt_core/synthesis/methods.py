"""The registry of synthesis methods, and the built-in ones. This loads no numba."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from pydantic import Field

from agpt_core.base.limits import MAX_SYNTHETIC_TOKENS
from agpt_core.base.options import Component, Options, Registry

_BRIDGE_BATCH_ROWS = 8 * 256  # a batch, and the temporaries of its loss


class WalkOptions(Options):
    """The keys of `[synth]` that every method has. Subclass it to add a method's own.

    Example:
        >>> class CapitalOptions(WalkOptions):
        ...     reach: int = Field(16, ge=1, description="How far back to look.")
        >>> CapitalOptions(tokens=1000).reach
        16
    """

    tokens: int = Field(
        10_000_000, ge=1, le=MAX_SYNTHETIC_TOKENS, description="The synthetic corpus's length."
    )
    layout: Literal["stream", "aligned"] = Field(
        "stream", description="One unbroken walk, or a restart from the root every seq_len tokens."
    )
    marker: bool = Field(False, description="Emit a reserved token at each transition.")

    def working_bytes(self, vocab_size: int) -> int:
        """The memory that grows with the vocabulary, and not with the corpus."""
        return 0


class Variant(NamedTuple):
    """A setting that makes a method walk otherwise, and is worth a preview of its own."""

    name: str
    summary: str
    options: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Method(Component):
    """A value of `synth.method`. Pass it to `METHODS.register`.

    Args:
        name: What presets call it.
        summary: One line for the help and the TUI.
        code: `code(source, options)` returns a `Router`. It may be a lazy "module:name" path.
        options: Its keys of `[synth]`, as a subclass of `WalkOptions`.
        bytes_per_token: The peak memory of its tables for each corpus token, beside the trie's.
        variants: Settings that get a preview of their own.

    Example:
        >>> from agpt_core.synthesis.walk import Routes
        >>> def short(source, options):
        ...     return Routes(source.trie, stop=2, target=source.symbols_at(2))
        >>> METHODS.register(Method(name="short", summary="Walk two symbols.", code=short)).name
        'short'
    """

    options: type[WalkOptions] = WalkOptions
    bytes_per_token: int = 20
    variants: tuple[Variant, ...] = ()


NO_METHOD = "none"
FROM_FILE = "file"

METHODS: Registry[Method] = Registry("synth.method", reserved=(NO_METHOD, FROM_FILE))


class WrapOptions(WalkOptions):
    """The keys of `synth.method = "wrap"`, as in `WrapOptions(space_cut=True)`."""

    space_cut: bool = Field(False, description="End a walk at the last space in its leaf's edge.")


class WormholeOptions(WalkOptions):
    tunnel: Literal["walk", "skip"] = Field(
        "walk",
        description="Whether to emit the edge (tunnel) of a leaf with one next symbol (a cap).",
    )


class BridgeOptions(WalkOptions):
    candidates: int = Field(
        1024,
        ge=1,
        le=16_384,
        description="How many of the most frequent nodes are candidates for re-entry.",
    )
    d_k: int = Field(16, ge=1, le=256, description="The width of the bridge's queries and keys.")
    cycle_weight: float = Field(0.03, ge=0, description="λ, the cycle consistency loss's weight.")
    cycle_smoothing: float = Field(
        10.0, gt=0, description="Pseudo-counts of the unigram distribution that BayesInv gets."
    )
    tail_symbols: int = Field(
        6, ge=0, le=8, description="How many of the tail's last symbols a query sees."
    )
    bridge_steps: int = Field(4000, ge=1, le=10**7, description="Steps that train the bridge.")
    bridge_lr: float = Field(0.15, gt=0, le=10, description="The bridge's peak learning rate.")

    def unused(self) -> set[str]:
        return set() if self.cycle_weight else {"cycle_smoothing"}

    def working_bytes(self, vocab_size: int) -> int:
        """For each symbol: the candidates' P_out, a batch's distributions, and W_q and W_k."""
        weights = (self.tail_symbols + 2) * self.d_k
        return 4 * vocab_size * (self.candidates + _BRIDGE_BATCH_ROWS + 5 * weights)


METHODS.register(
    Method(
        name="wrap",
        summary="Emit the tunnel, then re-enter at the symbol that follows it.",
        options=WrapOptions,
        code="agpt_core.synthesis.wrap:wrap",
        bytes_per_token=4,
        variants=(
            Variant(
                "space_cut",
                "Stop at the last space in the leaf's edge, and re-enter there.",
                {"space_cut": True},
            ),
        ),
    )
)
METHODS.register(
    Method(
        name="wormhole-v1",
        summary="Jump from a cap to the root's child for the cap's head.",
        options=WormholeOptions,
        code="agpt_core.synthesis.wormholes:by_cap_head",
        bytes_per_token=5,
        variants=(
            Variant(
                "skip", "Jump at the cap's head, and leave its tunnel out.", {"tunnel": "skip"}
            ),
        ),
    )
)
METHODS.register(
    Method(
        name="wormhole-v2",
        summary="Jump from a cap to the root's child for its boundary symbol.",
        options=WormholeOptions,
        code="agpt_core.synthesis.wormholes:by_boundary",
        bytes_per_token=7,
        variants=(
            Variant(
                "skip", "Jump to the boundary symbol, and leave the tunnel out.", {"tunnel": "skip"}
            ),
        ),
    )
)
METHODS.register(
    Method(
        name="suffix-link",
        summary="Re-enter at the longest tail of the output that still branches.",
        code="agpt_core.synthesis.suffix_link:suffix_link",
        bytes_per_token=14,
    )
)
METHODS.register(
    Method(
        name="attention-bridge",
        summary="Re-enter at an internal node that a trained attention picks.",
        options=BridgeOptions,
        code="agpt_core.synthesis.attention_bridge:attention_bridge",
        bytes_per_token=255,
    )
)
