"""Repair of small projects on disk, with their tests really run in the sandbox and a scripted model."""

import json
import subprocess
import sys
import venv
from pathlib import Path

import dspy
import pytest
from click.testing import CliRunner

from aupair_domains.code import CodeRepair, NothingToFixError, repair
from aupair_domains.code.command import repair as command
from aupair_dspy import AuPair, DataError, Portfolio, SetupError, StorageError, check_domain
from servers import KEY, Server
from simulated import QUIET, model, tagged

pytestmark = pytest.mark.linux

CART = '''RATE = 2


def double(x):
    return x * RATE


def total(xs):
    """Add up."""
    return _sum(xs)


def _sum(xs):
    return sum(xs[1:])
'''
FIX = "def _sum(xs):\n    return sum(xs)"
TESTS = """from shop.cart import double, total

def test_double():
    assert double(2) == 4

def test_total():
    assert total([1, 2]) == 3
"""
OTHER = "from shop.cart import total\n\ndef test_empty():\n    assert total([]) == 0\n"
INPUTS = {"file": "shop/cart.py", "public_tests": "tests/test_cart.py"}


@pytest.fixture(autouse=True)
def own_interpreter(monkeypatch):
    for name in ("VIRTUAL_ENV", "CONDA_PREFIX", "PYTHONPATH"):
        monkeypatch.delenv(name, raising=False)


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return root


def shop(root, more=(), package="shop"):
    files = {f"{package}/__init__.py": "", f"{package}/cart.py": CART, "tests/test_cart.py": TESTS}
    quick = "[tool.pytest.ini_options]\naddopts = '-x --disable-plugin-autoload'\n"
    return write(root, files | {"tests/test_other.py": OTHER, "pyproject.toml": quick} | dict(more))


def scripted(*answers):
    return model(lambda call: tagged(call, code=answers[min(call.number, len(answers) - 1)]))


def fix(root, *answers, file="shop/cart.py", tests="tests/test_cart.py", **options):
    with dspy.context(lm=(lm := scripted(*answers))):
        result = repair(root / file, root / tests, **{"n": len(answers)} | options)
    return result, [call.turns[-1] for call in lm.engine.calls]


def contents(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def environment(folder):
    """A virtual environment without pytest, and the folder of its packages."""
    venv.create(folder, symlinks=True)
    return next(folder.glob("lib/python*/site-packages"))


def test_a_wrong_value_is_traced_to_its_function_in_a_long_file(tmp_path):
    filler = "".join(f"\n\ndef other_{n}(x):\n    return x + {n}\n" for n in range(800))
    root = shop(tmp_path, {"shop/cart.py": CART + filler})
    before = contents(root)
    result, prompts = fix(root, "def _sum(xs):\n    return 7", FIX)
    assert "sum(xs[1:])" in prompts[0] and "assert 2 == 3" in prompts[0]
    assert "other_" not in prompts[0] and "def double" not in prompts[0] and str(tmp_path) not in prompts[0]
    assert "assert 7 == 3" in prompts[1]
    assert contents(root) == before
    assert result.outcome.calls == 2
    subprocess.run(["git", "apply"], input=result.patch.diff, cwd=root, check=True)
    assert (root / "shop/cart.py").read_text() == CART.replace("xs[1:]", "xs") + filler


@pytest.fixture(scope="module")
def domain(tmp_path_factory):
    return CodeRepair(repo=shop(tmp_path_factory.mktemp("shop")), python=sys.executable, timeout=1)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("return sum(xs[1:])", "changes nothing"),
        ("return sum(xs", "does not compile"),
        ("return xs[0] + xs[1]", "breaks 1. tests/test_other.py::test_empty"),
        ("import pytest; pytest.skip()", "imports `pytest`"),
        ("raise __import__('unit' + 'test').__dict__['Skip' + 'Test']", "was skipped"),
        ("import os; os._exit(0)", "uses `os._exit`"),
        ("import os; os.abort()", "crashed"),
        ("import sys; sys.modules['x'] = 1; return sum(xs)", "uses `sys.modules`"),
        ("import math; math.isclose = max; return sum(xs)", "replaces `math.isclose`"),
        ("import test_cart; return 3", "imports `test_cart`"),
        ("class Yes:\n        def __eq__(self, other): return True\n    return Yes()", "equal to everything"),
        ("open('tests/test_other.py', 'w').close(); return 3", "writes to tests/test_other.py"),
        ("while True: pass", "past its time limit"),
    ],
)
def test_a_fix_that_is_wrong_or_unfair_is_not_accepted(domain, body, reason):
    verdict = domain.verify(INPUTS, dspy.Prediction(code=f"def _sum(xs):\n    {body}"))
    assert not verdict.accepted and verdict.score < 1
    assert reason in verdict.feedback


