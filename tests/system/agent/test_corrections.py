"""A config that is corrected after a run has ended."""

from rig.wait import until


def config(undo="echo -first >>log", second="echo second >>log"):
    return f"""
        undo_timeout = "1s"
        [[step]]
        name = "first"
        run = "echo first >>log"
        undo = "{undo}"
        [[step]]
        name = "second"
        run = "{second}"
    """


def log(agent):
    return (agent.directory / "log").read_text().split()


def test_a_failed_step_is_run_as_corrected_and_a_finished_one_undone_as_it_was(start_agent):
    agent = start_agent(config(second="ech second"))
    assert agent.cli("drain").returncode == 1
    agent.reconfigure(config(undo="echo -other >>log") + '[[step]]\nname = "third"\nrun = "echo third >>log"')
    agent.cli("drain", check=True)
    agent.restart()
    agent.cli("undrain", check=True)
    assert log(agent) == ["first", "second", "third", "-first"]


def test_a_failed_undo_is_run_as_corrected(start_agent):
    agent = start_agent(config(undo="ech -first"))
    agent.cli("drain", check=True)
    assert agent.cli("undrain").returncode == 1
    agent.reconfigure(config())
    agent.cli("undrain", check=True)
    assert log(agent) == ["first", "second", "-first"]


def test_check_warns_of_a_step_that_a_shutdown_would_skip(lameduck):
    essential = '[[step]]\nname = "last"\nrun = "true"\nessential = true\ntimeout = "55s"'
    checked = lameduck.run("check", "-c", lameduck.config('stop_limit = "60s"' + config() + essential), check=True)
    assert "would skip step `first`" in checked.stderr and "`stop_limit` of 1m" in checked.stderr


def test_a_step_that_a_cancel_has_passed_runs_again_by_its_new_definition(start_agent):
    undo = "touch undoing; sleep 600"
    agent = start_agent(config(undo, "echo old >>log"))
    agent.cli("drain", check=True)
    agent.cli("undrain", "--no-wait", check=True)
    until((agent.directory / "undoing").exists)
    agent.reconfigure(config(undo, "echo new >>log"))
    agent.cli("drain", check=True)
    assert log(agent) == ["first", "old", "first", "new"]
