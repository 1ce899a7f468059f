"""The examples print what their arithmetic says they should."""

import subprocess


def test_matrix(build):
    result = subprocess.run([build / "example_matrix"], capture_output=True, text=True, check=True)
    rows = [[float(word) for word in line.split()] for line in result.stdout.splitlines()]
    assert rows == [[32 * x * 0.5 * code for code in (1, 2, 3)] for x in (127, -254)]


def test_matrix_on_an_absent_device(build):
    result = subprocess.run([build / "example_matrix", "abacus"], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, "")
    assert "abacus" in result.stderr
