"""Each `sh` block of the manual runs in bash, on the build folder that QDELTA_BUILD names."""

import os
import re
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*/*.md"))]

#: How the commands start that do not run here.
LEFT_OUT = [
    # Other steps of CI, or tests that supply their input, run these.
    r"make test|make docs|\.ci/run|build/ci/|python/test\.sh build lint",
    r"(build/bin/)?qdelta |g\+\+ .*# prints|python -c \"import harness",
    r"cmake --build build/cpu|python python/tests/blind_kernels",
    # These need a GPU, or compile every CUDA kernel once more.
    r"python bench/cuda/|compute-sanitizer|nvcc|pip install .*(tilelang|QDELTA_CUDA)",
    # These download a data set, and compile ggml.
    r"python -c .*lm_eval|pip install -r bench/peers",
]

SMALL_MODEL = (
    "--width 16 --layers 3 --heads 2 --vocabulary 400 --context 96 --batch 2 --tokens 960 --seeds 1"
    " --prompts 2 --lengths 8 --load 4 --updates 2 --distances 90"
)
SMALL_STUDY = "--development 1 --sources 2 --load 2 --distance 60 --loads 1 2 --distances 40"

#: In order: what the page leaves to its reader, and then less of the same work.
CHANGES = {
    r"\$HOME": "$SCRATCH",
    r"(?<![\w/-])build(?=[/\s])": "$BUILD",
    r"app\.c\b": "examples/c/prefill_then_decode.c -o $SCRATCH/app",
    r"qdelta/include(.*)app\.cpp": r"include\1examples/one_step.cpp -o $SCRATCH/app",
    r"^(?=apt-get|head |python -m qdelta)": "cd $SCRATCH; ",
    r"^make wheel CUDA=1": "make wheel",
    r"^pip install ": "pip install --no-build-isolation -C build-dir=$BUILD/pip ",
    r"^make bench-checker": r"\g<0> ARGS='--types float32 --share 0.1'",
    r"^make bench .*": "BENCHMARK_MIN_TIME=0.001 make bench ARGS=--benchmark_filter=decode",
    r"^make bench-peers": r"\g<0> ARGS='--peers onnxruntime --rounds 1 --filter decode'",
    r"^make bench-python": r"\g<0> ARGS='--only overhead'",
    r"(verdicts\.py .*) ggml": r"\1 --kinds ordinary",
    r"(experiments compare +\S+ +\S+)(.*)": rf"\1 --rules qdelta \2 {SMALL_MODEL}",
    r"experiments protocol .*": rf"\g<0> {SMALL_STUDY}",
    r"experiments dynamics .*": r"\g<0> --passages 1 --context 70",
    r"memory\.experiment .*": r"\g<0> --steps 3 --seeds 1 --sources 2 --jobs 1 --variants qdelta",
}


def script_of(block):
    lines = block.replace("\\\n", "").splitlines()
    kept = [line for line in lines if line and not re.match("|".join(LEFT_OUT), line)]
    script = "".join(re.sub(r" +# .*", "", line) + "\n" for line in kept)
    for pattern, replacement in CHANGES.items():
        script = re.sub(pattern, replacement, script, flags=re.M)
    return script


def scripts():
    for page in PAGES:
        blocks = re.findall(r"^```sh\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)
        for number, script in enumerate(map(script_of, blocks), 1):
            if script:
                yield pytest.param(script, id=f"{page.stem}-{number}")


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """With a virtual environment to install into, which also sees the packages of this one."""
    folder = tmp_path_factory.mktemp("venv")
    venv.create(folder, with_pip=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "outer.pth").write_text(sysconfig.get_path("purelib"), "utf-8")
    tools = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["build-system"]["requires"]
    subprocess.check_call([folder / "bin/pip", "install", "--quiet", *tools])
    return os.environ | {
        "BUILD": os.environ["QDELTA_BUILD"],
        "PATH": f"{folder}/bin:{os.environ['PATH']}",
        "QDELTA_VENV": sys.prefix,
    }


def bash(script, environment):
    options = {"cwd": ROOT, "env": environment, "text": True, "errors": "replace", "timeout": 1800}
    command = ["bash", "-exc", script]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options)


def skip_without_its_libraries(script, environment):
    needs = {
        "apt-get download": "apt-cache show linux-doc-6.1",
        "beside_ggml": "grep -q 'GGML_CPU_LIBRARY.*=/' $BUILD/CMakeCache.txt",
        "qdelta_onnxruntime": "grep -q 'ONNXRUNTIME_INCLUDE_DIR.*=/' $BUILD/CMakeCache.txt",
    }
    configure = "cmake -S . -B $BUILD -DQDELTA_EXAMPLES=ON"
    for words, probe in needs.items():
        if words in script and bash(f"{configure}; {probe}", environment).returncode != 0:
            pytest.skip(f"this fails here: {probe}")


@pytest.mark.parametrize("script", list(scripts()))
def test_a_block_runs(script, environment, tmp_path):
    skip_without_its_libraries(script, environment)
    (tmp_path / "text.txt").write_bytes(b"".join(page.read_bytes() for page in PAGES))
    if "pip install" in script:
        script += f"cd {ROOT}; PYTHONPATH= python examples/python/prompt_and_decode.py\n"

    done = bash(script, environment | {"SCRATCH": str(tmp_path)})

    assert done.returncode == 0, done.stdout[-5000:]
