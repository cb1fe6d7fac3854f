"""How quickly a slot is handed over, and what that costs the store, with a short queue and a long one."""

import asyncio
import json
import signal
import socket
import statistics
import threading
import time
from contextlib import contextmanager, suppress
from itertools import pairwise

import pytest

from rig.servers.consul import Consul
from rig.servers.etcd import Etcd
from rig.wait import until

HAND_OVERS = 18
SHORT, LONG = 20, 1000
BATCH = 140
# One round of ticket renewals.
STANDSTILL = 4.5


@contextmanager
def counting_proxy(port):
    """Yields a port that leads to `port`, and a growing list with the time of each request."""
    calls = []

    async def copy(reader, writer, counts):
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                if counts and data.startswith((b"GET /", b"PUT /", b"POST /")):
                    calls.append(time.time())
                writer.write(data)
                await writer.drain()
        writer.close()

    async def connect(reader, writer):
        # asyncio does this itself only on sockets that it has made.
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(asyncio.CancelledError):
            store_reader, store_writer = await asyncio.open_connection("127.0.0.1", port)
            await asyncio.gather(copy(reader, store_writer, True), copy(store_reader, writer, False))

    async def serve():
        await asyncio.start_server(connect, sock=listener, backlog=LONG)
        await asyncio.to_thread(done.wait)

    done = threading.Event()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=asyncio.run, args=[serve()])
        thread.start()
        try:
            yield listener.getsockname()[1], calls
        finally:
            done.set()
            thread.join()


def rate(calls, start, end):
    return sum(start <= at < end for at in calls) / (end - start)


def roll(lameduck, product, port, waiting, front_port, back_port):
    """Lets the first few of a queue through. Returns when the queue stood whole, and when each step began and ended."""
    group, marks = f"of-{waiting}", lameduck.directory / f"marks-{waiting}"
    place = [f"--{product}", f"127.0.0.1:{port}", "--group", group]
    members = []

    def start(name, port, work):
        table = f"[fleet]\n{product} = '127.0.0.1:{port}'\ngroup = '{group}'\nname = '{name}'"
        config = lameduck.write(f"{name}.toml", f"{table}\n[[step]]\nname = 'work'\nrun = '{work}'")
        return lameduck.spawn("run", "-c", config)

    def all_queued():
        status = lameduck.run("fleet", "status", "--json", *place).stdout
        return status and len(json.loads(status)["queue"]) == len(members)

    def add(count, port, work):
        members.extend([start(f"m{len(members) + number}", port, work) for number in range(count)])
        until(all_queued, what="the members to queue", interval=1)

    assert start("stuck", port, "false").wait() == 1
    try:
        add(SHORT, front_port, f"date +%s.%N >>{marks}; sleep 0.2; date +%s.%N >>{marks}")
        while len(members) < waiting:
            add(BATCH, back_port, "sleep 600")
        time.sleep(1)
        whole = time.time()
        time.sleep(STANDSTILL)
        lameduck.run("fleet", "release", "stuck", *place, check=True)
        until(lambda: marks.exists() and len(marks.read_text().split()) == 2 * SHORT, interval=0.5)
    finally:
        # Stopped one by one, each would first give up its ticket.
        for member in reversed(members):
            member.signal(signal.SIGKILL)
    return whole, [float(mark) for mark in marks.read_text().split()][: 2 * HAND_OVERS + 1]


@pytest.mark.timeout(900)
@pytest.mark.parametrize("product", ["etcd", "consul"])
def test_hand_over(product, tmp_path, cleanup, lameduck, record):
    """Each member is a real `lameduck run` with one step of 0.2 s; there is one slot, and one server.

    A hand-over lasts from the end of one member's step to the start of the next one's, by their own timestamps; the
    figure is the median of 18. The first 20 members reach the store through one counting proxy, and the other 980
    through another. Those renew their tickets and watches by the clock, so their calls during the hand-overs are set
    against their calls while the queue stands still.
    """
    store = cleanup.enter_context((Etcd if product == "etcd" else Consul)(tmp_path / "store"))
    front_port, front = cleanup.enter_context(counting_proxy(store.port))
    back_port, back = cleanup.enter_context(counting_proxy(store.port))
    calls = {}
    for waiting in (SHORT, LONG):
        whole, times = roll(lameduck, product, store.port, waiting, front_port, back_port)
        gaps = [start - end for end, start in list(pairwise(times))[1::2]]
        record(f"{product}: hand-over of a slot, {waiting} waiting", 1000 * statistics.median(gaps), "ms", at_most=100)
        calls[waiting] = rate(front, times[0], times[-1]) * (times[-1] - times[0]) / HAND_OVERS

    what = f"{product}: calls per hand-over by the first {SHORT} of {LONG}"
    record(what, calls[LONG], "calls", calls[SHORT], "with nobody behind them", at_most=1.25)
    what = f"{product}: calls by the other {LONG - SHORT} during hand-overs"
    rolling, still = rate(back, times[0], times[-1]), rate(back, whole, whole + STANDSTILL)
    record(what, rolling, "a second", still, "at a standstill", at_most=1.25)
