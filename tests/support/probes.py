"""Requests that try the limits of the helper that runs transformers."""

import os
import socket
import time

from graftd_daemon.models.hf.helper.process import Request


class Read(Request[list[bytes]], frozen=True):
    def answer(self, descriptors) -> list[bytes]:
        return [os.pread(descriptor, 9, 0) for descriptor in descriptors]


class Connect(Request[None], frozen=True):
    port: int

    def answer(self, descriptors) -> None:
        socket.socket().connect(("127.0.0.1", self.port))


class OwnCode(Request[None], frozen=True):
    folder: str

    def answer(self, descriptors) -> None:
        from transformers import AutoConfig

        AutoConfig.from_pretrained(self.folder, trust_remote_code=True)


class Allocate(Request[None], frozen=True):
    nbytes: int

    def answer(self, descriptors) -> None:
        bytes(self.nbytes)


class Sleep(Request[None], frozen=True):
    def answer(self, descriptors) -> None:
        time.sleep(600)
