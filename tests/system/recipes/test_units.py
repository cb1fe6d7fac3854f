"""The recipes that need a machine of their own: real Slurm, and stand-ins that act as each CI runner's manual says."""

import pytest

from rig.guest import hosts
from rig.http import Reply, Server
from rig.last_step import example
from rig.wait import until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

# A first `graceful` signal lets its job end. Any other cancels the job.
RUNNER = """#!/bin/sh
cancel() {{ echo job cancelled >/dev/ttyS1; exit; }}
trap cancel TERM
trap 'trap cancel {graceful}; quitting=yes; echo quitting >/dev/ttyS1' {graceful}
until [ -e /run/job-ends ] && [ -n "$quitting" ]; do sleep 0.3; done
echo job ended >/dev/ttyS1
"""


@pytest.mark.parametrize(
    ("recipe", "unit", "graceful", "restart"),
    [("gitlab-runner", "gitlab-runner", "QUIT", "always"), ("buildkite", "buildkite-agent", "TERM", "on-failure")],
)
def test_a_runner_finishes_its_job_and_is_started_again(guest, recipe, unit, graceful, restart):
    service = f"[Service]\nExecStart=/opt/{unit}\nRestart={restart}\nRestartSec=120\n"
    files = {f"/opt/{unit}": RUNNER.format(graceful=graceful), f"/etc/systemd/system/{unit}.service": service}
    guest.install_lameduck(example(f"recipes/{recipe}.toml", {}), files)
    guest.run(f"systemctl start {unit} && sleep 2 && lameduck drain --no-wait")
    guest.evidence.wait_for("quitting")
    if recipe == "buildkite":
        guest.run("systemctl restart lameduck && sleep 3")
    guest.run(f"touch /run/job-ends && lameduck drain && ! systemctl is-active {unit}")
    assert guest.evidence.texts() == ["quitting", "job ended"]
    guest.run(f"lameduck undrain && systemctl is-active {unit}")
    if recipe == "buildkite":
        guest.run(f"rm /run/job-ends && sleep 2 && systemctl stop --no-block {unit} && sleep 2")
        guest.run("lameduck drain --no-wait && sleep 3 && touch /run/job-ends && lameduck drain")
        assert guest.evidence.texts() == ["quitting", "job ended"] * 2
        guest.run(f"lameduck undrain && systemctl start {unit}")

    restart = f"sleep 5; systemctl restart {unit}"
    assert "may be cut short" in guest.run(f"rm /run/job-ends; sleep 2; ({restart}) & ! lameduck drain 2>&1").stdout
    guest.run("lameduck undrain")

    # Killed in mid-job, it fails this drain and the next.
    kill = f"sleep 5; systemctl kill --kill-who=main --signal=KILL {unit}"
    said = guest.run(f"({kill}) & ! lameduck drain >/dev/null 2>&1 && ! lameduck drain 2>&1").stdout
    assert f"{unit}.service did not end cleanly (killed)" in said


def test_init_names_a_second_runner_and_a_wrapper_is_not_signalled(guest):
    files = {
        "/opt/gitlab-runner": RUNNER.format(graceful="QUIT"),
        "/opt/wrapper": "#!/bin/sh\n/opt/gitlab-runner\nexit\n",
        "/etc/systemd/system/ci@.service": "[Service]\nExecStart=/opt/wrapper\n",
    }
    guest.install_lameduck("", files)
    said = guest.run("systemctl start ci@a ci@b && sleep 2 && rm /etc/lameduck/config.toml && lameduck init --write")
    assert "Not drained: gitlab-runner (ci@" in said.stdout
    assert "is not gitlab-runner" in guest.run("systemctl reload lameduck && ! lameduck drain 2>&1").stdout
    assert guest.evidence.texts() == []


