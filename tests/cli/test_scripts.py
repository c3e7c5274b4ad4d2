"""start.sh and test.sh, in a copy of the checkout whose Python records its calls and installs nothing."""

import os
import shutil
import subprocess
import sys
import tomllib

import pytest

from tests.server_process import CHECKOUT

pytestmark = pytest.mark.slow

PIN = next(line for line in (CHECKOUT / "requirements.txt").read_text().split() if line.startswith("torch=="))
PYPI_TORCH = PIN.replace("==", "===")
DRIVER_12, DRIVER_13 = "550.54.15, 8.6", "580.65.06, 9.0"
FAKES = {
    "nvidia-smi": '#!/bin/sh\necho "$DRIVER"\n',
    "uname": '#!/bin/sh\necho "$SYSTEM"\n',
    "timeout": '#!/bin/sh\nshift\nexec "$@"\n',
}
TOOLS = (
    "bash",
    "basename",
    "cat",
    "cksum",
    "cp",
    "cut",
    "dirname",
    "find",
    "grep",
    "mkdir",
    "rm",
    "sed",
    "sort",
    "touch",
)


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "my checkout"
    shutil.copytree(CHECKOUT / "scripts", root / "scripts")
    for name in ("start.sh", "test.sh", "requirements.txt", "pyproject.toml", "setup.py"):
        shutil.copy(CHECKOUT / name, root)
    (root / "kernels/cpu/csrc").mkdir(parents=True)
    (root / "kernels/cpu/csrc/tile.h").touch()
    shutil.copy(CHECKOUT / "tests/cli/fake_python.sh", tmp_path / "python")
    # The scripts' whole PATH, which hides this machine's own driver.
    for name, text in FAKES.items():
        fake = tmp_path / ("driver" if name == "nvidia-smi" else "bin") / name
        fake.parent.mkdir(exist_ok=True)
        fake.write_text(text)
        fake.chmod(0o755)
    for name in TOOLS:
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))
    return root


def run(root, *arguments, script="start.sh", fail="", driver="", **settings):
    """The finished process, with the steps that it took; "!" marks the native kernels as required.

    The kernels build beside the install, and are listed after it.
    """
    calls = root.parent / "calls"
    calls.write_text("")
    env = {
        "PATH": os.pathsep.join(str(root.parent / name) for name in ["bin", "driver"][: 1 + bool(driver)]),
        "PYTHON": str(root.parent / "python"),
        "REAL_PYTHON": sys.executable,
        "CALLS": str(calls),
        "FAIL": fail,
        "DRIVER": driver,
        "SYSTEM": "Linux",
        "OWN_TORCH": "cpu cu126 cu129",
    }
    line = [f"{root.name}/{script}", *arguments]
    done = subprocess.run(
        line, cwd=root.parent, env=env | settings, capture_output=True, text=True, timeout=60
    )
    done.steps = sorted(calls.read_text().split(), key=lambda step: step.startswith(("build", "pytest")))
    return done


def packages(root, pattern):
    return sorted(path.stem for path in root.glob(f".venv/lib/*/site-packages/{pattern}.dist-info"))


def install_own_torch(root, version, cuda):
    for words in (["-m", "venv"], ["put_torch", version, repr(cuda)]):
        subprocess.run(
            [root.parent / "python", *words], cwd=root, env=os.environ | {"CALLS": os.devnull}, check=True
        )


@pytest.mark.parametrize(
    ("label", "cuda", "driver", "steps"),
    [
        ("", "13.0", DRIVER_12, [f"{PIN}+cu126"]),
        ("+cu130", "13.0", DRIVER_13, []),
        ("+cpu", None, DRIVER_12, []),
    ],
)
def test_the_torch_that_the_first_release_installed_follows_the_driver(root, label, cuda, driver, steps):
    install_own_torch(root, PIN.partition("==")[2] + label, cuda)
    (root / ".venv/packages.stamp").write_text("1 2")
    assert [step for step in run(root, driver=driver).steps if "torch" in step] == steps


