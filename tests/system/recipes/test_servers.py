"""The recipes whose servers run on the host, each with a client at work."""

import itertools
import re
import signal
import socket
import subprocess
import time
from contextlib import suppress

import pika
import pytest

from rig import tools
from rig.last_step import example
from rig.process import Process, free_port, free_ports
from rig.servers import call
from rig.wait import until
from rig.writer import Writer

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

PATH = {"PATH": tools.PATH}
# It stands for a step that stops the server, which the test then does.
STOP_STEP = '[[step]]\nname = "stop"\nrun = "true"\n'


@pytest.fixture
def serve(cleanup, tmp_path):
    def serve(port, program, *args, **env):
        process = Process([program, *args], tmp_path / f"{port}.log", tools.environment(tmp_path) | env, tmp_path)
        cleanup.callback(process.stop, grace=0)
        process.wait_listening(port, timeout=180)
        return process

    return serve


def output(*argv, **env):
    env = tools.environment("/tmp") | env
    return subprocess.run(list(map(str, argv)), env=env, check=True, capture_output=True, text=True, timeout=120).stdout


def start_valkey(serve, port, follows=None):
    options = ["--bind", "127.0.0.1", "--port", port, "--dbfilename", f"{port}.rdb", "--repl-diskless-sync-delay", 0]
    role = ["--replicaof", "127.0.0.1", follows] if follows else []
    return serve(port, tools.program("valkey-server"), *options, *role)


def test_valkey_hands_over_every_write(start_agent, serve):
    primary, replica = free_ports(2)

    def ask(port, *command):
        return output("valkey-cli", "-e", "-p", port, *command)

    def write(number):
        with suppress(subprocess.CalledProcessError):
            return ask(primary, "sadd", "writes", number)
        return ask(replica, "sadd", "writes", number)

    old = start_valkey(serve, primary)
    with Writer(write) as writer:
        agent = start_agent(example("recipes/valkey.toml", {"6379": primary}) + STOP_STEP, PATH)
        drain = agent.spawn("drain")
        drain.wait_for_log("waiting for a replica that answers")
        start_valkey(serve, replica, primary)
        assert drain.wait() == 0
        agent.cli("drain", check=True)
        old.kill9()
        writer.wait_for_more()
    agent.cli("drain", check=True)
    assert [step["attempts"] for step in agent.status()["run"]["steps"]] == [2, 2, 2]
    assert writer.acknowledged <= set(map(int, ask(replica, "smembers", "writes").split()))


@pytest.mark.parametrize("was_interrupted", [False, True])
def test_valkey_leaves_no_replica_behind_and_saves_the_new_roles(start_agent, serve, lameduck, was_interrupted):
    ports = free_ports(3)

    def followed(port):
        info = output("valkey-cli", "-p", port, "info", "replication").split()
        fields = dict(line.split(":", 1) for line in info if ":" in line)
        return int(fields["master_port"]) if fields.get("master_link_status") == "up" else None

    def start(port):
        return serve(port, tools.program("valkey-server"), lameduck.directory / f"{port}.conf")

    for port in ports:
        follows = f"replicaof 127.0.0.1 {ports[0]}" if port != ports[0] else ""
        settings = f"bind 127.0.0.1\nport {port}\ndbfilename {port}.rdb\nrepl-diskless-sync-delay 0\n{follows}\n"
        settings += "user default on nopass ~* &* +@all -role\n"
        lameduck.write(f"{port}.conf", settings)
    old, *_ = map(start, ports)
    until(lambda: all(map(followed, ports[1:])))
    if was_interrupted:
        output("valkey-cli", "-p", ports[0], "failover")
        until(lambda: followed(ports[0]) and all(map(followed, set(ports[1:]) - {followed(ports[0])})))
    start_agent(example("recipes/valkey.toml", {"6379": ports[0]}), PATH).cli("drain", check=True)
    primary = followed(ports[0])
    assert "replicaof" not in (lameduck.directory / f"{primary}.conf").read_text()
    old.stop()
    [other] = set(ports[1:]) - {primary}
    until(lambda: followed(other) == primary)
    start(ports[0])
    until(lambda: followed(ports[0]) == primary)


