use std::os::unix::process::CommandExt;

use nix::sys::signal::{SigHandler, Signal, kill, signal};
use nix::unistd::Pid;

use crate::sandbox::{Finished, Sandbox, until};

#[test]
fn the_demo_drains() {
    let finished = Sandbox::new(include_str!("../../config/demo.toml")).lameduck(&["run"]);
    assert_eq!(finished.code, 0, "{}", finished.stderr);
    assert!(finished.stdout.lines().last().unwrap().starts_with("drained (stop, "), "{}", finished.stdout);
    assert!(finished.stdout.contains('█') && !finished.stdout.contains('\x1b'));
}

#[test]
fn a_failure_exits_1_with_the_steps_last_line() {
    let finished = Sandbox::new(
        r#"step = [
            { name = "optional", run = "exit 3", on_failure = "continue" },
            { name = "flush", run = "echo working; echo 'disk is full' >&2; exit 1" },
            { name = "later", run = "true" },
        ]"#,
    )
    .run();
    assert_eq!((finished.code, &finished.json()["state"]), (1, &"failed".into()));
    assert_eq!(finished.steps("state"), ["failed", "failed", "skipped"]);
    assert_eq!(finished.steps("detail"), ["exit status 3", "disk is full", "flush did not succeed"]);
    assert!(finished.stderr.contains("flush: (exit status 1)"), "{}", finished.stderr);
}

#[test]
fn steps_that_wait_for_each_other_run_side_by_side() {
    let config = r#"timeout = 60
        step = [
            { name = "a", wait_for = ": >a; test -e b", interval = "20ms" },
            { name = "b", wait_for = ": >b; test -e a", interval = "20ms", after = [] },
        ]"#;
    assert_eq!(Sandbox::new(config).run().steps("state"), ["done", "done"]);
}

#[test]
fn a_command_sees_its_run_and_its_own_settings() {
    let sandbox = Sandbox::new(
        r#"[[step]]
        name = "it's $me"
        run = 'echo "$LAMEDUCK_KIND $LAMEDUCK_TRIGGER $LAMEDUCK_STEP $LAMEDUCK_ATTEMPT $LAMEDUCK_TEARDOWN $PORT ${PWD##*/} $LAMEDUCK_RUN"; test $LAMEDUCK_ATTEMPT = 2 -a $LAMEDUCK_SECONDS_LEFT -gt 800'
        env = { PORT = 8080 }
        dir = "work"
        retries = 1
        retry_delay = "10ms"
        [[step]]
        name = "argv"
        run = ["echo", "$HOME; *"]"#,
    );
    let finished =
        sandbox.write("work/keep", "", 0o644).lameduck(&["run", "--json", "--kind", "terminate", "--teardown"]);
    let run = finished.json()["run"].as_str().unwrap().to_owned();
    assert_eq!(
        finished.steps("detail"),
        [format!("terminate run it's $me 2 1 8080 work {run}"), "$HOME; *".to_owned()]
    );
}

#[test]
fn secrets_stay_out_of_reports_and_logs() {
    let sandbox = Sandbox::new(
        r#"step = [
            { name = "masked", run = 'echo "token $TOKEN"; test "$TOKEN" = "hunter2 $"x', env_file = "secrets" },
            { name = "private", run = "printf 'hunter%s' 2; exit 4", private = true },
        ]"#,
    );
    let finished = sandbox.write("secrets", "TOKEN=hunter2 $x\r\n", 0o600).run();
    assert_eq!(finished.steps("state"), ["done", "failed"]);
    assert_eq!(finished.steps("detail"), ["token [secret]", "exit status 4"]);
    assert!(!finished.stderr.contains("hunter2"), "{}", finished.stderr);
}

#[test]
fn a_dry_run_changes_nothing() {
    let sandbox = Sandbox::new(
        r#"step = [{ name = "a", run = "echo >ran" }, { name = "b", run = "echo >ran", when = ["terminate"] }]"#,
    );
    assert!(sandbox.lameduck(&["run", "--dry-run"]).stdout.contains("skipped: not for stop"));
    let finished = sandbox.lameduck(&["run", "--dry-run", "--json"]);
    assert_eq!((finished.code, finished.steps("state")), (0, vec!["pending".into(), "skipped".into()]));
    assert_ne!(finished.json()["state"], "drained");
    assert!(!sandbox.path("ran").exists());
}