def test_a_github_runner_is_removed_only_once_its_job_has_ended(guest, cleanup):
    state = {"busy": True, "listed": True, "name": "another"}

    def github(request):
        if request.headers["Authorization"] != "Bearer ghp_secret" or request.path not in ("/runners", "/runners/42"):
            return Reply(404)
        if request.method == "GET":
            return Reply.json({"name": state["name"]})
        return Reply(422 if state["busy"] else 204 if state.pop("listed", False) else 404)

    api = cleanup.enter_context(Server(github))
    settings = f"RUNNERS_URL=http://{guest.forward(api.port)}/runners\nRUNNER_DIR=/opt\nGITHUB_TOKEN=ghp_secret\n"
    files = {
        "/etc/lameduck/github.env": settings,
        "/opt/.runner": '\ufeff{\n  "agentId": 42,\n  "agentName": "web-1",\n  "poolId": 1\n}',
        "/etc/systemd/system/actions.runner.service": "[Service]\nExecStart=/bin/sleep infinity\n",
    }
    guest.install_lameduck(example("recipes/github-runner.toml", {'"10s"': '"1s"'}), files)
    guest.run("cp /bin/sleep /opt/Runner.Worker && systemd-run --unit=job /opt/Runner.Worker 9999")
    guest.run("systemctl start actions.runner && lameduck drain --kind terminate --no-wait")
    until(lambda: len(api.requests) >= 2)
    assert {request.method for request in api.requests} == {"GET"}
    state["name"] = "web-1"
    api.wait_for_request(lambda request: request.method == "DELETE")
    state["busy"] = False
    until(lambda: "listed" not in state)
    guest.run("sleep 3 && systemctl is-active actions.runner")
    guest.run("cp /bin/sleep /opt/Runner.Listener && systemd-run --unit=left /opt/Runner.Listener 9999")
    guest.run("systemctl stop job")
    until(lambda: "draining: github-runner-ends" in guest.run("lameduck status").stdout, interval=0.5)
    guest.run("systemctl stop left && lameduck drain --kind terminate && ! systemctl is-active actions.runner")
    guest.run("sed -i s/42/43/ /opt/.runner && lameduck drain --kind terminate --no-wait")
    api.wait_for_request(lambda request: request.path == "/runners/43")
    guest.run("rm /opt/.runner && touch /opt/config.sh && lameduck drain --kind terminate")


SLURM = """
ClusterName=rig
SlurmctldHost=guest
SlurmUser=slurm
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
StateSaveLocation=/var/lib/slurm/slurmctld
SlurmdSpoolDir=/var/lib/slurm/slurmd
ProctrackType=proctrack/linuxproc
MessageTimeout=60
ReturnToService=2
RebootProgram=/bin/true
NodeName=guest CPUs=1
PartitionName=all Nodes=ALL Default=YES
"""


def test_slurm_lets_its_job_end_starts_no_other_and_leaves_an_operators_drain(start_guest):
    guest = start_guest(host=hosts.SLURM_NODE)
    guest.write("/etc/slurm/slurm.conf", SLURM)
    guest.run("systemctl restart munge slurmctld slurmd", timeout=300)
    guest.install_lameduck(example("recipes/slurm.toml", {}))
    for name in ("first", "second"):
        job = f"echo {name} began >/dev/ttyS1; until [ -e /run/go ]; do sleep 1; done; echo {name} ended >/dev/ttyS1"
        guest.run(f"sbatch --chdir /tmp --wrap '{job}'")
    guest.evidence.wait_for("first began", timeout=300)
    guest.run("lameduck drain --no-wait")
    until(lambda: "the node is ALLOCATED+DRAIN" in guest.run("lameduck status").stdout, 120, interval=1)
    guest.run("touch /run/go && lameduck drain", timeout=300)
    assert guest.evidence.texts() == ["first began", "first ended"]
    guest.run("lameduck undrain")
    guest.evidence.wait_for("second ended", timeout=300)

    # By hand, the node takes a job and is drained again.
    guest.run("rm /run/go && lameduck drain && scontrol update nodename=guest state=resume", timeout=300)
    guest.run(f"sbatch --chdir /tmp --wrap '{job.replace(name, 'third')}'")
    guest.evidence.wait_for("third began", timeout=300)
    guest.run("scontrol update nodename=guest state=drain reason=lameduck && lameduck drain --no-wait")
    until(lambda: "the node is ALLOCATED+DRAIN" in guest.run("lameduck status").stdout, 120, interval=1)
    guest.run("scontrol suspend 3")
    until(lambda: "job 3 is SUSPENDED" in guest.run("lameduck status").stdout, 120, interval=1)
    guest.run("scontrol resume 3 && touch /run/go && lameduck drain && lameduck undrain", timeout=300)

    for state, shown in [("fail", "fail"), ("drain", "drained")]:
        guest.run(f"scontrol update nodename=guest state={state} reason=bad-disk")
        guest.run("lameduck drain && lameduck undrain", timeout=300)
        assert guest.run("sinfo --noheader --format '%T %E'").stdout.strip() == f"{shown} bad-disk"
    guest.run("sed -i /ReturnToService/d /etc/slurm/slurm.conf && scontrol reconfigure")
    guest.run("for state in resume 'down reason=bad-dimm'; do scontrol update nodename=guest state=$state; done")
    guest.run("lameduck drain && lameduck undrain", timeout=300)
    assert guest.run("sinfo --noheader --format '%T %E'").stdout.strip().replace("*", "") == "down bad-dimm"

    guest.run("scontrol update nodename=guest state=resume && scontrol reboot ASAP guest")
    until(lambda: "REBOOT_ISSUED" in guest.run("scontrol show node guest").stdout, 120, interval=1)
    guest.run("lameduck drain --kind reboot", timeout=120)
