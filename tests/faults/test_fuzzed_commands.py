"""Random command lines on every format: a result or a clear error, and the session stays sound."""

import random
import socket
from pathlib import Path

import pytest

import graftd
from graftd.language import grammar
from graftd.language.interpreter import Interpreter
from graftd.transport.attachment import Attachment
from graftd_protocol.table import Table
from support import specimens
from support.fuzzing import IS_LONG, ROUNDS, Refusals, mutated

# These leave the session, run the user's own code, may never end, or start a framework.
LEFT_OUT = ("each", "timeline", "exit", "close", "py", "save", "compare", "load")
COMMANDS = [c for c in Table.load().commands.values() if c.name not in LEFT_OUT]
ODD = ["", "*", "**", "..", "/", "{a,b}", "{0..2}", "new", "new/", "é", "[0]", "\\", "-", "0:2,::2"]
NUMBERS = ["0", "1", "2", "3", "-1", "4", "16", "0.5", "nan", "1,1", "99999999999999999999"]
WORDS = {"dtype": ["float16", "int8", "bool", "complex64", "float8_e5m2"], "device": ["cuda:1"]}


def _word(parameter, chance, paths, name):
    if parameter.word == "file":
        return "out/" + chance.choice(["x.pt", "x.safetensors", "x.png", "x.h5", "x.npz", name])
    if parameter.word == "checkpoint":
        return chance.choice([name, f"{name}::{chance.choice(paths)}", f"::{chance.choice(paths)}"])
    if chance.random() < 0.15:
        return chance.choice([*ODD, chance.choice(paths) + chance.choice(["/*", "/new", "[0]"])])
    if parameter.word == "path":
        return chance.choice(paths)
    texts = ["weight", "a", "^", r"(\d)", "true", "[1]"] * ("string" in parameter.types)
    return chance.choice(parameter.choices or WORDS.get(parameter.word) or NUMBERS + texts)


def random_words(chance, paths, name):
    command = chance.choice(COMMANDS)
    words = [command.name]
    for parameter in command.parameters:
        if parameter.word and (
            parameter.required or chance.random() < (0.2 if parameter.flags else 0.8)
        ):
            count = chance.choice([1, 1, 2]) if parameter.is_list and parameter.is_positional else 1
            values = [_word(parameter, chance, paths, name) for _ in range(count)]
            words += parameter.flags[:1] + values * bool(parameter.metavar)
    return words


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", specimens.ALL if IS_LONG else specimens.WRITERS)
def test_random_commands_then_a_crash(new_daemon, name, capsys):
    """Whatever was acknowledged is back after kill -9, and then saves as it hashes."""
    daemon, chance = new_daemon(), random.Random(name)
    Path("out").mkdir()
    count, name = 4 * specimens.rounds(name), specimens.entry(specimens.write(name))
    ckpt, refusals = graftd.open(name), Refusals(daemon)
    shell = Interpreter(Attachment(name, "fuzzer"))
    for number in range(count):
        if number % 40 == 0:
            with refusals.allowed():
                ckpt.revert(force=True)
        paths = ["/", *(entry["path"] for entry in ckpt.find("/")["entries"])]
        words = random_words(chance, paths, name)
        with refusals.allowed(words):
            shell.execute(words)
        if number % (count // 2 if IS_LONG else 200) == 199:
            before = ckpt.status()["unsaved"], ckpt.hash()["tensors"]
            daemon.kill()
            shell.attachment.disconnect()
            ckpt.exit()
            assert (ckpt.status()["unsaved"], ckpt.hash()["tensors"]) == before
        capsys.readouterr()
    assert 0 < refusals.count < 0.9 * count


def test_mutated_lines_always_parse_or_are_refused(daemon, capsys):
    chance, refusals = random.Random(0), Refusals(daemon)
    shell = Interpreter(Attachment(specimens.write("zip.pt"), "fuzzer", private=True))
    safe = [c for c in COMMANDS if all(p.word not in ("file", "checkpoint") for p in c.parameters)]
    examples = [line.encode() for command in safe for line in command.examples if "::" not in line]
    for _ in range(20 * ROUNDS):
        line = mutated(chance.choice(examples), chance).decode("utf-8", "surrogateescape")
        with refusals.allowed(line):
            for statement in grammar.statements(line, {command.name for command in safe}):
                if isinstance(statement, list):
                    shell.execute(statement)
    capsys.readouterr()
    assert refusals.count


@pytest.mark.parametrize("packed", [False, True])
def test_mutated_frames_cost_only_their_connection(daemon, packed):
    chance, bystander = random.Random(packed), daemon.connect()
    bystander.open(Path(specimens.write("zip.pt")).absolute(), private=True)
    sender, receiver = socket.socketpair()
    recorder = daemon.connect(packed=packed)
    recorder.socket, recorder.session = sender, bystander.session
    recorder.start("ls", path="/model", limit=3, workDoneToken="t")
    recorder.send({"method": "$/cancelRequest", "params": {"id": 1}})
    frames = receiver.recv(1 << 16)
    for _ in range(5 * ROUNDS):
        client = daemon.connect()
        client.socket.sendall(mutated(frames, chance))
        client.socket.shutdown(socket.SHUT_WR)
        while reply := client.receive():
            assert reply.get("error", {}).get("code") != graftd.InternalError.code, daemon.log()
        client.close()
    assert bystander.names() == ["epoch", "model", "optimizer"]