def test_only_the_first_run_installs_and_the_program_gets_its_arguments_folder_and_stdout(root):
    first = run(root, "--model", "a b")
    assert first.steps == ["venv", f"{PIN}+cpu", "install", "build"]
    assert first.stdout.splitlines() == [str(root.parent), "--model", "a b"]
    assert len(first.stderr.splitlines()) == 5 and "some output" not in first.stderr
    second = run(root)
    assert (second.steps, second.stderr) == ([], "")


@pytest.mark.parametrize(
    ("changed", "step"),
    [
        ("requirements.txt", "install"),
        ("pyproject.toml", "install"),
        ("setup.py", "build"),
        ("kernels/cpu/csrc/tile.h", "build"),
        ("kernels/cpu/csrc/new.cpp", "build"),
    ],
)
def test_a_change_repeats_its_step_once(root, changed, step):
    run(root)
    with (root / changed).open("a") as file:
        file.write("changed")
    assert run(root).steps == [step]
    assert run(root).steps == []


def test_a_new_pin_replaces_torch(root):
    run(root)
    (root / "requirements.txt").write_text("torch==9.0\nsetuptools\n")
    assert run(root).steps == ["torch==9.0+cpu", "install"]


def test_a_moved_checkout_is_installed_again(root):
    run(root)
    assert run(root.rename(root.with_name("elsewhere"))).steps == ["install"]


@pytest.mark.parametrize(("step", "again"), [("install", []), ("torch", [f"{PIN}+cpu"])])
def test_a_failed_install_shows_its_whole_log_and_is_retried(root, step, again):
    failed = run(root, fail=step)
    assert (failed.returncode, failed.stdout) == (1, "")
    assert f"some output of {PIN}+cpu" in failed.stderr and f"some output of {step}" in failed.stderr
    assert run(root).steps == [*again, "install", "build"]


def test_the_tests_never_run_on_stale_kernels(root):
    run(root, script="test.sh")
    (root / "kernels/cpu/csrc/tile.h").write_text("broken")
    failed = run(root, script="test.sh", fail="build")
    assert (failed.returncode, failed.steps) == (1, ["build!"])
    assert "some output of build" in failed.stderr
    assert not list(root.glob("kernels/cpu/*.so"))
    assert run(root, script="test.sh").steps == ["build!", "pytest!"]


def test_the_server_starts_without_a_compiler_and_says_so(root):
    started = run(root, fail="build")
    assert started.returncode == 0 and started.stdout
    assert "some output of build" in started.stderr and "g++ or clang++" in started.stderr
    assert run(root).steps == ["build"]


def test_modules_are_compiled_ahead_where_python_would_not_keep_them(root):
    assert run(root, PYTHONDONTWRITEBYTECODE="1").steps[-2:] == ["compile-some", "build"]
    assert run(root, script="test.sh", PYTHONDONTWRITEBYTECODE="1").steps[-2:] == ["compile-all", "pytest!"]
    assert run(root, PYTHONDONTWRITEBYTECODE="1").steps == []


def test_an_old_python_is_refused(root):
    refused = run(root, fail="version")
    assert (refused.returncode, refused.steps) == (1, [])
    assert "3.11 or newer" in refused.stderr


@pytest.mark.parametrize(("driver", "extra"), [("", "cuda13"), (DRIVER_12, "cuda12"), (DRIVER_13, "cuda13")])
def test_the_tests_add_their_packages_once(root, driver, extra):
    run(root, driver=driver)
    assert run(root, script="test.sh", driver=driver).steps == [f"install[{extra},test]", "pytest!"]
    assert run(root, driver=driver).steps == []
    assert run(root, script="test.sh", driver=driver).steps == ["pytest!"]


@pytest.mark.parametrize(
    ("driver", "torch", "install"),
    [
        ("525.60.13, 7.5", f"{PIN}+cu126", "install[cuda12]"),
        ("575.57.08, 8.9\n575.57.08, 8.6", f"{PIN}+cu126", "install[cuda12]"),
        ("570.124.06, 12.0", f"{PIN}+cu129", "install[cuda12]"),
        ("580.65.06, 6.1", f"{PIN}+cu126", "install[cuda12]"),
        ("580.65.06, 7.5", PYPI_TORCH, "install[cuda13]"),
        ("591.44, 12.0", PYPI_TORCH, "install[cuda13]"),
        ("520.61.05, 8.6", f"{PIN}+cpu", "install"),
        ("Failed to initialize NVML: Driver/library version mismatch", f"{PIN}+cpu", "install"),
    ],
)
def test_the_driver_picks_torch_and_cupy(root, driver, torch, install):
    first = run(root, driver=driver)
    assert first.steps == ["venv", torch, install, "build"]
    assert (driver in first.stderr) == ("warning" in first.stderr) == (install == "install")


