"""How these formats are recognised. Every open imports this, so it must stay light."""

from graftd_daemon.formats.format import Format

ROWS: list[Format] = []
