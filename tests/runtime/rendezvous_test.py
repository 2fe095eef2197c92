"""The roll call, on real sockets, with a thread for each process."""

import dataclasses
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from maxtext.errors import RunError, UserError
from maxtext.runtime import rendezvous
from tests import helpers


def members(ranks, count, seconds=20):
    return [
        rendezvous.Member(rank, count, "job", {"jax": "1"}, seconds, f"host{i}")
        for i, rank in enumerate(ranks)
    ]


def call(everyone, meanwhile=lambda port: None):
    """Each one's wires, or its error. They arrive in this order."""
    port = helpers.free_port()
    with ThreadPoolExecutor(len(everyone)) as threads:
        futures = []
        for member in everyone:
            futures.append(threads.submit(rendezvous.join, member, "127.0.0.1", port))
            time.sleep(0.2)
            if len(futures) == 1:
                meanwhile(port)
        return [future.exception() or future.result() for future in futures]


@pytest.mark.parametrize("order", [[0, 1, 2], [2, 1, 0]])
def test_the_order_of_arrival_does_not_matter(order):
    assert [sorted(wires) for wires in call(members(order, 3))] == [
        [0] if r else [1, 2] for r in order
    ]


def test_everyone_is_told_who_is_missing(caplog):
    caplog.set_level("INFO", "maxtext")
    for error in call(members([4, 1, 0, 2], 6, seconds=7)):
        assert isinstance(error, RunError)
        assert "missing: process 3, 5." in str(error)
    assert "4 of 6 are here; waiting for process 3, 5" in caplog.text


def test_a_missing_coordinator():
    for error in call(members([1, 2], 3, seconds=1)):
        assert "missing: process 0, which should listen on 127.0.0.1:" in str(error)


@pytest.mark.parametrize("ranks", [[0, 1, 1], [0, 0, 1]])
def test_a_rank_that_is_claimed_twice(ranks):
    for error in call(members(ranks, 3)):
        assert isinstance(error, UserError)
        assert f"process {ranks[1]} is claimed twice, on host" in str(error)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"facts": {"jax": "2"}},
            "process 2 on host2 differs from process 0: jax is 2 there and 1 here",
        ),
        ({"count": 4}, "process 2 on host2 expects 4 processes"),
    ],
)
def test_a_host_that_differs(change, message):
    *same, last = members([0, 1, 2], 3)
    for error in call([*same, dataclasses.replace(last, **change)]):
        assert message in str(error)


def test_strays_neither_break_it_nor_join_it():
    leader, worker = members([0, 1], 2)
    hello = dataclasses.asdict(worker)
    strays = []

    def intrude(port):
        for content in (
            b"",
            b"GET / HTTP/1.1\r\n\r\n",
            b"\xff" * 70_000,
            b"[" * 60_000 + b"\n",
            json.dumps(hello).encode() + b"\n",
            json.dumps(hello | {"protocol": rendezvous._PROTOCOL, "rank": "1"}).encode() + b"\n",
        ):
            strays.append(socket.create_connection(("127.0.0.1", port)))
            strays[-1].sendall(content)
        with pytest.raises(UserError, match="belongs to another job"):
            rendezvous.join(dataclasses.replace(worker, job="other"), "127.0.0.1", port)

    theirs, own = call([leader, worker], intrude)
    own[0].send(said="hello")
    assert theirs[1].receive() == [{"said": "hello"}]