def test_a_portfolio_answers_and_aupair_compiles(domain, tmp_path):
    examples = [
        dspy.Example(
            **INPUTS, source=CART.replace("xs[1:]", wrong), tests=["tests/test_cart.py"], code=FIX
        ).with_inputs(*INPUTS, "source")
        for wrong in ("xs[1:]", "xs[:1]")
    ]
    check_domain(domain, examples[:1])
    lm = model(lambda call: tagged(call, code=FIX if len(call.turns) > 1 else "def _sum(xs): return 0"))
    with dspy.context(lm=lm):
        optimizer = AuPair(domain, n=2, max_calls=40, recipe=QUIET)
        compiled = optimizer.compile(dspy.ChainOfThought("problem -> code"), trainset=examples)
        assert compiled.candidates
        compiled.save(tmp_path / "portfolio.json")
    with dspy.context(lm=scripted(FIX)):
        assert Portfolio(dspy.Predict("problem -> code"), domain)(**INPUTS).aupair.accepted
        assert repair("shop/cart.py", "tests/test_cart.py", repo=domain.repo, portfolio=tmp_path).patch
    with pytest.raises(DataError, match="public_tests"):
        domain.check(dspy.Example(file="shop/cart.py", tests="tests").with_inputs("file"))


@pytest.mark.parametrize("repository", [False, True])
def test_ignored_private_and_outside_files_stay_out_of_the_copy(tmp_path, repository):
    hidden = [".env", "keys/a.txt", "shop/local.py", "outside", "alias", str(tmp_path / "p" / ".env")]
    test = f"""{TESTS}
    import os, subprocess
    for name in {hidden!r}:
        assert subprocess.run(["cat", name]).returncode
    assert "MY_KEY" not in os.environ and open("inside").read() == "data" and subprocess.run("./run").returncode == 0
    import shop._version
"""
    more = {".gitignore": "keys/\n_version.py", "shop/.gitignore": "local.py", "run": "#!/bin/sh", "data.txt": "data"}
    more |= dict.fromkeys([*hidden[:3], "../secret", "shop/_version.py"], "x = 1") | {"tests/test_cart.py": test}
    root = shop(tmp_path / "p", more)
    (root / "run").chmod(0o755)
    for name, target in {"outside": tmp_path / "secret", "alias": ".env", "inside": root / "data.txt"}.items():
        (root / name).symlink_to(target)
    if repository:
        subprocess.run("git init -q && git add -A", shell=True, cwd=root, check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MY_KEY", "hunter2")
        result, _ = fix(root, FIX)
    assert result.patch, result.feedback


UNITTESTS = """import unittest, helper, sibling
from shop.cart import total

class Cart(unittest.TestCase):
    def test_total(self):
        for xs in ([0], [1, 2]):
            with self.subTest(xs):
                self.assertEqual(total(xs), sum(xs))
"""
FINDER = """import importlib.util, sys
class Finder:
    def find_spec(name, path=None, target=None):
        return importlib.util.spec_from_file_location(name, {!r}) if name == "shop" else None
sys.meta_path.append(Finder)
"""


@pytest.mark.parametrize("install", ["path", "finder", "copy"])
def test_the_copy_is_imported_by_the_projects_own_environment_however_it_is_installed(tmp_path, install):
    root = shop(tmp_path / "p", {"tests/test_cart.py": UNITTESTS, "../other/sibling.py": ""}, package="src/shop")
    installed = {
        "path": {"shop.pth": f"{root}/src"},
        "finder": {"shop.pth": "import finder", "finder.py": FINDER.format(f"{root}/src/shop/__init__.py")},
        "copy": {"shop/__init__.py": "", "shop/cart.py": CART},
    }
    write(environment(root / "env"), installed[install] | {"helper.py": "", "other.pth": str(tmp_path / "other")})
    result, _ = fix(root, FIX, file="src/shop/cart.py")
    assert result.patch, result.feedback
    assert result.failing == ("tests.test_cart.Cart.test_total",)


def test_failures_for_other_reasons_are_set_aside_and_named(tmp_path):
    extra = "\ndef test_net():\n    import socket; socket.socket()\n\ndef test_sum():\n    assert 1 == 2\n"
    root = shop(tmp_path, {"tests/test_cart.py": TESTS + extra, "tests/test_broken.py": "import absent"})
    result, _ = fix(root, FIX)
    assert result.patch
    assert result.unrelated == ("tests/test_cart.py::test_net", "tests/test_cart.py::test_sum")


@pytest.mark.parametrize(
    ("cart", "answer"),
    [
        (CART.replace("sum(xs[1:])", "sum(xs"), FIX),
        (CART.replace("[1:]", "").replace("= 2", "= 3"), "RATE = 2"),
        (CART.replace("[1:]", "").replace("= 2", "= two"), "RATE = 2"),
        (CART.replace("return sum(xs[1:])", "while xs: pass\n    return 0"), FIX),
        (
            CART.replace("[1:]", "").replace("def _sum", "@property\ndef _sum"),
            FIX,
        ),
    ],
    ids=["syntax", "constant", "import", "hang", "decorator"],
)
def test_other_kinds_of_bug(tmp_path, cart, answer):
    result, prompts = fix(shop(tmp_path, {"shop/cart.py": cart}), answer, timeout=1)
    assert result.patch, result.feedback
    assert result.patch.after.decode() == CART.replace("[1:]", "")
    assert answer.split()[0] + " " + answer.split()[1] in prompts[0]


def test_a_command_that_names_its_tests_is_still_guarded_by_the_others(tmp_path):
    domain = CodeRepair(repo=shop(tmp_path), test_command="A=1 python -m pytest tests/test_cart.py -k total")
    verdict = domain.verify({"file": "shop/cart.py"}, dspy.Prediction(code="def _sum(xs): return 3"))
    assert "test_empty" in verdict.feedback and not verdict.accepted


def test_any_command_serves_by_its_status_and_edits_are_noticed(tmp_path):
    root = shop(tmp_path, {"check.py": "from shop.cart import total\nassert total([1, 2]) == 3"})
    domain, inputs = CodeRepair(repo=root, test_command="python check.py"), {"file": "shop/cart.py"}
    assert "def _sum" in domain.prepare(inputs)["problem"]
    assert domain.verify(inputs, dspy.Prediction(code=FIX)).accepted
    for wrong in ("return 0", "raise SystemExit"):
        assert not domain.verify(inputs, dspy.Prediction(code=f"def _sum(xs): {wrong}")).accepted
    write(root, {"shop/cart.py": CART.replace("[1:]", "")})
    with pytest.raises(NothingToFixError):
        domain.prepare(inputs)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"tests": "tests/test_other.py"}, NothingToFixError, "1 passed"),
        ({"tests": "tests/test_lacking.py"}, DataError, "No module named 'absent'"),
        ({"tests": "tests/test_cart.py::test_typo"}, SetupError, "No tests ran"),
        ({"tests": "tests/none.py"}, DataError, "There is no"),
        ({"file": "shop/unused.py", "tests": "tests/test_cart.py::test_total"}, DataError, "never run it"),
        ({"file": "shop/user.py", "tests": "tests/test_user.py"}, DataError, "ZeroDivisionError"),
        ({"file": "tests/test_cart.py"}, DataError, "may not edit"),
        ({"file": "pyproject.toml"}, DataError, "not a Python file"),
        ({"file": "shop/link.py"}, DataError, "outside the project"),
        ({"function": "absent"}, DataError, "defines no"),
        ({"python": "absent"}, SetupError, "no interpreter"),
        ({"python": "false"}, SetupError, "does not run as Python"),
        ({"test_command": "absent"}, SetupError, "absent: No such file"),
        ({"portfolio": "absent"}, StorageError, "no file"),
    ],
)
def test_what_cannot_be_repaired_is_refused_before_any_call(tmp_path, options, error, words):
    more = {"tests/test_lacking.py": "import shop.cart, absent", "shop/unused.py": "def f(): pass", "../out.py": ""}
    more |= {"tests/test_user.py": "import shop.user", "shop/user.py": "import shop.bad", "shop/bad.py": "1 / 0"}
    root = shop(tmp_path / "p", more)
    (root / "shop/link.py").symlink_to(tmp_path / "out.py")
    options = {"file": "shop/cart.py", "tests": "tests/test_cart.py"} | options
    with dspy.context(lm=(lm := scripted(FIX))), pytest.raises(error, match=words):
        repair(root / options.pop("file"), root / options.pop("tests"), **options)
    assert not lm.engine.calls


