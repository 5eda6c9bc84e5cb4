from functools import partial

import pytest


@pytest.fixture
def run(capsys):
    from . import test_commands

    return partial(test_commands.run, capsys)


@pytest.fixture(scope="session")
def pretrained(tmp_path_factory):
    """Gives the folder of a tiny Hugging Face model of the family named."""
    from tests.seq2seq import tiny_pretrained

    root = tmp_path_factory.mktemp("pretrained")

    def folder(family):
        if not (root / family).exists():
            tiny_pretrained.save(family, root / family)
        return root / family

    return folder
