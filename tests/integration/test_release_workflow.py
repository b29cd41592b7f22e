"""The workflows' own commands, run job by job in separate folders, from a tag to an install.

GitHub is played by `Hub`, `gh` by a script and the GPU by a stand-in driver. The rest is real.
"""

import collections
import functools
import http.server
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import yaml
from uv import find_uv_bin

from kernelwright.adopt.init import WORKFLOW_FOLDER
from kernelwright.cell import TorchSource
from kernelwright.files import sha256_of, write_atomically
from kernelwright.provision.python_env import provision_python_env
from kernelwright.release.assemble import NO_GPU_NOTE
from kernelwright.versions import Release

DRIVER = r"""
#include <string.h>
int cuDriverGetVersion(int* version) { *version = 13000; return 0; }
int cuInit(int flags) { return 0; }
int cuDeviceGetCount(int* count) { *count = 1; return 0; }
int cuDeviceGet(int* card, int index) { *card = 0; return 0; }
int cuDeviceGetName(char* to, int size, int card) { strcpy(to, "Stand-in"); return 0; }
int cuDeviceTotalMem_v2(size_t* bytes, int card) { *bytes = 1 << 30; return 0; }
int cuDeviceGetAttribute(int* value, int key, int card) { *value = key == 75 ? 9 : 0; return 0; }
"""
GH = Path(__file__).parents[1] / "data/gh.py"
PAGES = {"build_type": "legacy", "source": {"branch": "gh-pages", "path": "/"}}
FREE_OF_TORCH = 'targets = [{ cuda = "13.0" }]\n[archs]\ndefault = "9.0"\nampere = "8.0"\n'
#: Its text differs for each torch. Its kernel is costly, and reads the arch list as CUB does.
TIED_TO_TORCH = {
    "csrc/kernel.cu": """
        #include <torch/version.h>
        extern "C" int built_for() { return TORCH_VERSION_MINOR; }
        __global__ void mix(float* x) {
          constexpr int archs[] = {__CUDA_ARCH_LIST__};
          #pragma unroll
          for (int i = 0; i < 1500; ++i) x[i] = x[i + 1] * x[i + 7] + sizeof(archs);
        }
        """,
    "csrc/origin.cpp": """
        #include <c10/util/Exception.h>
        extern "C" void check(int x) { TORCH_CHECK(x); }
        """,
    "tiny_ops/__init__.py": """
        import ctypes, pathlib, torch
        library = ctypes.CDLL(next(pathlib.Path(__file__).parent.glob("_C*.so")))
        """,
    "tests/test_import.py": """
        import pytest, tiny_ops, torch
        def test_it(): assert torch.__version__.startswith(f"2.{tiny_ops.library.built_for()}.")
        @pytest.mark.gpu
        def test_marked(): pass
        """,
    "setup.py": """
        from setuptools import setup
        from torch.utils.cpp_extension import BuildExtension, CUDAExtension

        setup(
            name="tiny-ops",
            version="1.0",
            packages=["tiny_ops"],
            ext_modules=[CUDAExtension("tiny_ops._C", ["csrc/kernel.cu", "csrc/origin.cpp"])],
            cmdclass={"build_ext": BuildExtension},
        )
        """,
    "kernelwright.toml": """
        targets = [{ torch = "2.10.0" }, { torch = "2.11.0" }, { torch = "2.14.0" }]
        combine = true
        guard = ["tiny_ops"]
        index-url = "ADDRESS/pages/whl"
        archs = { default = "8.0 9.0" }
        """,
}
#: A real torch can't use the stand-in driver, so on the GPU runner it is told that it can.
PRETENDS_TO_SEE_A_GPU = """
import sys
from kernelwright.cli import main
from kernelwright.gpu_testing import run_suites
run_suites._require_working_torch = lambda wheel, python: None
sys.exit(main())
"""


def run(*command, status=0, **options):
    done = subprocess.run(
        command, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options
    )
    assert done.returncode == status, done.stdout
    return done.stdout


