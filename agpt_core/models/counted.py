"""The prior and the n-gram cache of a transformer, on either engine."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from agpt_core.base.arrays import Tokens, Windows
from agpt_core.base.workspace import Arrays, Workspace
from agpt_core.models.base import GradientModel
from agpt_core.nn.batch import Text

if TYPE_CHECKING:
    from agpt_core.counts.reader import Counts

_LONG_RECENT = 1 << 16  # a shorter one is indexed piece by piece, in bounded memory


class CountedModel(GradientModel):
    """A mixin that builds, indexes and stores `counts`. It goes before the engine's base class."""

    counts: "Counts | None" = None

    @property
    def reach(self) -> int:
        if not self.counts:
            return self.context
        return self.context - 1 + self.counts.lookback  # through its window's first position

    @property
    def short_histories(self) -> float:
        return self.counts.cache_spec.short_histories if self.counts and self.counts.recent else 0.0

    def set_token_bytes(self, pieces: Sequence[bytes]) -> None:
        if self.counts:
            self.counts.set_token_bytes(pieces)

    def build(self, tokens: Tokens, workspace: Workspace) -> None:
        if self.counts:
            self.counts.build(tokens, workspace)

    def index(self, tokens: Tokens, span: range, workspace: Workspace) -> None:
        if self.counts and self.counts.recent >= _LONG_RECENT:
            self.counts.index(tokens, span, workspace)

    def read(self, tokens: Tokens, span: range | None = None, *, training: bool = False) -> Text:
        if not self.counts:
            return super().read(tokens, span, training=training)
        return self.counts.read(tokens, span, training=training)

    def read_apart(self, windows: Windows) -> Text | None:
        return self.counts.read_apart(windows) if self.counts else super().read_apart(windows)

    # The engine's base class, next in the method resolution order, has the weights' part of these.

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = super().weight_shapes()  # type: ignore[safe-super]
        return shapes | (self.counts.token_shapes() if self.counts else {})

    def tensors(self) -> Arrays:
        weights = super().tensors()  # type: ignore[safe-super]
        return {**weights, **(self.counts.tensors() if self.counts else {})}

    def load(self, tensors: Arrays) -> None:
        super().load(tensors)  # type: ignore[safe-super]
        if self.counts:
            self.counts.load(tensors)
