"""Reading ahead in a remote file."""

import random

from graftd_daemon.storage.remote.failures import refusal
from graftd_daemon.storage.remote.files import RemoteFile
from graftd_daemon.storage.remote.store import Answer, Store
from support.daemons import wait_until

CONTENT = random.Random(0).randbytes(8 << 20)


class Faltering(Store):
    refused, is_up = 0, False

    async def get(self, name, start, end):
        if start > 6 << 20 and not self.is_up:
            self.refused += 1
            raise refusal(403)
        return Answer(start, CONTENT[start:end], len(CONTENT), "v1")


def test_what_failed_to_be_read_ahead_is_fetched_again():
    file = RemoteFile(store := Faltering("store"), "s3://bucket/file")
    file.extent().read(0, 6 << 20)
    wait_until(lambda: store.refused)
    file.read_exactly(0, 1)  # by now the refusal has arrived too
    store.is_up = True
    assert file.extent().read(0, len(CONTENT)) == CONTENT
