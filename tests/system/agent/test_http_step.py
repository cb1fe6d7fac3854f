import json

from rig.http import Reply, Server
from rig.process import free_port


def run(lameduck, table, more=""):
    config = lameduck.config(f'[[step]]\nname = "call"\nhttp = {{ {table} }}\n{more}')
    return json.loads(lameduck.run("run", "--json", "-c", config).stdout)["steps"][0]


def test_it_sends_what_the_config_says(lameduck, cleanup):
    server = cleanup.enter_context(Server())
    lameduck.write("token", "Bearer s3cret\n", 0o600)
    table = (
        f"""url = "{server.url}/hosts?a=1", body = '{{"up": false}}', header_files = {{ Authorization = "token" }}"""
    )
    assert run(lameduck, table)["state"] == "done"
    [request] = server.requests
    assert (request.method, request.target, request.json()) == ("POST", "/hosts?a=1", {"up": False})
    assert (request.headers["Authorization"], request.headers["Content-Type"]) == ("Bearer s3cret", "application/json")


def test_only_the_right_status_is_success(lameduck, cleanup):
    server = cleanup.enter_context(Server(lambda it: Reply(int(it.path[1:]), "why\nnot", {"Location": "/200"})))
    states = {
        (method, status): run(lameduck, f'method = "{method}", url = "{server.url}/{status}"')["state"]
        for method, status in [("delete", 404), ("GET", 404), ("GET", 302), ("PUT", 202)]
    }
    assert list(states.values()) == ["done", "failed", "failed", "done"]
    assert run(lameduck, f'url = "{server.url}/409", status = [409]')["state"] == "done"
    assert run(lameduck, f'url = "{server.url}/403"')["detail"] == f"{server.url} answered 403 Forbidden: why not"


def test_it_is_retried_as_the_step_says(lameduck, cleanup):
    server = cleanup.enter_context(Server())
    server.inject(Reply(503), times=2)
    step = run(lameduck, f'url = "{server.url}"', "retries = 2\nretry_delay = 0.01")
    assert (step["state"], step["attempts"]) == ("done", 3)


def test_a_failure_names_the_server_and_no_secret(lameduck, cleanup):
    address = f"127.0.0.1:{free_port()}"
    detail = run(lameduck, f'url = "http://user:s3cret@{address}/s3cret"')["detail"]
    assert detail.startswith(f"cannot reach http://{address}") and "s3cret" not in detail

    echo = cleanup.enter_context(Server(lambda it: Reply(401, f"bad {it.target} {it.headers['X-Key']}")))
    for table in [f'url = "{echo.url}", headers = {{ X-Key = "s3cret" }}', f'url = "{echo.url}/?key=s3cret"']:
        assert run(lameduck, table)["detail"] == f"{echo.url} answered 401 Unauthorized"


def test_an_endless_reply_is_refused(lameduck, cleanup):
    server = cleanup.enter_context(Server(lambda _: Reply(body=iter([b"x" * 65536] * 1000))))
    assert "larger than the limit" in run(lameduck, f'url = "{server.url}"')["detail"]
