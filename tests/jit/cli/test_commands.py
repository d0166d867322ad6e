"""`bytewarp run`, `inspect`, `export`, `doctor` and `cache`."""

import json
import os
import re
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pytest

import bytewarp as bw
from bytewarp.cli import main
from bytewarp.lowering.backends import toolkit
from tests.jit.cpp.toolchain import needs_linking

SOURCE = """\
import math
import numpy as np
import bytewarp as bw
print("imported")

def helper(v):
    return v * 3  # </div><script>alert(1)</script> &

@bw.kernel
def scale(x, n: bw.Const = 4, function=helper):
    tile = bw.shared(n, np.float32)
    tile[bw.thread_idx.x] = x[bw.thread_idx.x]
    bw.sync_threads()
    x[0] = function(tile[1])
    x[1] = math.sqrt(len(x))

@bw.kernel
def broken(x):
    x[0] = missing

def twice(x: np.float32) -> np.float32:
    return 2 * x
"""
VECTOR = "float32[::1]"


@pytest.fixture(autouse=True)
def script(tmp_path, monkeypatch):
    (tmp_path / "módule.py").write_text(SOURCE, encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def command(*words, **environment):
    words = [sys.executable, "-m", "bytewarp", *words]
    return subprocess.run(words, capture_output=True, text=True, env=os.environ | environment, timeout=200)


def as_json(capsys, *words, code=0):
    assert main(["inspect", *words, "--json"]) == code
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("name", ["run", "inspect", "export", "doctor", "cache", "demo"])
def test_help(name, capsys):
    with pytest.raises(SystemExit) as caught:
        main([name, "--help"])
    assert caught.value.code == 0 and f"usage: bytewarp {name}" in capsys.readouterr().out


def test_run_passes_on_arguments_settings_and_the_exit_code(tmp_path):
    text = "import sys, módule, bytewarp as bw\nprint(__name__, sys.argv[1:], bw.current_device().target)\nsys.exit(5)"
    (tmp_path / "main.py").write_text(text, encoding="utf-8")
    done = command("run", "--target", "cpu", "main.py", "--target", "x")
    assert (done.returncode, done.stdout) == (5, "imported\n__main__ ['--target', 'x'] cpu\n")
    assert main(["run", "absent.py"]) == 2


def test_run_fails_when_a_kernel_does(tmp_path):
    text = "import bytewarp as bw\n@bw.kernel\ndef k(x):\n    x[bw.thread_idx.x] = 1\nk[1, 9](bw.zeros(8, 'int32'))"
    (tmp_path / "main.py").write_text(text)
    done = command("run", "main.py")
    assert done.returncode == 1 and done.stderr.count("IndexError") == 1 and "runpy" not in done.stderr


def test_run_sanitize_finds_a_race(tmp_path):
    text = "import numpy, bytewarp as bw\n@bw.kernel\ndef k(x):\n    x[0] += bw.thread_idx.x\nk[1, 64](numpy.zeros(1))"
    (tmp_path / "main.py").write_text(text)
    done = command("run", "--sanitize", "main.py")
    assert done.returncode == 1 and "race" in done.stderr.lower()


def test_run_as_numba(tmp_path):
    (tmp_path / "main.py").write_text(
        "from numba import cuda\nimport bytewarp.cuda\nassert cuda.jit is bytewarp.cuda.jit"
    )
    done = command("run", "--as-numba", "main.py")
    assert done.returncode == 0, done.stderr


def test_inspect_reports_every_stage(capsys, cache):
    report = as_json(capsys, "módule.py:scale", VECTOR, "n=64", "--arch", "sm_80")
    stages = list(report["stages"])
    assert (report["error"], report["arch"], stages[0], stages[-1]) == (None, "sm_80", "bytecode", "ptx")
    passes = [item.__name__ for item in bw.DEFAULT_PASSES]
    assert [name.partition(" #")[0] for name in stages if name.partition(" #")[0] in passes] == passes
    assert "helper:" in report["stages"]["bytecode"] and "define" in report["stages"]["llvm"]
    assert {"traced", "simplify", "llvm", "ptx"} <= report["seconds"].keys() and not cache.exists()
    assert [(line["line"], line["source"]) for line in report["float64"]] == [(15, "x[1] = math.sqrt(len(x))")]
    assert report["resources"]["shared_bytes"] == 256
    if toolkit.find_ptxas():
        assert report["resources"]["registers"] > 0 and report["resources"]["spill_store_bytes"] == 0


@pytest.mark.skipif(not toolkit.find_ptxas(), reason="needs ptxas")
def test_inspect_shows_spills(tmp_path, capsys):
    body = "v = [x[i] for i in range(90)]\n    bw.sync_threads()\n    for i in bw.unroll(90): x[i] = v[i] * v[89 - i]"
    (tmp_path / "wide.py").write_text(f"import bytewarp as bw\ndef wide(x):\n    {body}")
    report = as_json(capsys, "wide.py:wide", VECTOR, "--option", "max_registers=32", "--option", "boundscheck=False")
    assert report["resources"]["spill_store_bytes"] > 0 and "spill" in report["warnings"][0]


def test_inspect_prints_text(capsys):
    assert main(["inspect", "módule.py:scale", VECTOR, "8", "lambda v: -v", "--stage", "ptx"]) == 0
    assert re.match(r"(?s)//.*neg\.f32", capsys.readouterr().out)
    assert main(["inspect", "módule.py:scale", VECTOR, "--arch", "cpu", "--option", "passes=[]"]) == 0
    output = capsys.readouterr().out
    assert "==== mir ====" in output and "scale for cpu" in output and "simplify" not in output


def test_inspect_gives_errors_as_json(capsys, tmp_path):
    report = as_json(capsys, "módule.py:broken", VECTOR, code=1)
    (location,) = report["error"]["locations"]
    assert (report["error"]["type"], location["line"], location["column"]) == ("CompileError", 19, 11)
    assert "missing" in report["error"]["cause"] and list(report["stages"]) == ["bytecode"]
    (tmp_path / "bad.py").write_text("def (")
    assert "SyntaxError" in as_json(capsys, "bad.py:k", code=1)["error"]["message"]
    assert "not a supported" in as_json(capsys, "módule.py:scale", VECTOR, "--arch", "sm_1", code=1)["error"]["cause"]
    assert "scale, broken" in as_json(capsys, "módule.py:other", code=2)["error"]["message"]


@pytest.mark.parametrize(
    "words",
    [
        ["módule.py"],
        ["absent.py:k"],
        ["absent:k"],
        ["módule.py:math"],
        ["módule.py:scale", "float32[::2]"],
        ["módule.py:scale", "undefined"],
        ["módule.py:scale", VECTOR, "--option", "opt"],
        ["módule.py:scale", VECTOR, "--stage", "sass"],
    ],
    ids=" ".join,
)
def test_wrong_usage_of_inspect(words, capsys):
    assert main(["inspect", *words]) == 2
    assert "UsageError" in capsys.readouterr().err


class Page(HTMLParser):
    """The text of each column's lines, by the source line that they come from."""

    def __init__(self, text):
        super().__init__()
        self.lines, self.tags, self.column, self.place = {}, [], None, None
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.column = dict(attributes).get("aria-label") or self.column
        self.place = dict(attributes).get("data-place")

    def handle_data(self, data):
        self.lines[self.column, self.place] = self.lines.get((self.column, self.place), "") + data


def test_the_page_links_each_line_to_what_it_became(tmp_path):
    assert main(["inspect", "módule.py:scale", VECTOR, "--html", "page.html"]) == 0
    text = (tmp_path / "page.html").read_text(encoding="utf-8")
    page = Page(text)
    assert page.tags.count("script") == 1 and not re.search(r"\b(src|href)=", text)
    expected = {
        "source": "<script>alert(1)</script> &",
        "bytecode": "BINARY_OP",
        "mir": "multiply",
        "ptx": "mul.rn.f32",
    }
    for column, fragment in (expected | {"llvm": "fmul", "optimised llvm": "fmul"}).items():
        assert fragment in page.lines[column, "0:7"]


@needs_linking
def test_export(tmp_path, capsys):
    assert main(["export", "módule.py:twice", "-o", "out"]) == 0
    assert main(["export", "módule.py:scale", VECTOR, "--format", "cubin", "--name", "mine", "-o", "out"]) == 0
    assert sorted(os.listdir("out")) == ["mine.cubin", "mine.h", "twice.h", "twice.ltoir"]
    assert "float twice(float x);" in (tmp_path / "out" / "twice.h").read_text()
    assert main(["export", "módule.py:twice", "float32"]) == 2
    assert main(["export", "módule.py:broken", VECTOR]) == 1
    assert main(["export", "módule.py:twice", "-o", "módule.py"]) == 1


def test_doctor(capsys, target, monkeypatch):
    assert main(["doctor"]) == 0
    output = capsys.readouterr().out
    assert "ok  CPU kernels" in output and ("ok  GPU kernels" in output) == (target == "cuda")
    monkeypatch.setattr(toolkit, "find_ptxas", lambda: None)
    main(["doctor"])
    assert "pip install nvidia-cuda-nvcc" in capsys.readouterr().out


def test_doctor_fails_when_the_gpu_that_is_asked_for_is_missing():
    done = command("doctor", BYTEWARP_TARGET="cuda", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1 and "cannot run as asked" in done.stdout


def test_cache(capsys, cache):
    bw.kernel(lambda x: None).compile(np.zeros(1))
    (cache / "notes.txt").write_text("mine")
    assert main(["cache", "info"]) == 0 and re.search(
        rf"{re.escape(str(cache))}\nentries  [1-9]", capsys.readouterr().out
    )
    assert main(["cache", "clear"]) == 0 and os.listdir(cache) == ["notes.txt"]