class Hub:
    """Runs a workflow's jobs. They share only the repository, artifacts and caches."""

    def __init__(self, folder, repository, address, variables, name="release"):
        self.folder, self.repository = folder, repository
        self.workflow = yaml.safe_load((repository / WORKFLOW_FOLDER / f"{name}.yml").read_text())
        self.outputs, self.passed, self.attempt, self.gpu_runner = {}, set(), 0, ""
        self.program("python")
        self.program("kernelwright", "-m", "kernelwright")
        self.program("gh", "-S", GH)
        self.github = {"releases": {}, "pages": PAGES, "builds": []}
        # The tests share the user's toolchains and torches, and must not evict any.
        assert self.workflow["env"].pop("KERNELWRIGHT_HOME_SIZE")
        self.variables = {
            **variables,
            **self.workflow["env"],
            "PATH": f"{folder / 'bin'}:{variables['PATH']}",
            "SERVED": str(folder / "served"),
            "GITHUB_SERVER_URL": address,
            "GITHUB_REPOSITORY": "team/tiny",
            "GITHUB_REF_TYPE": "tag",
            "GITHUB_REF_NAME": "v1.0",
            "GITHUB_ACTOR": "test",
            "GIT_CONFIG_COUNT": "1",
            "GIT_CONFIG_KEY_0": f"url.{repository}.insteadOf",
            "GIT_CONFIG_VALUE_0": f"{address}/team/tiny",
        }

    def program(self, name, *arguments):
        command = shlex.join(map(str, [sys.executable, *arguments]))
        script = f'#!/bin/sh\nexec {command} "$@"\n'
        write_atomically(self.folder / "bin" / name, script, executable=True)

    @property
    def github(self):
        return json.loads((self.folder / "served/github.json").read_text())

    @github.setter
    def github(self, state):
        write_atomically(self.folder / "served/github.json", json.dumps(state))

    def job(self, name, *, group=None, status=0, installs=False, **variables):
        """Returns what its commands printed. With a status, its last command must end in that.

        Unless it `installs` kernelwright, the job runs the copy that is being tested.
        """
        job = self.workflow["jobs"][name]
        needs = job.get("needs", [])
        assert self.passed >= ({needs} if isinstance(needs, str) else set(needs))
        self.attempt += 1
        runner = self.runner = self.folder / f"runner-{self.attempt}"
        (runner / "temp").mkdir(parents=True)
        (runner / "work").mkdir()
        context = {
            "runner.temp": runner / "temp",
            "matrix.group": group,
            "matrix.cell": group,
            "vars.GPU_RUNNER": self.gpu_runner,
            "github.ref": "refs/tags/v1.0",
            "github.run_id": 1,
            "github.run_attempt": self.attempt,
            "github.repository": "team/tiny",
            "github.token": "none",
        }
        text = re.sub(r"\$\{\{ (.*?) \}\}", lambda m: str(context[m[1]]), json.dumps(job["steps"]))
        steps = [step for step in json.loads(text) if step.get("if") != "failure()"]
        env = {**self.variables, **variables, "RUNNER_TEMP": str(runner / "temp")}
        env |= {"GITHUB_OUTPUT": str(runner / "output"), "GITHUB_PATH": str(runner / "path")}
        env |= {"KERNELWRIGHT_CACHE_DIR": str(runner / "cache")}
        last, printed = [step for step in steps if "run" in step][-1], ""
        for step in steps:
            if "uses" in step:
                action = re.sub(r"\W", "_", step["uses"].partition("@")[0].removeprefix("actions/"))
                getattr(self, action)(step["with"], runner, env)
            elif installs or "$KERNELWRIGHT" not in step["run"]:
                printed += run(
                    *("bash", "-eo", "pipefail", "-c", step["run"]),
                    cwd=runner / "work",
                    env=env | step.get("env", {}),
                    status=status if step is last else 0,
                )
                if status and step is last:
                    return printed
                if (runner / "path").exists():
                    env["PATH"] = f"{(runner / 'path').read_text().strip()}:{env['PATH']}"
        if (runner / "output").exists():
            self.outputs.update([(runner / "output").read_text().split("=", 1)])
        self.passed.add(name)
        return printed

    def checkout(self, inputs, runner, env):
        run("git", "clone", "--branch", "v1.0", self.repository, runner / "work")

    def setup_python(self, inputs, runner, env):
        assert inputs["python-version"] == "{}.{}".format(*sys.version_info)

    def upload_artifact(self, inputs, runner, env):
        path, artifact = Path(inputs["path"]), self.folder / "artifacts" / inputs["name"]
        shutil.rmtree(artifact, ignore_errors=True)
        if path.is_dir():
            shutil.copytree(path, artifact, ignore=shutil.ignore_patterns(".*"))
            return
        found = list(path.parent.glob(path.name))
        assert found or inputs["if-no-files-found"] == "ignore"
        for each in found:
            artifact.mkdir(exist_ok=True)
            (shutil.copytree if each.is_dir() else shutil.copy)(each, artifact / each.name)

    def download_artifact(self, inputs, runner, env):
        for artifact in self.folder.glob(f"artifacts/{inputs.get('name') or inputs['pattern']}"):
            shutil.copytree(artifact, inputs["path"], dirs_exist_ok=True)

    def cache_save(self, inputs, runner, env):
        for folder in Path("/").glob(inputs["path"][1:]):
            kept = self.folder / "caches" / inputs["key"] / folder.relative_to(runner)
            shutil.copytree(folder, kept)

    def cache_restore(self, inputs, runner, env):
        for kept in self.folder.glob(f"caches/{inputs['restore-keys']}*"):
            shutil.copytree(kept, runner, dirs_exist_ok=True)