@pytest.mark.parametrize("silent_for", [0, 3])
def test_a_silent_valkey_replica_gets_no_failover_or_else_fails_the_undo(start_agent, serve, silent_for):
    primary, replica = free_ports(2)
    start_valkey(serve, primary)
    second = start_valkey(serve, replica, primary)
    config = 'timeout = "8s"\n' + example("recipes/valkey.toml", {"6379": primary})
    agent = start_agent(config.replace("skip_on_teardown", 'undo_timeout = "2s"\nskip_on_teardown'), PATH)
    until(lambda: re.search("online.*lag=0", output("valkey-cli", "-p", primary, "info", "replication")))
    second.signal(signal.SIGSTOP)
    time.sleep(silent_for)
    assert agent.cli("drain").returncode == 1
    is_stuck = "no-failover" not in output("valkey-cli", "-p", primary, "info", "replication")
    assert not (silent_for and is_stuck)
    assert agent.cli("undrain").returncode == is_stuck
    assert ("cmdstat_failover" in output("valkey-cli", "-p", primary, "info", "commandstats")) <= (not silent_for)
    second.kill9()


def test_a_valkey_replica_leaves_the_replica_that_it_follows_alone(start_agent, serve):
    top, middle, leaf = free_ports(3)
    for port, follows in [(top, None), (middle, top), (leaf, middle)]:
        start_valkey(serve, port, follows)
    start_agent(example("recipes/valkey.toml", {"6379": leaf}), PATH).cli("drain", check=True)
    assert f"master_port:{top}" in output("valkey-cli", "-p", middle, "info", "replication")


def test_an_alertmanager_that_is_down_does_not_keep_the_machine_out(start_agent):
    agent = start_agent(example("recipes/alertmanager.toml", {"localhost:9093": f"127.0.0.1:{free_port()}"}))
    agent.cli("drain", check=True)
    agent.cli("undrain", check=True)


def test_alertmanager_silences_this_machine_and_lifts_only_its_own_silence(start_agent, serve, lameduck):
    port = free_port()
    url, host = f"http://127.0.0.1:{port}", socket.gethostname()
    config = lameduck.write("alertmanager.yml", "route: {receiver: none}\nreceivers: [{name: none}]")
    flags = [f"--config.file={config}", f"--web.listen-address=127.0.0.1:{port}", "--cluster.listen-address="]
    serve(port, tools.program("prometheus-alertmanager"), *flags, "--storage.path=data")
    amtool = ["amtool", f"--alertmanager.url={url}"]
    output(*amtool, "silence", "add", "--comment", "mine", "--author", "ops", f"host={host}", "job=backup")

    def fire(_):
        alerts = [{"labels": {"alertname": "Down", "host": name}} for name in (host, "other")]
        call("POST", f"{url}/api/v2/alerts", alerts, {"Content-Type": "application/json"})

    def silenced():
        return [it["labels"]["host"] for it in call("GET", f"{url}/api/v2/alerts") if it["status"]["silencedBy"]]

    with Writer(fire, pause=0.2) as writer:
        writer.wait_for_more(1)
        agent = start_agent(example("recipes/alertmanager.toml", {"http://localhost:9093": url}))
        agent.cli("drain", check=True)
        until(lambda: silenced() == [host])
        agent.cli("undrain", check=True)
        until(lambda: silenced() == [])
    active = [it["createdBy"] for it in call("GET", f"{url}/api/v2/silences") if it["status"]["state"] == "active"]
    assert active == ["ops"]


