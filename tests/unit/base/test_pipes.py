"""The protocol between processes."""

import math
import os
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest

from agpt_core.base.arrays import Doubles
from agpt_core.base.pipes import Pipe, ProtocolError, decode, encode
from agpt_core.runs.queue.starting import WorkerExit


@dataclass
class Payload:
    text: str
    content: bytes
    array: Doubles
    loss: float


def test_text_bytes_arrays_and_infinities_arrive_unchanged():
    sent = Payload("a\nb\udc80 é", bytes(range(256)), np.array([0.1, -2.0]), math.inf)
    got = decode(encode(sent), WorkerExit, Payload)
    assert (got.text, got.content, got.loss) == (sent.text, sent.content, math.inf)
    assert got.array.tolist() == [0.1, -2.0]


@pytest.mark.parametrize(
    "line",
    [
        b"a stray print",
        b'["Payload", {}]',
        b'["WorkerExit", {"run": "a"}]',
        b'["WorkerExit", {"run": "a", "status": "dead"}]',
        b'["WorkerExit", {"run": "a", "status": 0, "cores": 2}]',
    ],
)
def test_an_unexpected_message_is_refused(line):
    with pytest.raises(ProtocolError):
        decode(line, WorkerExit)


def test_a_message_may_arrive_in_pieces_and_a_truncated_one_is_dropped():
    reader, writer = os.pipe()
    pipe = Pipe(os.fdopen(reader, "rb"), os.fdopen(writer, "wb"), [WorkerExit])
    line = encode(WorkerExit("a", 1)) + b"\n"
    os.write(writer, line[:9])
    assert pipe.read() == []
    os.write(writer, line[9:] + line + line[:-1])
    pipe._writer.close()
    assert list(pipe) == [WorkerExit("a", 1)] * 2
    pipe.close()


ECHO = """
import os
from agpt_core.base.pipes import Pipe
from agpt_core.runs.queue.starting import WorkerExit
parent = Pipe.to_parent([WorkerExit])
# On Windows, loading OpenBLAS hangs while another thread reads standard input (numpy#24290).
assert os.path.samestat(os.fstat(0), os.stat(os.devnull))
print("from Python")
os.write(1, b"from C")
parent.send(next(iter(parent)))
"""


def test_a_childs_standard_streams_are_apart_from_its_messages():
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", ECHO], **streams) as child:
        pipe = Pipe.to_child(child, [WorkerExit])
        pipe.send(WorkerExit("x" * 200_000, 3))
        assert list(pipe) == [WorkerExit("x" * 200_000, 3)]
        assert child.stderr.read().split() == b"from Python from C".split()