def test_a_driver_may_appear_change_and_go_and_there_is_one_cupy(root):
    run(root, script="test.sh")
    assert run(root, driver=DRIVER_12).steps == [f"{PIN}+cu126", "uninstall", "install[cuda12]"]
    assert packages(root, "[cn]*") == ["cupy_cuda12x-14", "nvidia_cuda_nvrtc-12"]
    assert run(root, driver=DRIVER_13).steps == [PYPI_TORCH, "uninstall", "install[cuda13]"]
    assert packages(root, "[cn]*") == ["cupy_cuda13x-14", "nvidia_cuda_nvrtc-13"]
    assert [run(root, driver=driver).steps for driver in ("590.48.01, 9.0", "", "broken")] == [[], [], []]
    assert run(root, script="test.sh").steps == ["install[cuda13,test]", "pytest!"]


@pytest.mark.parametrize(
    ("settings", "tried"),
    [
        ({"INDEX_IS_UP": "1"}, [f"{PIN}+cpu", f"index:{PIN}+cpu"]),
        ({}, [f"{PIN}+cpu", f"index:{PIN}+cpu", PIN]),
        ({"INDEX_IS_UP": "1", "PIP_SETTINGS": "global.index-url='https://mirror.test'"}, [f"{PIN}+cpu", PIN]),
        ({"INDEX_IS_UP": "1", "PIP_SETTINGS": ":env:.no-index='1'"}, [f"{PIN}+cpu", PIN]),
        ({"SYSTEM": "Darwin"}, [PIN]),
    ],
)
def test_pytorchs_index_is_asked_only_if_pips_settings_lack_the_build_and_name_no_index(
    root, settings, tried
):
    first = run(root, OWN_TORCH="", **settings)
    assert first.steps == ["venv", *tried, "install", "build"]
    assert ("several GB" in first.stderr) == (tried[1:][-1:] == [PIN])
    assert run(root, OWN_TORCH="", **settings).steps == []


def test_a_new_driver_costs_nothing_that_works_if_its_build_cannot_be_had(root):
    run(root, driver=DRIVER_12)
    before = packages(root, "*")
    assert run(root, driver=DRIVER_13, OFFLINE="1").returncode == 0
    assert packages(root, "*") == before


def test_a_build_that_is_out_of_reach_is_named(root):
    started = run(root, driver=DRIVER_12, OWN_TORCH="")
    assert started.returncode == 0 and "cannot use this GPU" in started.stderr and "/cu126" in started.stderr


@pytest.mark.parametrize(
    ("cuda", "driver", "install", "suits"),
    [
        (None, "", "install", True),
        ("13.0", "", "install", True),
        ("12.8", DRIVER_13, "install[cuda12]", True),
        ("13.0", DRIVER_12, "install[cuda13]", False),
        (None, DRIVER_12, "install[cuda12]", False),
    ],
)
def test_the_users_own_torch_is_kept_and_cupy_follows_it(root, cuda, driver, install, suits):
    install_own_torch(root, "2.11.0+mine", cuda)
    first = run(root, driver=driver)
    assert first.steps == [install, "build"]
    assert ("cannot use this GPU" not in first.stderr) == suits


def test_a_torch_that_the_user_puts_in_later_is_noticed(root):
    run(root, driver=DRIVER_13)
    install_own_torch(root, "2.11.0+mine", "12.8")
    assert run(root, driver=DRIVER_13).steps == ["uninstall", "install[cuda12]"]
    assert packages(root, "[ct]*") == ["cupy_cuda12x-14", "torch-2.11.0+mine"]


def test_the_extras_that_the_scripts_ask_for_exist_and_cuda_means_13():
    extras = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert extras["cuda"] == extras["cuda13"] == [line.replace("12", "13") for line in extras["cuda12"]]
    assert extras["test"]
