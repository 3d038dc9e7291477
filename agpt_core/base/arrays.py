"""Array annotations. `kernels.jit.kernel` reads them as the signature to compile."""

from typing import Annotated, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Layout(NamedTuple):
    dtype: str
    dimensions: int = 1
    writable: bool = False  # a read-only parameter takes writable and memory-mapped arrays alike
    order: Literal["C", "A"] = "C"  # "A" takes any strides


TOKEN = np.uint16

Tokens = Annotated[NDArray[np.uint16], Layout("uint16")]
TokensOut = Annotated[NDArray[np.uint16], Layout("uint16", writable=True)]
Windows = Annotated[NDArray[np.uint16], Layout("uint16", 2)]
Ints = Annotated[NDArray[np.int32], Layout("int32")]
IntsOut = Annotated[NDArray[np.int32], Layout("int32", writable=True)]
Longs = Annotated[NDArray[np.int64], Layout("int64")]
LongsOut = Annotated[NDArray[np.int64], Layout("int64", writable=True)]
Bytes = Annotated[NDArray[np.uint8], Layout("uint8")]
BytesOut = Annotated[NDArray[np.uint8], Layout("uint8", writable=True)]
Floats = Annotated[NDArray[np.float32], Layout("float32")]
FloatsOut = Annotated[NDArray[np.float32], Layout("float32", writable=True)]
Doubles = Annotated[NDArray[np.float64], Layout("float64")]
DoublesOut = Annotated[NDArray[np.float64], Layout("float64", writable=True)]
Matrix = Annotated[NDArray[np.float32], Layout("float32", 2)]
MatrixOut = Annotated[NDArray[np.float32], Layout("float32", 2, writable=True)]
UInt64s = Annotated[NDArray[np.uint64], Layout("uint64")]
UInt64sOut = Annotated[NDArray[np.uint64], Layout("uint64", writable=True)]
CodePoints = Annotated[NDArray[np.uint32], Layout("uint32")]