def test_the_active_vault_steps_down_and_leaves(start_agent, serve, lameduck, tmp_path):
    ports = free_ports(3)
    urls, servers, headers = [f"http://127.0.0.1:{port}" for port in ports], [], {}
    for number, port in enumerate(ports):
        peer = f"127.0.0.1:{free_port()}"
        (tmp_path / f"raft-{number}").mkdir()
        settings = f"""
            storage "raft" {{
              path = "raft-{number}"
              node_id = "v{number}"
              performance_multiplier = 1
            }}
            listener "tcp" {{
              address = "127.0.0.1:{port}"
              cluster_address = "{peer}"
              tls_disable = true
            }}
            api_addr = "{urls[number]}"
            cluster_addr = "https://{peer}"
            disable_mlock = true
        """
        servers.append(
            serve(port, tools.program("vault"), "server", f"-config={lameduck.write(f'{port}.hcl', settings)}")
        )

    def api(method, path, body=None, url=urls[1]):
        return call(method, f"{url}/v1/{path}", body, headers)

    def succeeds(*request, **options):
        with suppress(OSError):
            return api(*request, **options) or True

    secrets = api("POST", "sys/init", {"secret_shares": 1, "secret_threshold": 1}, urls[0])
    headers["X-Vault-Token"] = secrets["root_token"]
    for url in urls:
        if url != urls[0]:
            until(lambda: succeeds("POST", "sys/storage/raft/join", {"leader_api_addr": urls[0]}, url), interval=1)  # noqa: B023
        api("POST", "sys/unseal", {"key": secrets["keys"][0]}, url)
    until(lambda: succeeds("POST", "sys/mounts/kv", {"type": "kv"}, urls[0]), interval=1)

    values = {"ADDR": urls[0], "CLUSTER": urls[1], "NODE": "vault-0", "TOKEN": secrets["root_token"]}
    env_file = lameduck.write("vault.env", "".join(f"VAULT_{name}={it}\n" for name, it in values.items()), 0o600)
    agent = start_agent(example("recipes/vault.toml", {"/etc/lameduck/vault.env": env_file}), PATH)
    assert agent.cli("drain", "--kind", "terminate", timeout=300).returncode == 1
    assert agent.status()["run"]["steps"][0]["detail"].endswith("VAULT_NODE is not among the peers")
    env_file.write_text(env_file.read_text().replace("NODE=vault-0", "NODE=v2"))
    assert "neither this host's name" in agent.cli("drain", "--kind", "terminate", timeout=300).stdout
    env_file.write_text(env_file.read_text().replace("NODE=v2", "NODE=v0"))
    with Writer(lambda number: api("POST", f"kv/{number}", {"a": 1})) as writer:
        writer.wait_for_more()
        assert api("GET", "sys/leader", url=urls[0])["is_self"]
        agent.cli("drain", "--kind", "terminate", check=True, timeout=300)
        until(lambda: api("GET", "sys/seal-status", url=urls[0])["sealed"])
        agent.cli("drain", "--kind", "terminate", check=True, timeout=300)
        agent.cli("undrain", check=True)
        agent.cli("drain", "--kind", "terminate", check=True, timeout=300)
        servers[0].kill9()
        writer.wait_for_more()
    agent.cli("drain", "--kind", "terminate", check=True)
    peers = api("GET", "sys/storage/raft/configuration")["data"]["config"]["servers"]
    assert sorted(peer["node_id"] for peer in peers) == ["v1", "v2"]
    assert writer.acknowledged <= set(map(int, api("GET", "kv?list=true")["data"]["keys"]))


