"""python -m benchmarks [--full] [-k FILTER] [--device cpu|cuda] [--seed N] [--name NAME]"""

import sys
from pathlib import Path

import pytest

folder = Path(__file__).parent
options = ["-o", "python_files=bench_*.py", "-o", "python_functions=bench_*", "-q", "--tb=short"]
sys.exit(pytest.main([str(folder), *options, "--benchmark-quiet", *sys.argv[1:]]))
