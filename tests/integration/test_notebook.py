"""`agpt_core.run`, from a script and in a real Jupyter kernel."""

import json
import sys

import numpy as np
import pytest
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import KernelManager

import agpt_core
from agpt_core.base.errors import InputError, RunError
from tests.support import agpt_json, until, weights
from tests.support.processes import Brake


def test_a_study_gives_flat_records_that_agree_with_the_commands(store, tiny, corpus, capsys):
    preset = tiny | {"corpus.source": corpus.relative_to(corpus.parent), "arms": {"<b>$a$": {}}}
    sweep = {"train.lr": np.array([0.001, 0.02])}
    study = agpt_core.run(preset, {"train": {"steps": np.int64(12)}}, sweep=sweep, seeds=range(2))
    assert "4 of 4 runs ended" in capsys.readouterr().err
    printed = agpt_json("compare", study.id)
    assert [row["ppl_mean"] for row in study.table()] == [row["ppl_mean"] for row in printed]
    assert [row["baseline"] for row in study.table("train.lr=0.02")] == [False, True]
    found = [(run["seed"], run["train.lr"], run["steps"]) for run in study.runs()]
    assert found == [(0, 0.001, 12), (0, 0.02, 12), (1, 0.001, 12), (1, 0.02, 12)]
    assert sum(point["curve"] == "train" for point in study.curves()) == 48
    for record in study.table() + study.runs() + study.curves():
        assert not any(isinstance(value, list | dict) for value in record.values())
    assert "&lt;b&gt;$a$" in study._repr_html_()
    assert "<b>" not in study._repr_html_()
    assert "arms" in preset


def test_failures_are_told(store, tiny):
    with pytest.raises(InputError, match=r"Did you mean train\.lr"):
        agpt_core.run(tiny, {"lr": 1})
    with pytest.warns(UserWarning, match=r"study-1\.2 failed.*non-finite"):
        agpt_core.run(tiny, sweep={"train.lr": [0.01, 1e30]}, foreground=True, progress=False)
    with pytest.raises(RunError, match="non-finite"):
        agpt_core.run(tiny, {"train.lr": 1e30}, foreground=True, progress=False)


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    manager = KernelManager(connection_file=str(tmp_path / "kernel.json"), ip="127.0.0.1")
    command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    manager._kernel_spec = KernelSpec(argv=command, language="python")
    manager.start_kernel()
    client = manager.client()
    client.start_channels()
    client.wait_for_ready(120)
    yield manager, client
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def cell(client, code):
    """The value of its last line, by MIME type."""
    messages = []
    reply = client.execute_interactive(code, timeout=120, output_hook=messages.append)
    assert reply["content"]["status"] == "ok", reply["content"]
    return next(m["content"]["data"] for m in messages if m["msg_type"] == "execute_result")


@pytest.mark.slow
def test_a_notebook_goes_from_a_dict_to_a_dataframe_and_an_interrupt_loses_nothing(
    store, tiny, kernel, tmp_path
):
    manager, client = kernel
    brake = Brake(tmp_path)
    settings = tiny | brake.settings | {"plugins": brake.plugins}
    client.execute(f"import agpt_core, pandas; agpt_core.run({json.dumps(settings)})")
    until(lambda: any(run.metrics.steps for run in store.runs()))
    manager.interrupt_kernel()
    # A kernel that was slow to start also answers each of `wait_for_ready`'s earlier requests.
    replies = iter(lambda: client.get_shell_msg(timeout=120), None)
    reply = next(reply for reply in replies if reply["msg_type"] == "execute_reply")
    assert reply["content"]["ename"] == "KeyboardInterrupt"
    brake.release()
    (stopped,) = store.runs()
    assert stopped.state == "stopped"
    assert 0 < stopped.metrics.steps < 2000
    assert (
        "<table>"
        in cell(client, "(study := agpt_core.open_study('study-1').resume())")["text/html"]
    )
    (whole,) = store.runs(agpt_core.run(settings, progress=False).id)
    assert weights(stopped.folder) == weights(whole.folder)
    shown = cell(client, "float(pandas.DataFrame(study.table()).ppl_mean[0])")
    assert float(shown["text/plain"]) == whole.metrics.ppl
    shown = cell(client, "len(pandas.DataFrame(study.curves()).query('curve == \"train\"'))")
    assert shown["text/plain"] == "2000"
