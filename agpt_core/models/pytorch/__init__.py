"""Models on the torch engine. Nothing imports this until a run asks for that engine."""

from importlib.util import find_spec

from agpt_core.models.kinds import torch_is_missing

if find_spec("torch") is None:
    raise torch_is_missing("The torch engine")
