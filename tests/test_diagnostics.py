from transformer_kernels.backends import cpp
from transformer_kernels.cli import main


def test_info(capsys):
    assert main(["info"]) == 0
    assert f"running {cpp.extension.instruction_set()}" in capsys.readouterr().out


def test_check_passes(capsys):
    assert main(["check"]) == 0
    assert capsys.readouterr().out.count("| ok |") >= 39


def test_check_reports_a_wrong_kernel_and_goes_on(capsys, monkeypatch):
    monkeypatch.setattr(cpp, "softmax_backward", lambda grad, *args: grad.zero_())
    assert main(["check"]) == 1
    out = capsys.readouterr().out
    assert (out.count("wrong result"), out.count("| cpu |")) == (3, 45)
