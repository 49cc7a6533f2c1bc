"""One host's part in sending some bytes while receiving as many. Prints the best microseconds."""

import itertools
import os
import socket
import sys
import time
from contextlib import suppress
from statistics import median

PORT = 29600


def connect() -> socket.socket:
    if os.environ["RANK"] == "0":
        return socket.create_server(("", PORT)).accept()[0]
    time.sleep(0.5)
    return socket.create_connection((os.environ["MASTER_ADDR"], PORT))


def main() -> None:
    link, size = connect(), int(sys.argv[1])
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    link.setblocking(False)
    source, sink = memoryview(bytearray(b"x" * size)), memoryview(bytearray(size))

    def once(piece: int, keeps: bool) -> float:
        """Unless it keeps what comes, each piece lands on the last, in the cache."""
        began, sent, received = time.perf_counter(), 0, 0
        while sent < size or received < size:
            if sent < size:
                with suppress(BlockingIOError):
                    sent += link.send(source[sent : sent + piece])
            if received < size:
                with suppress(BlockingIOError):
                    received += link.recv_into(
                        sink[received * keeps :], min(piece, size - received)
                    )
        return (time.perf_counter() - began) * 1e6

    ways = itertools.product([128 << 10, 512 << 10, 4 << 20], [True, False])
    print(min(median(once(*way) for _ in range(3)) for way in ways))


if __name__ == "__main__":
    main()