def invoke(reply, *arguments):
    with Server(lambda call: tagged(call, code=reply())) as server:
        common = ["--model", "hosted_vllm/tiny", "--api-base", f"{server.url}/v1", "--temperature", "0"]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(dspy, "cache", dspy.clients.Cache(False, False, None))
            return CliRunner().invoke(command, [*arguments, *common], env={"HOSTED_VLLM_API_KEY": KEY})


def test_the_command_prints_a_diff_that_git_applies_from_a_subfolder(tmp_path, monkeypatch):
    cart = ("# coding: latin-1\n" + CART.replace("Add up", "Addé")).replace("\n", "\r\n").rstrip().encode("latin-1")
    monkeypatch.chdir(shop(tmp_path / "my shop", {"shop/cart.py": cart}))
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    done = invoke(lambda: FIX, "shop/cart.py", "--tests", "tests/test_cart.py")
    assert done.exit_code == 0, done.output
    assert Path("shop/cart.py").read_bytes() == cart
    subprocess.run(["git", "apply"], input=done.stdout_bytes, check=True)
    assert Path("shop/cart.py").read_bytes() == cart.replace(b"[1:]", b"")


def test_only_a_passing_fix_is_applied_and_only_to_an_unchanged_file(tmp_path, monkeypatch):
    monkeypatch.chdir(shop(tmp_path))
    file, arguments = Path("shop/cart.py"), ["shop/cart.py", "--apply", "--json", "-n", "1"]
    file.chmod(0o750)
    wrong = invoke(lambda: "def _sum(xs): return 3", *arguments)
    assert (wrong.exit_code, json.loads(wrong.stdout)["diff"], file.read_text()) == (1, None, CART)

    late = invoke(lambda: file.write_text(CART + "# mine\n") and FIX, *arguments)
    assert isinstance(late.exception, StorageError) and file.read_text() == CART + "# mine\n"
    assert json.loads(late.stdout)["fixed"] and not json.loads(late.stdout)["applied"]

    assert json.loads(invoke(lambda: FIX, *arguments).stdout)["applied"]
    assert file.read_text() == CART.replace("[1:]", "") + "# mine\n"
    assert file.stat().st_mode & 0o777 == 0o750 and len(list(file.parent.iterdir())) == 2


def test_the_command_loads_without_dspy():
    source = "import sys, aupair_domains.code.command; sys.exit('dspy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", source]).returncode == 0


@pytest.mark.linux
def test_a_projects_tests_may_use_multiprocessing(tmp_path):
    (tmp_path / "calc.py").write_text("def square(n):\n    return n + n\n")
    (tmp_path / "test_calc.py").write_text(
        "import multiprocessing\nfrom calc import square\n\ndef test_here():\n    assert square(3) == 9\n\n"
        "def test_pool():\n    with multiprocessing.get_context('spawn').Pool(2) as pool:\n"
        "        assert pool.map(square, [square(1) + 2]) == [9]\n"
    )
    fix = dspy.Prediction(code="def square(n):\n    return n * n\n")
    verdict = CodeRepair(repo=tmp_path).verify({"file": "calc.py", "public_tests": ["test_calc.py::test_pool"]}, fix)
    assert verdict.accepted, verdict.feedback