def test_rabbitmq_hands_over_its_quorum_queue_and_is_revived(start_agent, serve, lameduck, tmp_path):
    epmd, ports, nodes = free_port(), free_ports(3), [f"r{number}@localhost" for number in range(3)]
    shared = {"ERL_EPMD_PORT": str(epmd), "HOME": str(tmp_path), "PATH": f"/usr/lib/rabbitmq/bin:{tools.SYSTEM_PATH}"}
    shared |= {"RABBITMQ_CTL_ERL_ARGS": "-kernel inet_dist_use_interface {127,0,0,1}"}
    serve(epmd, tools.program("epmd"), "-address", "127.0.0.1", "-port", epmd)
    servers = []
    for node, port in zip(nodes, ports, strict=True):
        settings = f"listeners.tcp.1 = 127.0.0.1:{port}\ndistribution.listener.interface = 127.0.0.1\n"
        settings += f"cluster_formation.classic_config.nodes.1 = {nodes[0]}\n"
        own = {
            "NODENAME": node,
            "DIST_PORT": free_port(),
            "CONFIG_FILE": lameduck.write(f"{port}.conf", settings),
            "MNESIA_BASE": tmp_path / "data",
            "LOG_BASE": tmp_path,
            "ENABLED_PLUGINS_FILE": lameduck.write("plugins", "[]."),
        }
        env = shared | {f"RABBITMQ_{name}": str(value) for name, value in own.items()}
        servers.append(serve(port, "/usr/lib/rabbitmq/bin/rabbitmq-server", **env))

    def connect(*to):
        return pika.BlockingConnection([pika.ConnectionParameters("127.0.0.1", port) for port in to])

    def publish(number):
        with connect(*ports) as connection:
            channel = connection.channel()
            channel.confirm_delivery()
            channel.basic_publish("", "jobs", str(number), mandatory=True)

    def leader():
        return output("rabbitmqctl", "-n", nodes[1], "-s", "list_queues", "leader", **shared).strip()

    with connect(ports[0]) as connection:
        connection.channel().queue_declare("jobs", durable=True, arguments={"x-queue-type": "quorum"})
    agent = start_agent(example("recipes/rabbitmq.toml", {}) + STOP_STEP, shared | {"RABBITMQ_NODENAME": nodes[0]})
    with Writer(publish) as writer:
        assert leader() == nodes[0]
        agent.cli("drain", check=True, timeout=300)
        until(lambda: leader() in nodes[1:])
        with pytest.raises(pika.exceptions.AMQPConnectionError):
            connect(ports[0])
        writer.wait_for_more()
        with connect(ports[1]) as connection:
            connection.channel().queue_declare("log", durable=True, arguments={"x-queue-type": "stream"})
        agent.cli("drain", check=True, timeout=120)
        agent.cli("undrain", check=True, timeout=300)
        connect(ports[0]).close()

    with connect(ports[1]) as connection:
        messages = connection.channel().consume("jobs", auto_ack=True, inactivity_timeout=5)
        received = {int(body) for _, _, body in itertools.takewhile(lambda message: message[0], messages)}
    assert writer.acknowledged <= received

    # With one node down, the queue cannot spare another.
    servers[2].stop(grace=0)
    agent.cli("drain", "--no-wait", check=True)
    until(lambda: agent.status()["run"]["steps"][0]["seconds"] > 15, interval=1)
    connect(ports[0]).close()

    # Nor can the stream, which this release's own check leaves out.
    agent.cli("undrain", check=True, timeout=300)
    output("rabbitmqctl", "-n", nodes[1], "delete_queue", "jobs", **shared)
    agent.cli("drain", "--no-wait", check=True)
    until(lambda: agent.status()["run"]["steps"][0].get("detail") == "log needs this node", interval=1)

    # Nor can a queue that has got a member on the drained node.
    output("rabbitmqctl", "-n", nodes[1], "delete_queue", "log", **shared)
    agent.cli("drain", check=True, timeout=300)
    with connect(ports[1]) as connection:
        connection.channel().queue_declare("late", durable=True, arguments={"x-queue-type": "quorum"})
    agent.cli("drain", "--no-wait", check=True)
    until(lambda: agent.status()["run"]["steps"][0].get("detail") == "late needs this node", interval=1)

    # A node that a later step has stopped is not asked again.
    output("rabbitmqctl", "-n", nodes[1], "delete_queue", "late", **shared)
    agent.cli("drain", check=True, timeout=300)
    for server in servers:
        server.stop(grace=0)
    agent.cli("drain", check=True, timeout=120)
