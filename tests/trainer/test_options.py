"""What every command's options have in common."""

import pytest
import typer.main
from typer.core import TyperOption
from typer.testing import CliRunner

from trainer.commands.__main__ import app


def single_options(command, words=()):
    for name, inner in getattr(command, "commands", {}).items():
        yield from single_options(inner, (*words, name))
    for option in command.params:
        if isinstance(option, TyperOption) and not (option.multiple or option.is_flag):
            yield words, option.opts


def test_no_command_keeps_only_the_last_of_a_repeated_option():
    found = list(single_options(typer.main.get_command(app)))
    assert {("predict",), ("cloud", "submit")} <= {words for words, _ in found}
    for words, names in dict(found).items():
        result = CliRunner().invoke(app, [*words, names[0], "1", names[-1], "2"])
        assert result.exit_code == 2
        assert f"{max(names, key=len)} takes one value" in result.output


@pytest.mark.parametrize("flags", [[], ["--force", "--force"]])
def test_a_repeat_adds_where_a_command_takes_several(tmp_path, flags):
    (tmp_path / "rows.csv").write_text("x,a,b\n" + "".join(f"{i},{i}.5,{i}.25\n" for i in range(9)))
    arguments = ["init", str(tmp_path / "rows.csv"), "-o", str(tmp_path / "job.yaml"), *flags]
    assert CliRunner().invoke(app, [*arguments, "--label", "a", "--label", "b"]).exit_code == 0
    assert "label: [a, b]" in (tmp_path / "job.yaml").read_text()
