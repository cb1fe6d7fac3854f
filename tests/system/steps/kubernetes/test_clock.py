"""A machine whose clock differs from the API server's."""

import re
import time
from datetime import datetime, timedelta
from email.utils import formatdate

from rig.http import Reply, Server
from rig.last_step import run, step
from rig.servers import forward
from rig.servers.kubernetes import SLOW

AHEAD = 300


def as_earlier(found):
    return (datetime.fromisoformat(found[0].decode()) - timedelta(seconds=AHEAD)).isoformat().encode()


def test_a_fast_clock_does_not_give_up_on_a_pod_in_its_grace_period(lameduck, cluster, site, cleanup):
    def answer(request):
        reply = forward(cluster.url, request, {"Content-Type": request.headers.get("Content-Type", "")}, cluster.tls)
        body = reply.body if isinstance(reply.body, bytes) else reply.body.encode()
        date = formatdate(time.time() - AHEAD, usegmt=True)
        return Reply(reply.status, re.sub(rb"[-\d]{10}T[:\d]{8}", as_earlier, body), {"Date": date})

    site.add_pod("web-1", {"labels": SLOW}, terminationGracePeriodSeconds=120)
    env = {"KUBECONFIG": str(cluster.kubeconfig({}, server=cleanup.enter_context(Server(answer)).url))}
    action = f'kubernetes = {{ node = "{site.name}", skip_wait_for_delete_timeout = "60s" }}'
    assert run(lameduck, step(action, 'timeout = "4s"'), env=env)[0] == "timed_out"
    assert "deletionTimestamp" in site.pods()["web-1"]["metadata"]
