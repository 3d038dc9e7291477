"""The base of every group of settings."""

from pydantic import BaseModel, ConfigDict


class Options(BaseModel):
    """Settings whose field descriptions also feed the TUI's form and the reference page."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    def unused(self) -> set[str]:
        """The fields that have no effect, given the others. They do not tell runs apart."""
        return set()