@pytest.fixture
def server(tmp_path):
    """The address of tmp_path/served, and the paths that were asked for."""
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *details):
            asked.append(self.path)

    handler = functools.partial(Handler, directory=tmp_path / "served")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as httpd:
        threading.Thread(target=httpd.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{httpd.server_port}", asked
        httpd.shutdown()


@pytest.fixture
def hub_for(project, cli, environment, server, tmp_path):
    """Commits and tags the tiny project with these files and its workflows, and returns its Hub."""

    def make(files, workflow="release"):
        address = server[0]
        root = project("tiny", {name: files[name].replace("ADDRESS", address) for name in files})
        run("git", "init", root)
        cli("init", "--workflow", root)
        for command in ("add .", "commit -m Start", "tag v1.0"):
            run("git", "-c", "user.name=t", "-c", "user.email=t@t", *command.split(), cwd=root)
        return Hub(tmp_path, root, address, environment.variables, workflow)

    return make


@pytest.fixture
def stand_in_gpu(tmp_path):
    (tmp_path / "driver").mkdir()
    run("cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "driver/libcuda.so.1", input=DRIVER)
    return {"LD_LIBRARY_PATH": str(tmp_path / "driver")}


def only_our_index():
    """Returns variables under which an installer knows no index, and no other setting."""
    clean = {name: text for name, text in os.environ.items() if not re.match("PIP_|UV_", name)}
    return clean | {"PIP_CONFIG_FILE": os.devnull, "PIP_DISABLE_PIP_VERSION_CHECK": "1"}


def released(folder, place="served/team/tiny/releases/download/v1.0"):
    run("sha256sum", "--check", "SHA256SUMS", cwd=folder / place)
    return json.loads((folder / place / "release.json").read_text())


def test_from_a_tag_to_an_install(hub_for, stand_in_gpu, server, tmp_path):
    (address, asked), hub = server, hub_for({"kernelwright.toml": FREE_OF_TORCH})
    hub.job("sdist")
    groups = json.loads(hub.outputs["groups"])
    assert groups == ["cu130-default", "cu130-ampere"]
    for group in groups:
        hub.job("build", group=group)
        assert steps_run(hub, "build")["cu130", "cicc"]
    first = {path.name: sha256_of(path) for path in tmp_path.glob("artifacts/*/*/*.whl")}
    hub.job("build", group=groups[0])
    assert not steps_run(hub, "build")["cu130", "cicc"]
    hub.job("combine")

    assert "Skipped the GPU tests" in hub.job("test-gpu", CUDA_VISIBLE_DEVICES="")
    hub.job("assemble")
    assert NO_GPU_NOTE in released(tmp_path, "artifacts/release")["notes"]

    hub.gpu_runner = "gpu"
    assert "Error code: no-gpu" in hub.job("test-gpu", status=1, CUDA_VISIBLE_DEVICES="")
    hub.job("test-gpu", **stand_in_gpu)
    for name in ("assemble", "publish"):
        hub.job(name)
    hub.github |= {"pages": None}
    assert "Settings > Pages" in hub.job("index", status=1)
    hub.github |= {"pages": PAGES}
    hub.job("index")
    assert hub.passed == set(hub.workflow["jobs"])
    assert (tmp_path / "served/pages/.nojekyll").exists()

    manifest = released(tmp_path)
    assert NO_GPU_NOTE not in manifest["notes"]
    assert {each["file"]: each["sha256"] for each in manifest["wheels"]} == first
    for each in manifest["wheels"]:
        tested = [test["gpu"] for test in each["gpu_tests"]]
        assert tested == (["Stand-in"] if each["archs"] == "9.0" else [])

    installers = {
        "pip": [
            sys.executable,
            "-m",
            "pip",
            "install",
            "--isolated",
            "--no-cache-dir",
            "--disable-pip-version-check",
        ],
        "uv": [find_uv_bin(), "pip", "install", "--no-config", "-n", "-p", sys.executable],
    }
    for channel, archs in {"cu130": "9.0", "cu130.ampere": "8.0"}.items():
        for name, command in installers.items():
            asked.clear()
            site, index = tmp_path / f"{name}-{channel}", f"{address}/pages/whl/{channel}/"
            run(*command, "--target", site, "--index-url", index, "tiny-ops", env=only_our_index())
            record = site / f"tiny_ops-1.0+{channel}.dist-info/kernelwright.json"
            assert json.loads(record.read_text())["archs"] == archs
            assert any(path.endswith(".whl.metadata") for path in asked)
            run(sys.executable, "-c", "import tiny_ops", cwd=site)


def test_a_release_that_exists_gets_the_files_and_loses_none(hub_for, tmp_path):
    hub = hub_for({"kernelwright.toml": FREE_OF_TORCH})
    hub.passed.add("assemble")
    files, assets = tmp_path / "artifacts/release", tmp_path / "served/team/tiny/releases/download"
    write_atomically(files / "pypi/a.whl", "")
    write_atomically(files / "a+cu130.whl", "wheel")
    made_by_hand = {"draft": False, "prerelease": False}
    hub.github |= {"releases": {"v1.0": made_by_hand, "v1.0rc1": made_by_hand}}
    versions = {"1.0": False, "1.0rc1": True, "1.1.dev1": True, "1.1.post1+beta": False}
    for version, is_pre in versions.items():
        write_atomically(files / "release.json", json.dumps({"version": version}))
        hub.job("publish", GITHUB_REF_NAME=f"v{version}")
        assert hub.github["releases"][f"v{version}"] == {"draft": False, "prerelease": is_pre}
        assert sorted(os.listdir(assets / f"v{version}")) == ["a+cu130.whl", "release.json"]

    hub.job("publish", GITHUB_REF_NAME=f"v{version}")
    write_atomically(files / "a+cu130.whl", "other bytes")
    assert "has another a+cu130.whl" in hub.job("publish", status=1)
    assert (assets / "v1.0/a+cu130.whl").read_text() == "wheel"


def test_the_largest_release_stays_within_githubs_rates(hub_for, tmp_path):
    hub, calls = hub_for({"kernelwright.toml": FREE_OF_TORCH}), tmp_path / "served/calls"
    hub.passed.add("assemble")
    write_atomically(
        tmp_path / "bin/sleep", f'#!/bin/sh\necho sleep "$1" >> {calls}', executable=True
    )
    write_atomically(tmp_path / "artifacts/release/release.json", '{"version": "1.0"}')
    for number in range(999):
        (tmp_path / f"artifacts/release/{number}.whl").touch()
    hub.job("publish")
    now, uploads = 0, []
    for words in map(str.split, calls.read_text().splitlines()):
        now += int(words[1]) if words[0] == "sleep" else 0
        uploads += [now] * len(words[3:]) if words[1] == "upload" else []
    assert (
        len(uploads)
        == len(os.listdir(tmp_path / "served/team/tiny/releases/download/v1.0"))
        == 1000
    )
    for seconds, most in ((60, 80), (3600, 400)):
        assert all(
            later - first >= seconds for first, later in zip(uploads, uploads[most:], strict=False)
        )
    assert now < 3 * 3600

    calls.unlink()
    hub.job("publish")
    assert len(calls.read_text().splitlines()) == 3


#: In the place of `index`. While it first runs, another release pushes the branch.
OVERTAKEN = """
import os, pathlib, subprocess
pathlib.Path("ours").touch()
if not os.path.exists("../overtaken"):
    os.mkdir("../overtaken")
    subprocess.run(["git", "-C", os.environ["ORIGIN"], "branch", "gh-pages"], check=True)
"""


def test_an_index_that_is_overtaken_keeps_both_releases(hub_for, tmp_path):
    hub = hub_for({"kernelwright.toml": FREE_OF_TORCH})
    assert "concurrency" not in hub.workflow["jobs"]["index"]
    hub.passed.add("publish")
    hub.program("kernelwright", "-c", OVERTAKEN)
    assert "rejected" in hub.job("index", ORIGIN=str(hub.repository))
    assert {"ours", "setup.py"} <= set(os.listdir(tmp_path / "served/pages"))


def test_a_pull_request_builds_the_ends_of_the_matrix(hub_for):
    settings = 'targets = [{ torch = "2.11.0" }, { torch = "2.9.1" }, { torch = "2.10.0" }]\n'
    settings += 'python = ["3.12", "3.14t", "3.10"]\npython-abi = "tied"\ntorch-abi = "tied"\n'
    hub = hub_for({"kernelwright.toml": settings}, "pull-request")
    hub.job("plan")
    cells = ["cu128-torch2.9-py3.10-default", "cu130-torch2.11-py3.14t-default"]
    assert json.loads(hub.outputs["cells"]) == cells


@pytest.mark.slow
def test_a_pull_request_installs_afresh_and_tests_its_wheel(hub_for):
    hub = hub_for({"kernelwright.toml": FREE_OF_TORCH}, "pull-request")
    hub.program("kernelwright", "-c", "raise SystemExit('left by an earlier job')")
    hub.job("plan", installs=True)
    hub.program("kernelwright", "-m", "kernelwright")
    (cell,) = json.loads(hub.outputs["cells"])
    assert "1 passed, 0 skipped (0 for a GPU)" in hub.job("test-wheels", group=cell)


def steps_run(hub, purpose):
    """Counts the compiler steps that the last job ran, by the cell's label and the step's name."""
    counts = collections.Counter()
    for trace in hub.runner.glob(f"temp/parts/work/{purpose}/dist/logs/*.trace.json"):
        label = re.match(r"cu\d+(-torch[\d.]+)?", trace.name)[0]
        for event in json.loads(trace.read_text())["traceEvents"]:
            if event["name"].endswith(".cu"):
                counts[label, event["cat"]] += 1
    return counts


@pytest.mark.slow
def test_from_a_tag_to_one_wheel_for_every_torch(
    hub_for, stand_in_gpu, server, cli, environment, tmp_path
):
    address, hub = server[0], hub_for(TIED_TO_TORCH)
    hub.job("sdist")
    assert json.loads(hub.outputs["groups"]) == ["cu128-default", "cu130-default"]
    for group in ("cu128-default", "cu130-default"):
        hub.job("build", group=group)
    built, checked = steps_run(hub, "build"), steps_run(hub, "self-check")
    assert (built["cu130-torch2.11", "ptxas"], checked["cu130-torch2.11", "plain"]) == (2, 1)
    for step in ("cicc", "ptxas", "plain"):
        assert (built + checked)["cu130-torch2.14", step] == 0

    hub.job("combine")
    hub.gpu_runner = "gpu"
    hub.program("kernelwright", "-c", PRETENDS_TO_SEE_A_GPU)
    hub.job("test-gpu", **stand_in_gpu)
    for name in ("assemble", "publish", "index"):
        hub.job(name)
    manifest = released(tmp_path)
    (combined,) = (each for each in manifest["wheels"] if each["channel"] == "combined")
    tested = [Release.of(each["torch"]) for each in combined["gpu_tests"]]
    assert tested == [(2, 10), (2, 11), (2, 14)]
    assert manifest["pypi"][0]["sha256"] == combined["sha256"]
    wheels = tmp_path / "artifacts/wheels-combined"
    printed = cli("test-wheels", "--project", hub.repository, "--wheels", wheels).stdout
    assert printed.count(": 1 passed, 1 skipped (1 for a GPU)") == 3

    # A user with torch 2.10 installs the wrong cell's wheel, and pastes the guard's advice.
    running = Release(*sys.version_info[:2])
    theirs = provision_python_env(running, TorchSource("2.10.0"), Release(12, 8), [], environment)
    user, index = tmp_path / "user", f"{address}/pages/whl/"
    run(sys.executable, "-m", "venv", user)
    (site,) = user.glob("lib/*/site-packages")
    (site / "torch.pth").write_text("\n".join(map(str, theirs.site_dirs)))
    env = only_our_index() | {"PIP_INDEX_URL": f"{address}/empty/", "PATH": str(user / "bin")}

    def shell(command, status=0):
        return run("/bin/sh", "-c", command, env=env, cwd=user, status=status)

    imports = "python -c 'import tiny_ops; print(tiny_ops.library.built_for())'"
    shell(f"pip install --no-deps tiny-ops --index-url {index}cu130.torch2.11/")
    shell(shell(imports, status=1).partition("Install this build instead: ")[2])
    assert shell(imports).endswith("10\n")
    shell("pip uninstall --yes tiny-ops")
    assert "Successfully installed tiny-ops-1.0\n" in shell(f"pip install tiny-ops -i {index}")
    assert shell(imports).endswith("10\n")
