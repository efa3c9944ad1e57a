"""Someone who knows a command's name and its heading in `help` can guess its file."""

import pytest

from graftd_daemon.commands import table

LISTED = [command for command in table().values() if command.group]


@pytest.mark.parametrize("command", LISTED, ids=lambda command: command.name)
def test_a_command_is_in_its_groups_folder_in_a_file_named_for_it(command):
    folder, file = command.handler.__module__.removeprefix("graftd_daemon.commands.").split(".")
    assert folder == command.group.lower()
    assert f"_{command.name.replace('-', '_')}_" in f"_{file}_"
