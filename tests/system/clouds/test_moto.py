"""Signatures, IAM policies and reply formats, against moto with authentication on."""

import json

import pytest

from rig.servers.moto import REGION, Moto
from rig.wait import until
from standins.aws_api import TARGET_STATE
from standins.aws_imds import Imds

pytestmark = pytest.mark.xdist_group("moto")

TARGET_GROUP_ACTIONS = [
    f"elasticloadbalancing:{action}" for action in ("DescribeTargetHealth", "DeregisterTargets", "RegisterTargets")
]
ADDRESS = "10.0.1.7"


@pytest.fixture(scope="module")
def moto(tmp_path_factory):
    with Moto(tmp_path_factory.mktemp("moto")) as server:
        yield server


@pytest.fixture(scope="module")
def instance(moto):
    """The one member of an Auto Scaling group with a hook."""
    with moto.as_admin("autoscaling") as scaling:
        scaling.create_launch_configuration(LaunchConfigurationName="web", ImageId="ami-1", InstanceType="t3.micro")
        scaling.create_auto_scaling_group(
            AutoScalingGroupName="web",
            LaunchConfigurationName="web",
            MinSize=1,
            MaxSize=1,
            AvailabilityZones=["eu-west-1a"],
        )
        scaling.put_lifecycle_hook(
            AutoScalingGroupName="web",
            LifecycleHookName="lameduck",
            LifecycleTransition="autoscaling:EC2_INSTANCE_TERMINATING",
            HeartbeatTimeout=30,
        )
        return scaling.describe_auto_scaling_instances()["AutoScalingInstances"][0]["InstanceId"]


@pytest.fixture(scope="module")
def target_group(moto):
    with moto.as_admin("ec2") as ec2:
        vpc = ec2.describe_vpcs()["Vpcs"][0]["VpcId"]
    with moto.as_admin("elbv2") as elb:
        made = elb.create_target_group(Name="web", Protocol="HTTP", Port=80, VpcId=vpc, TargetType="ip")
    return made["TargetGroups"][0]["TargetGroupArn"]


@pytest.fixture
def targets(moto, target_group):
    """Registers two targets, and gives a function that lists them."""
    with moto.as_admin("elbv2") as elb:
        both = [{"Id": ADDRESS, "Port": 8080}, {"Id": "10.0.1.8", "Port": 8080}]
        elb.register_targets(TargetGroupArn=target_group, Targets=both)

    def listed():
        with moto.as_admin("elbv2") as elb:
            found = elb.describe_target_health(TargetGroupArn=target_group)["TargetHealthDescriptions"]
        return sorted(f"{one['Target']['Id']}:{one['Target']['Port']}" for one in found)

    return listed


def step(arn, keys):
    return f'[[step]]\nname = "leave"\naws_target_group = {{ arn = "{arn}", {keys} }}'


def test_an_instance_role_with_the_least_policy_deregisters_and_undoes(moto, target_group, targets, imds, start_agent):
    imds.set_credentials(*moto.credentials(*TARGET_GROUP_ACTIONS))
    agent = start_agent(step(target_group, f'metadata_url = "{imds.url}", endpoint_url = "{moto.url}"'))
    agent.cli("drain", check=True)
    assert targets() == ["10.0.1.8:8080"]
    agent.cli("undrain", check=True)
    agent.wait_for_state("restored")
    assert targets() == ["10.0.1.7:8080", "10.0.1.8:8080"]


