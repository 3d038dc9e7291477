"""Which files a plugin's version covers, and that each version imports only its own."""

import hashlib
import shutil
import sys
from pathlib import Path

import pytest

from agpt_core.base.errors import AgptWarning, InputError
from agpt_core.base.kept import drop_unused
from agpt_core.experiment import kept_code, plugin_files
from agpt_core.experiment.kept_code import find_code, keep_code, pinned, read_code, with_their_files
from agpt_core.experiment.plugins import installed_versions, use_plugins
from agpt_core.experiment.settings import pin, split_pin
from agpt_core.training.options import SCHEDULES
from tests.support import write_files

REGISTER = """
from agpt_core.plugins import schedule
schedule("mine")(lambda progress: value())
"""
HERE = "import os, sys\nfrom pathlib import Path\nHERE = Path(__file__).resolve().parent\n"
# Each has a plugin, and last the file with the VALUE that its `value()` gives.
LAYOUTS = {
    "sibling": {"p.py": "from layers import value", "layers.py": "def value(): return VALUE"},
    "also a script": {
        "p.py": "from a import value\nif __name__ == '__main__': import unrelated",
        "a.py": "def value(): return VALUE",
    },
    "in a function": {"p.py": "def value():\n import late\n return late.X", "late.py": "X = VALUE"},
    "package": {
        "p.py": "import blocks.deep.mlp\ndef value(): return blocks.deep.mlp.X",
        "blocks/__init__.py": "",
        "blocks/deep/mlp.py": "from ..sizes import X",
        "blocks/sizes.py": "X = VALUE",
    },
    "relative": {
        "lab/models/p.py": "from .. import common\ndef value(): return common.X",
        "lab/common.py": "X = VALUE",
    },
    "its own package": {
        "lab/models/p.py": "import lab.common as c\ndef value(): return c.X",
        "lab/__init__.py": "",
        "lab/common.py": "X = VALUE",
    },
    "cycle": {"p.py": "import a\ndef value(): return a.X", "a.py": "import p\nX = VALUE"},
    "by name": {
        "p.py": "import importlib\n"
        "def value(name='b'): return importlib.import_module(f'parts.{name}').X",
        "parts/b.py": "X = VALUE",
    },
    "added to sys.path": {
        "a/p.py": HERE + "sys.path.insert(0, str(HERE.parent / 'lib'))\nfrom far import value",
        "lib/far.py": "def value(): return VALUE",
    },
    "on sys.path": {
        "a/p.py": "from away import value",
        "path/away.py": "value = lambda: VALUE",
    },
    "data": {
        "p.py": HERE + "def value(): return int((HERE / 'data' / 'x.txt').read_text())",
        "data/x.txt": "VALUE",
    },
    "data above": {
        "a/p.py": HERE + "path = os.path.join(os.path.dirname(__file__), '..')\n"
        "X = os.path.join(os.path.abspath(path), 'x.txt')\n"
        "def value(): return int(Path(X).read_text())",
        "x.txt": "VALUE",
    },
    "data by a default": {
        "p.py": HERE + "def value(name='x.txt'): return int((HERE / name).read_text())",
        "x.txt": "VALUE",
    },
    "data by a pattern": {
        "p.py": HERE + "def value(): return sum(int(p.read_text()) for p in HERE.glob('*.n'))",
        "x.n": "VALUE",
    },
    "kernel": {
        "p.py": "from agpt_core.kernels.jit import kernel\nfrom inner import inner\n"
        "@kernel\ndef outer(x: int) -> int: return inner(x)\ndef value(): return outer(0)",
        "inner.py": "from agpt_core.kernels.jit import routine\n"
        "@routine\ndef inner(x): return x + VALUE",
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_two_versions_are_open_at_once_and_need_none_of_the_users_files(
    layout, home, tmp_path, monkeypatch
):
    folder = tmp_path / "my [lab]"
    files = dict(LAYOUTS[layout])
    plugin = next(iter(files))
    files[plugin] += REGISTER
    write_files(folder, {"unrelated.py": "", "notes.txt": "", "path/other.py": ""})
    monkeypatch.syspath_prepend(folder / "path")
    versions = []
    for value in "12":
        write_files(folder, {name: text.replace("VALUE", value) for name, text in files.items()})
        sys.path_importer_cache.clear()
        versions.append(pinned(str(folder / plugin)))
    keep_code(home, versions)
    monkeypatch.setattr(kept_code, "_read", {})
    folder.rename(tmp_path / "moved")
    schedules = []
    for version in versions:
        assert len(find_code(version).files) == len(files)
        use_plugins([version])
        schedules.append(SCHEDULES["mine"].load())
    assert [schedule(0) for schedule in schedules] == [1, 2]
    find_code(versions[0]).write_to(tmp_path / "copy")
    copy = read_code(str(tmp_path / "copy" / find_code(versions[0]).entry))
    assert copy.files == find_code(versions[0]).files


def test_installed_packages_are_recorded_and_a_folder_of_their_name_does_not_hide_them(tmp_path):
    files = {"filelock.py": "import json, filelock, tomli_w", "json.py": "", "tomli_w/x.py": ""}
    write_files(tmp_path, files)
    assert list(read_code("filelock.py").files) == ["filelock.py"]
    found = installed_versions(["filelock.py"])
    assert found == {name: __import__(name).__version__ for name in ("filelock", "tomli_w")}


def test_a_file_is_stored_once_and_freed_with_its_last_version(home, tmp_path):
    versions = []
    for number in range(3):
        write_files(tmp_path, {"p.py": "import a  # shared", "a.py": f"X = {number}"})
        versions.append(pinned("p.py"))
    keep_code(home, versions)

    def stored():
        return sorted(p.read_text() for p in home.glob("kept/*/source"))

    assert stored() == ["X = 0", "X = 1", "X = 2", "import a  # shared"]
    drop_unused(home, with_their_files(home, [split_pin(versions[1])[1]]))
    assert stored() == ["X = 1", "import a  # shared"]


def test_a_damaged_copy_is_never_run(home, tmp_path, monkeypatch):
    write_files(tmp_path, {"p.py": "import a", "a.py": "X = 1"})
    version = pinned("p.py")
    keep_code(home, [version])
    (kept,) = (path for path in home.glob("kept/*/source") if path.read_text() == "X = 1")
    kept.write_text("X = 2")
    write_files(tmp_path, {"a.py": "X = 2"})
    monkeypatch.setattr(kept_code, "_read", {})
    with pytest.raises(InputError, match="code is gone"):
        find_code(version)


def test_a_path_from_a_bundle_cannot_pick_even_a_kept_version(tmp_path):
    write_files(tmp_path, {"p.py": "open('ran', 'w')"})
    with pytest.raises(InputError, match="another machine"):
        use_plugins([f"/elsewhere/1/{pinned('p.py')}"])
    assert not Path("ran").exists()


def test_two_plugins_may_import_one_file_but_not_take_one_name(tmp_path):
    write_files(tmp_path, {"a.py": "import c", "b.py": "import c # b", "c.py": REGISTER})
    write_files(tmp_path, {"d.py": REGISTER + "# another"})
    use_plugins(["a.py", "b.py"])
    assert "mine" in SCHEDULES
    with pytest.raises(InputError, match=r"d\.py: train\.schedule 'mine' exists"):
        use_plugins(["a.py", "d.py"])
    use_plugins([])
    assert "mine" not in SCHEDULES


@pytest.mark.parametrize(
    ("line", "said"),
    [("1 / 0", "ZeroDivisionError"), ("def (", "SyntaxError"), ("import nil", "ModuleNotFound")],
)
def test_an_error_on_import_leads_with_the_users_file_and_line(tmp_path, line, said):
    write_files(tmp_path, {"p.py": REGISTER + "import a", "a.py": f"\n{line}"})
    for _ in range(2):
        with pytest.raises(InputError) as raised:
            use_plugins([str(tmp_path / "p.py")])
        assert raised.value.message.startswith(f"{tmp_path / 'a.py'}, line 2: {said}")
    assert "mine" not in SCHEDULES


def test_files_too_large_to_keep_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(plugin_files, "MAX_PLUGIN_BYTES", 1000)
    write_files(tmp_path, {"p.py": HERE + "HERE / 'big.bin'", "big.bin": "x" * 1000})
    with pytest.raises(InputError, match=r"big\.bin.*too large"):
        read_code("p.py")


UNSEEN = "import importlib.util, os, pkgutil, runpy, sys\nNAME = 'DIRECTORY'.lower()[:4]\n"
FILE = "os.environ['LIB'] + '/dire.py'"
UNSEEN_IMPORTS = {
    "import_module": "importlib.import_module(NAME)",
    "__import__": "__import__(NAME)",
    "resolve_name": "pkgutil.resolve_name(NAME)",
    "run_path": f"runpy.run_path({FILE})",
    "from a file": f"spec = importlib.util.spec_from_file_location('x', {FILE}); "
    "spec.loader.exec_module(importlib.util.module_from_spec(spec))",
    "a computed folder": "sys.path.insert(0, os.environ['LIB'] + '/more'); import deeper",
}


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize("way", UNSEEN_IMPORTS)
def test_a_local_module_that_is_not_kept_is_never_run(way, is_late, tmp_path, monkeypatch):
    source = f"{UNSEEN}def value(): {UNSEEN_IMPORTS[way]}{REGISTER}{'' if is_late else 'value()'}"
    ran = "open('ran', 'w')"
    write_files(tmp_path, {"p.py": source, "lib/dire.py": ran, "lib/more/deeper.py": ran})
    monkeypatch.setenv("LIB", str(tmp_path / "lib"))
    monkeypatch.syspath_prepend(tmp_path / "lib")

    def run():
        use_plugins(["p.py"])
        SCHEDULES["mine"].load()(0)

    with pytest.raises(InputError, match=r"lib.*\.py, which is not in the run.s code snapshot"):
        run()
    assert not Path("ran").exists()


def test_nor_is_one_that_a_notebook_has_imported_already(tmp_path, monkeypatch):
    write_files(tmp_path, {"p.py": UNSEEN + "__import__(NAME)  # again", "lib/dire.py": ""})
    monkeypatch.syspath_prepend(tmp_path / "lib")
    __import__("dire")
    try:
        with pytest.raises(InputError, match=r"p\.py, line 3: It loads"):
            use_plugins(["p.py"])
    finally:
        del sys.modules["dire"]


def test_modules_kept_by_a_glob_are_not_shared_between_versions(tmp_path):
    source = HERE + (
        "sys.path.insert(0, str(HERE))\n"
        "(part,) = [__import__(file.stem) for file in HERE.glob('part_*.py')]\n"
        "def value(): return part.X"
    )
    for value in (1, 2):
        write_files(tmp_path, {"p.py": source + REGISTER, "part_a.py": f"X = {value}"})
        use_plugins(["p.py"])
        assert SCHEDULES["mine"].load()(0) == value


@pytest.mark.parametrize("read", ["open('n.txt')", "Path('n.txt').read_text()", "loadtxt('n.txt')"])
def test_a_file_in_the_current_folder_is_refused(tmp_path, read):
    write_files(tmp_path, {"p.py": f"{HERE}from numpy import loadtxt\n{read}", "n.txt": "1"})
    with pytest.raises(InputError, match=r"line 5: .*n\.txt.*Path\(__file__\)"):
        use_plugins(["p.py"])


def test_the_working_copy_is_made_again_if_deleted(tmp_path):
    files = LAYOUTS["data by a pattern"]
    write_files(tmp_path, {"p.py": files["p.py"] + REGISTER, "x.n": "7"})
    use_plugins(["p.py"])
    shutil.rmtree(SCHEDULES["mine"].load().__globals__["HERE"])
    use_plugins(["p.py"])
    assert SCHEDULES["mine"].load()(0) == 7


def test_a_run_that_recorded_only_its_plugin_says_which_files_are_todays(tmp_path):
    write_files(tmp_path, {"p.py": "import a  # of 0.2.0", "a.py": ""})
    recorded = pin("p.py", hashlib.sha256(Path("p.py").read_bytes()).hexdigest())
    with pytest.warns(AgptWarning, match=r"in their current state: a\.py"):
        find_code(recorded)
