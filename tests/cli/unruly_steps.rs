use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::sandbox::Sandbox;

fn step(run: &str, timeout: &str) -> Sandbox {
    Sandbox::new(format!("[[step]]\nname = \"unruly\"\nrun = '''{run}'''\ntimeout = \"{timeout}\""))
}

#[test]
fn a_step_that_ignores_sigterm_is_killed_with_all_its_descendants() {
    let run = r#"trap "" TERM
        sleep 600 & echo $! >>pids
        (setsid sleep 600 & echo $! >>pids)
        echo $$ >>pids; echo "still flushing"; wait"#;
    let sandbox = step(run, "3s");
    let finished = sandbox.run();
    assert_eq!(
        (finished.steps("state"), finished.steps("detail")),
        (vec!["timed_out".into()], vec!["still flushing".into()])
    );
    assert_eq!(sandbox.read("pids").lines().count(), 3);
    sandbox.assert_gone("pids");
}

#[test]
fn a_child_that_outlives_a_stopped_step_is_killed_too() {
    let sandbox = step(r#"setsid sh -c 'trap "" TERM; echo $$ >pids; exec sleep 600' & wait"#, "3s");
    assert_eq!(sandbox.run().steps("state"), ["timed_out"]);
    sandbox.assert_gone("pids");
}

#[test]
fn a_child_holding_stdout_does_not_hold_the_step() {
    let sandbox = step("sleep 600 & echo $! >pid; echo started", "60s");
    let finished = sandbox.run();
    kill(Pid::from_raw(sandbox.read("pid").trim().parse().unwrap()), Signal::SIGKILL).expect("it is left running");
    assert_eq!((finished.code, finished.steps("detail")), (0, vec!["started".into()]));
}

#[test]
fn endless_output_does_not_outlast_the_timeout() {
    let finished = step("yes", "1s").run();
    assert_eq!(finished.steps("state"), ["timed_out"]);
    assert!(finished.stderr.len() < 1 << 20);
}

#[test]
fn bad_bytes_and_escapes_become_plain_text() {
    assert_eq!(step(r"printf '\033[31mbad \377\000byte'", "60s").run().steps("detail"), ["bad \u{fffd} byte"]);
}

#[test]
fn a_step_that_reads_its_input_finds_none() {
    assert_eq!(step("cat", "60s").run().code, 0);
}

#[test]
fn a_step_starts_with_no_signal_blocked_and_sigpipe_at_work() {
    let sandbox = Sandbox::new(
        r#"step = [
            { name = "a", run = ["grep", "SigBlk", "/proc/self/status"] },
            { name = "b", run = "kill -PIPE $$" },
        ]"#,
    );
    assert_eq!(sandbox.run().steps("detail"), ["SigBlk: 0000000000000000", "killed by SIGPIPE"]);
}

#[test]
fn a_program_that_the_kernel_refuses_fails_with_the_reason() {
    let sandbox = Sandbox::new(r#"step = [{ name = "a", run = ["./foreign"] }]"#);
    let finished = sandbox.write("foreign", b"\x7fELF\0 for another machine", 0o755).run();
    assert_eq!(finished.steps("detail"), ["cannot start ./foreign: Exec format error (os error 8)"]);
}

#[test]
fn a_step_that_a_signal_with_no_name_ends_has_failed() {
    assert_eq!(step("kill -40 $$", "60s").run().steps("state"), ["failed"]);
}

#[test]
fn a_stopped_script_does_not_go_on_when_its_children_end() {
    let sandbox = step("for _ in $(seq 50); do (sleep 600; echo >>went-on) & done; wait; echo >>went-on", "2s");
    assert_eq!(sandbox.run().steps("state"), ["timed_out"]);
    assert_eq!(sandbox.read("went-on"), "");
}
