"""Training on the torch engine."""

# This comes first, as it says what to do if PyTorch is missing.
from agpt_core.models import pytorch  # noqa: F401
