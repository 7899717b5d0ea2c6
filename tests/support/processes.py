"""Child interpreters that can import the package and the tests' helpers."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
# None in sys.modules makes an import fail as if the package were not installed.
WITHOUT_TRITON = "import sys; sys.modules['triton'] = None\n"
NOTICE = re.compile(r"^sdpa_rocm: compiling (.+) for \w+; .*\n", re.MULTILINE)


def start(*arguments, root=ROOT, **settings):
    paths = [root, root / "tests", *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    environment = os.environ | {name: str(value) for name, value in settings.items()}
    environment["PYTHONPATH"] = os.pathsep.join(str(path) for path in paths if path)
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=root,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    stdout, stderr = process.communicate()
    # The suite's filter, which makes this warning an error, does not reach other processes.
    assert not re.search(
        r"(Warning|Left out for \w+): sdpa_rocm: this Triton cannot build", stderr
    ), stderr
    # Whether a program compiles depends on what earlier tests have left in the cache.
    result = subprocess.CompletedProcess(
        process.args, process.returncode, stdout, NOTICE.sub("", stderr)
    )
    result.compiled = NOTICE.findall(stderr)
    return result


def run(*arguments, **settings):
    return finish(start(*arguments, **settings))


def run_python(program, **settings):
    return run("-c", textwrap.dedent(program), **settings)


def run_command(*arguments, **settings):
    return run("-m", "torch_sdpa_rocm", *arguments, **settings)
