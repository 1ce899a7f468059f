"""What `cmake --install` gives works outside the checkout, under any prefix."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from support.install import install
from support.program import Program

EXAMPLES = Path(__file__).parent.parent / "examples"


def output(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture(scope="module")
def prefix(build, tmp_path_factory):
    """Moved after it was installed."""
    folder = tmp_path_factory.mktemp("install")
    install(build, folder / "first")
    return (folder / "first").rename(folder / "prefix")


@pytest.fixture(scope="module")
def libraries(prefix):
    return next(prefix.glob("**/libkeepquant.a")).parent


@pytest.fixture(scope="module")
def flags_by_command(prefix):
    def flags(command):
        lines = output(prefix / "bin/keepquant", command, "--help").splitlines()
        return {word.rstrip(",") for line in lines if line[:3] == "  -" for word in line.split()[:2] if word[0] == "-"}

    lines = output(prefix / "bin/keepquant", "--help").splitlines()
    found = {line.split()[0]: flags(line.split()[0]) for line in lines if line.startswith("  ")}
    assert {"-hf", "--hf-repo", "--expand"} <= found["run"]
    return found


def test_the_libraries_export_only_our_names(prefix, libraries):
    def names(*arguments):
        return {line.split()[2] for line in output("nm", "--defined-only", *arguments).splitlines() if " " in line}

    declared = set(re.findall(r"^KQ_API [^(]*?(\w+)\(", (prefix / "include/keepquant.h").read_text(), re.MULTILINE))
    assert names("--dynamic", libraries / "libkeepquant.so") == declared
    archived = names("--extern-only", libraries / "libkeepquant.a")
    assert declared <= archived
    assert [name for name in archived if not name.startswith("kq_")] == []


@pytest.mark.parametrize("static", [False, True])
def test_pkg_config(build, libraries, tmp_path, static):
    environment = {**os.environ, "PKG_CONFIG_PATH": str(libraries / "pkgconfig"), "LD_LIBRARY_PATH": str(libraries)}
    flags = output("pkg-config", "--cflags", "--libs", *static * ["--static"], "keepquant", env=environment)
    flags = flags.replace("-lkeepquant", "-l:libkeepquant.a") if static else flags
    shutil.copy(EXAMPLES / "matrix.c", tmp_path)
    output("cc", "matrix.c", *shlex.split(flags), "-o", "matrix", cwd=tmp_path)
    assert output(tmp_path / "matrix", "cpu", env=environment) == output(build / "example_matrix", "cpu")
    assert ("libkeepquant.so" in output("readelf", "--dynamic", tmp_path / "matrix")) != static


def test_find_package_gives_the_programs_text(build, prefix, tmp_path):
    model = Program(build, tmp_path).synth("llama --layers 1")
    expected = output(prefix / "bin/keepquant", "run", "-m", model, "-p", "a b", "-n", "32", "--temp", "0")
    project = shutil.copytree(EXAMPLES / "project", tmp_path / "project")
    output("cmake", "-GNinja", f"-DCMAKE_PREFIX_PATH={prefix}", ".", cwd=project)
    output("cmake", "--build", project)
    for kind in ("static", "shared"):
        assert output(project / f"generate_{kind}", model, "a b") == expected != "\n"


def test_the_man_page_has_each_commands_flags(prefix, flags_by_command):
    page = (prefix / "share/man/man1/keepquant.1").read_text().replace("\\-", "-")
    sections = {text.split()[0]: text for text in page.split('\n.SS "keepquant ')[1:]}
    assert flags_by_command == {
        name: {flag for flags in re.findall(r"\.TP\n\\fB(.*)\\fI", text) for flag in flags.split(", ")}
        for name, text in sections.items()
    }


def test_completion(prefix, flags_by_command):
    def complete(*words):
        script = """. "$0"; COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
                    _keepquant "$1" "${@: -1}" "${@: -2:1}"; echo "${COMPREPLY[@]}" """
        completion = prefix / "share/bash-completion/completions/keepquant"
        return set(output("bash", "-c", script, completion, prefix / "bin/keepquant", *words).split())

    assert complete("") == {*flags_by_command, "--help", "--version"}
    for command, flags in flags_by_command.items():
        assert complete(command, "-") == flags | {"--help"}
    assert complete("se") == {"serve", "selftest"}
    assert complete("run", "--expand", "--top") == {"--top-k", "--top-p"}
    assert complete("run", "--expand", "") == flags_by_command["run"]
    assert complete("bench", "-o", "") == complete("bench", "--output", "") == {"md", "json"}
    assert complete("run", "--device", "c") == {"cpu", "cuda"}
    assert complete("run", "-m", "") == complete("quantize", "") == set()  # left to bash, which offers files