#[test]
fn under_a_deadline_an_essential_step_still_runs() {
    let sandbox = Sandbox::new(
        r#"step = [
            { name = "slow", run = "sleep 600" },
            { name = "deregister", run = "echo done", essential = true, timeout = 50 },
        ]"#,
    );
    let finished = sandbox.lameduck(&["run", "--json", "--deadline", "58s"]);
    assert_eq!((finished.code, &finished.steps("state")[1]), (1, &"done".into()));
    assert_eq!(finished.json()["state"], "timed_out");
}

fn signalled(undo: &str, signal: Signal) -> (Sandbox, Finished) {
    let run = "trap 'echo cleaned >>log; exit' TERM; sleep 600 & echo $$ $! >pids; wait";
    let sandbox = Sandbox::new(format!("[[step]]\nname = \"a\"\nrun = \"{run}\"\n{undo}"));
    let child = sandbox.spawn(&["run", "--json"]);
    until(|| !sandbox.read("pids").is_empty());
    kill(Pid::from_raw(child.id().cast_signed()), signal).unwrap();
    let finished: Finished = child.wait_with_output().unwrap().into();
    sandbox.assert_gone("pids");
    assert_eq!(finished.code, 1);
    (sandbox, finished)
}

#[test]
fn ctrl_c_ends_the_steps_and_undoes_what_began() {
    let (sandbox, finished) = signalled("undo = \"echo undone >>log\"", Signal::SIGINT);
    assert_eq!((sandbox.read("log").as_str(), &finished.json()["state"]), ("cleaned\nundone\n", &"restored".into()));
    assert_eq!(signalled("", Signal::SIGINT).1.json()["state"], "cancelled");
}

#[test]
fn sigterm_ends_the_steps_and_undoes_nothing() {
    let (sandbox, finished) = signalled("undo = \"echo undone >>log\"", Signal::SIGTERM);
    assert_eq!((sandbox.read("log").as_str(), &finished.json()["state"]), ("cleaned\n", &"cancelled".into()));
}

#[test]
fn sighup_ends_the_run_unless_it_was_ignored_at_the_start() {
    for (inherited, state) in [(SigHandler::SigIgn, "drained"), (SigHandler::SigDfl, "cancelled")] {
        let wait = if state == "drained" { "0.3" } else { "600" };
        let sandbox = Sandbox::new(format!(r#"step = [{{ name = "a", run = "kill -HUP $PPID; sleep {wait}" }}]"#));
        let mut command = sandbox.command(&["run", "--json"]);
        // SAFETY: one system call, which sets no handler.
        unsafe { command.pre_exec(move || Ok(signal(Signal::SIGHUP, inherited).map(drop)?)) };
        assert_eq!(Finished::from(command.output().unwrap()).json()["state"], state);
    }
}

#[test]
fn an_empty_variable_counts_as_unset() {
    let sandbox = Sandbox::new("");
    let mut command = sandbox.command(&["gate", "--probe", "--cancel", "etcd", "--group", "g", "--name", "n"]);
    command.args(["--address", "http://127.0.0.1:9"]);
    command.envs(
        ["TEARDOWN", "TIMEOUT", "KIND", "IF_OFF", "JSON", "CA_FILE"].map(|name| (format!("LAMEDUCK_{name}"), "")),
    );
    // This is checked after every flag has been read, and before any server is asked.
    Finished::from(command.output().unwrap()).assert_refused("give only one of --probe");
}

#[test]
fn without_an_agent_there_is_no_verdict() {
    for command in ["drain", "undrain", "status"] {
        let finished = Sandbox::new("").lameduck(&[command]);
        assert_eq!(finished.code, 3);
        assert!(finished.stderr.contains("the agent is not running"), "{}", finished.stderr);
    }
}
