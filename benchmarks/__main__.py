"""Times our kernels and models beside their peers, and saves a table, JSON and plots."""

import argparse
import sys
from pathlib import Path

import pytest

from .harness.options import add_options

parser = argparse.ArgumentParser(
    "python -m benchmarks",
    description=__doc__,
    epilog="Other options go to pytest. Its -k takes a heading, or an expression of words from the "
    "headings and the cases' names, such as 'attention and not drawn'.",
    allow_abbrev=False,
)
add_options(parser.add_argument)
parser.add_argument("--pytest-help", action="store_true", help="list pytest's own options")
arguments = ["--help"] if parser.parse_known_args()[0].pytest_help else sys.argv[1:]

folder = Path(__file__).parent
options = ["-o", "python_files=bench_*.py", "-o", "python_functions=bench_*", "-q", "--tb=short"]
sys.exit(pytest.main([str(folder), *options, "--benchmark-quiet", *arguments]))