@pytest.mark.parametrize("source", ["variables", "profile", "process"])
def test_an_operators_credentials_work_and_a_second_run_too(moto, target_group, targets, lameduck, source):
    key, secret, token = moto.credentials(*TARGET_GROUP_ACTIONS)
    lameduck.env |= {"AWS_ENDPOINT_URL": moto.url, "AWS_EC2_METADATA_DISABLED": "true"}
    if source == "variables":
        lameduck.env |= {"AWS_ACCESS_KEY_ID": key, "AWS_SECRET_ACCESS_KEY": secret, "AWS_SESSION_TOKEN": token}
    elif source == "profile":
        lines = ["[ops]", f"aws_access_key_id={key}", f"aws_secret_access_key={secret}", f"aws_session_token={token}"]
        lameduck.write("home/.aws/credentials", "\ufeff" + "\r\n".join(lines))
        lameduck.env["AWS_PROFILE"] = "ops"
    else:
        given = {"Version": 1, "AccessKeyId": key, "SecretAccessKey": secret, "SessionToken": token}
        file = lameduck.write("given.json", json.dumps(given))
        lameduck.write("home/.aws/config", f"[default]\ncredential_process = cat {file}\n")
    config = lameduck.config(step(target_group, f'target = "{ADDRESS}"'))
    for _ in range(2):
        lameduck.run("run", "-c", config, check=True)
        assert targets() == ["10.0.1.8:8080"]


@pytest.mark.parametrize(
    ("actions", "typo", "message"),
    [
        (TARGET_GROUP_ACTIONS, "x", "check the access key"),
        (TARGET_GROUP_ACTIONS[:1], "", "allow elasticloadbalancing:DeregisterTargets"),
    ],
)
def test_a_wrong_secret_or_policy_is_refused(moto, target_group, targets, imds, lameduck, actions, typo, message):
    key, secret, token = moto.credentials(*actions)
    imds.set_credentials(key, secret + typo, token)
    config = lameduck.config(step(target_group, f'metadata_url = "{imds.url}", endpoint_url = "{moto.url}"'))
    done = lameduck.run("run", "--json", "-c", config)
    assert done.returncode == 1 and message in done.stdout
    assert secret not in done.stdout + done.stderr and token not in done.stdout + done.stderr
    assert len(targets()) == 2


def test_the_watcher_finds_its_group_and_its_hooks_limit(moto, instance, cleanup, start_agent, work):
    """moto has neither heartbeats nor completion, so this goes no further."""
    imds = cleanup.enter_context(Imds(instance))
    imds.set_credentials(*moto.credentials("autoscaling:Describe*"))
    imds.items[TARGET_STATE] = "Terminated"
    agent = start_agent(f'timeout = "2h"\n[aws]\nmetadata_url = "{imds.url}"\nendpoint_url = "{moto.url}"\n{work.step}')
    agent.wait_for_state("draining")
    until(lambda: 2000 < agent.status()["run"]["seconds_left"] <= 100 * 30, interval=0.2)


def test_a_gate_with_the_least_policy_posts_looks_and_tidies_up(moto, instance, lameduck):
    actions = [f"ec2:{action}" for action in ("CreateTags", "DeleteTags", "DescribeInstances", "GetConsoleOutput")]
    names = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"]
    lameduck.env |= dict(zip(names, moto.credentials(*actions), strict=True))
    lameduck.env |= {"AWS_ENDPOINT_URL": moto.url, "AWS_EC2_METADATA_DISABLED": "true", "LAMEDUCK_PACE": "100ms"}

    # moto loads a service at its first call, which can take longer than the gate waits here.
    with moto.as_admin("ec2") as ec2:
        ec2.describe_instances()

    def gate(name, *args):
        return lameduck.run("gate", "aws", "--instance", name, "--region", REGION, "--ack-timeout", "1s", *args)

    for reports in ("console", "tag"):
        # No agent is there, and that is the only trouble that --if-silent lets through.
        assert gate(instance, "--reports", reports, "--if-silent", "proceed").returncode == 0
    assert gate(instance).returncode == 3
    assert gate("i-0aaaaaaaaaaaaaaaa").returncode == 0
    with moto.as_admin("ec2") as ec2:
        tags = ec2.describe_tags(Filters=[{"Name": "resource-id", "Values": [instance]}])["Tags"]
    assert tags and "lameduck.request" not in [tag["Key"] for tag in tags]
