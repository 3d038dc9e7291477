"""What the torch engine's tests share. Importing this skips a test file if PyTorch is missing."""

import pytest

torch = pytest.importorskip("torch")

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_cuda)]
if torch.backends.mps.is_available():
    DEVICES.append("mps")
