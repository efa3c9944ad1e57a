"""Completion in a real bash and a real zsh."""

import os
import shutil
import sys

import pytest

from support.samples import saved, training_state

SHELLS = {
    "bash": (["bash", "--norc", "-i"], 'eval "$(graftd completion bash)"'),
    "zsh": (["zsh", "-f"], 'autoload -U compinit; compinit -uD; eval "$(graftd completion zsh)"'),
}


@pytest.mark.parametrize("name", SHELLS)
def test_files_commands_flags_and_nodes_complete(daemon, terminal, name):
    command, setup = SHELLS[name]
    if not shutil.which(name):
        pytest.skip(f"{name} is not installed")
    saved(training_state(), "my run.pt")
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    shell = terminal(daemon, program=command, env={"PATH": path, "PS1": "> ", "HISTFILE": ""})
    shell.enter(f"{setup}; clear; echo rea''dy")
    shell.wait_for("ready")
    for typed, completed in (
        ("graftd my", "graftd my\\ run.pt"),
        ("param", "parameters"),
        ("--uni", "--unique"),
        ("mod", "model/"),
        ("cl", "model/classifier/"),
        ("w", "model/classifier/weight"),
    ):
        shell.type(typed + "\t")
        shell.wait_for(completed)
    shell.type("\r")
    shell.wait_for("\n80\n")
    shell.wait_for_prompt()
    shell.type("graftd my\\ run.pt diff my\\ run.pt::/opt\t")
    shell.wait_for("run.pt::/optimizer/")
