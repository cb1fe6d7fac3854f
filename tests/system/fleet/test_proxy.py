"""A store behind a proxy, whose own error page is all that members see of an outage."""

from contextlib import closing
from http.client import HTTPConnection

import pytest

from rig.http import Reply, Server
from rig.process import Process, free_port
from rig.wait import until

PAGE = b"HTTP/1.1 503 Service Unavailable\r\nRetry-After: 60\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"


def test_a_holder_writes_its_slot_again_sooner_than_retry_after_says(own_store, fleet_on, cleanup, tmp_path):
    (store, server), port = own_store, free_port()
    (tmp_path / "page").write_bytes(PAGE)
    (tmp_path / "haproxy.cfg").write_text(
        f"""
        listen store
          mode http
          retries 0
          timeout connect 2s
          timeout client 5m
          timeout server 5m
          errorfile 503 {tmp_path}/page
          bind 127.0.0.1:{port}
          server one 127.0.0.1:{store.port}
    """.rstrip(" ")
    )
    cleanup.callback(Process(["/usr/sbin/haproxy", "-db", "-f", tmp_path / "haproxy.cfg"], tmp_path / "log").stop)
    fleet = fleet_on(store)
    store.save_snapshot(tmp_path / "snapshot")
    holder = fleet.holder("a", urls=[f"http://127.0.0.1:{port}"])
    server.process.kill9()
    until(lambda: "503" in holder.log())
    if fleet.product == "consul":
        server.start()
        until(lambda: fleet.cli("status").returncode != 3)
    store.restore_snapshot(tmp_path / "snapshot")
    until(lambda: fleet.slots() == ["a"], 40)


@pytest.mark.parametrize("own_store", ["consul"], indirect=True)
def test_a_maintenance_page_is_no_slot(own_store, fleet_on, cleanup):
    store, _ = own_store
    fleet = fleet_on(store)

    def forward(request):
        if request.path == "/v1/txn" and b'"set"' in request.body and b"/slots/a/" in request.body:
            return Reply(200, "<html>Maintenance</html>")
        with closing(HTTPConnection("127.0.0.1", store.port)) as consul:
            consul.request(request.method, request.target, request.body)
            reply = consul.getresponse()
            return Reply(reply.status, reply.read(), {k: v for k, v in reply.getheaders() if k.startswith("X-")})

    proxy = cleanup.enter_context(Server(forward))
    member = fleet.agent("a", urls=[proxy.url])
    member.cli("drain", "--no-wait", check=True)
    until(lambda: fleet.started() or proxy.url in member.status()["run"]["detail"])
    assert fleet.started() == []
