use crate::sandbox::Sandbox;

fn step(name: &str) -> String {
    format!("[[step]]\nname = \"{name}\"\nrun = \"true\"\n")
}

#[test]
fn a_config_saved_on_windows_means_the_same() {
    let config = "timeout = \"5m\"\n[[step]]\nname = \"a\"\nrun = '''\necho one\necho two\n'''\n";
    let windows = Sandbox::new(format!("\u{feff}{}", config.replace('\n', "\r\n")));
    assert_eq!(windows.run().steps("detail"), ["two"]);
    assert_eq!(windows.lameduck(&["check"]).stdout, Sandbox::new(config).lameduck(&["check"]).stdout);
}

#[test]
fn drop_ins_and_scripts_follow_in_name_order_and_leftovers_are_ignored() {
    let sandbox = Sandbox::new(format!("timeout = 60\n{}", step("main")));
    sandbox.write("conf.d/20-b.toml", format!("timeout = 120\n{}", step("b")), 0o644).write(
        "conf.d/10-a.toml",
        step("a"),
        0o644,
    );
    sandbox.write("steps.d/20-y.sh", "#!/bin/sh\necho y\n", 0o755).write("steps.d/10-x", "#!/bin/sh\necho x\n", 0o755);
    for leftover in [
        "a.toml~",
        ".a.toml",
        ".#a.toml",
        "#a.toml#",
        "a.toml.dpkg-old",
        "a.toml.rpmnew",
        "a.toml.bak",
        "a.toml.swp",
        "README",
    ] {
        sandbox.write(&format!("conf.d/{leftover}"), "broken", 0o644).write(
            &format!("steps.d/{leftover}"),
            "#!/bin/sh\nexit 1\n",
            0o755,
        );
    }
    let finished = sandbox.run();
    assert_eq!(
        (finished.code, finished.steps("name")),
        (0, ["main", "a", "b", "10-x", "20-y.sh"].map(Into::into).to_vec())
    );
    assert!(sandbox.lameduck(&["check"]).stdout.contains("(timeout 2m)"));
}

#[test]
fn a_drop_in_with_another_ending_is_not_passed_over_in_silence() {
    let finished = Sandbox::new("").write("conf.d/flush.toml.txt", step("a"), 0o644).run();
    assert!(finished.steps("name").is_empty());
    assert!(finished.stderr.contains("conf.d/flush.toml.txt is not read"), "{}", finished.stderr);
}

#[test]
fn an_error_in_a_drop_in_names_that_file() {
    let sandbox = Sandbox::new(format!("timeout = 60\n{}", step("a")));
    sandbox
        .write("conf.d/1.toml", "\n\nstop_limt = 5", 0o644)
        .run()
        .assert_refused("conf.d/1.toml:3: unknown key `stop_limt`");
    sandbox
        .write("conf.d/1.toml", step("a"), 0o644)
        .run()
        .assert_refused("conf.d/1.toml:2: duplicate step name `a`, first used at config.toml:3");
}

#[test]
fn check_gives_the_worst_case_along_the_longest_path() {
    let timed = |name, rules| format!("{}{rules}\n", step(name));
    let config = timed("a", "timeout = 10\nretries = 2")
        + &timed("b", "timeout = 20\nafter = []")
        + &timed("c", "timeout = 5\nafter = [\"a\", \"b\"]");
    let stdout = Sandbox::new(config).lameduck(&["check"]).stdout;
    assert!(stdout.contains("Worst case: 38s (timeout 15m)"), "{stdout}");
}

#[test]
fn an_ignored_script_is_not_passed_over_in_silence() {
    let sandbox = Sandbox::new("");
    for name in ["redis.save.sh", "redis.save.1", "rotate.old", "off.disabled"] {
        sandbox.write(&format!("steps.d/{name}"), "#!/bin/sh\n", 0o755);
    }
    let finished = sandbox.run();
    assert_eq!(finished.steps("name"), ["redis.save.sh"]);
    assert!(finished.stderr.contains("steps.d/rotate.old is executable, but ignored"), "{}", finished.stderr);
    assert!(!finished.stderr.contains("off.disabled"), "{}", finished.stderr);
}

#[test]
fn a_folder_that_is_a_link_to_nothing_is_refused() {
    for folder in ["steps.d", "conf.d"] {
        let sandbox = Sandbox::new("");
        std::os::unix::fs::symlink("unmounted", sandbox.path(folder)).unwrap();
        sandbox.lameduck(&["check"]).assert_refused(&format!("{folder} is a link to nothing"));
    }
}

#[test]
fn an_interpreter_that_env_may_find_is_not_refused() {
    let sandbox = Sandbox::new(r#"step = [{ name = "a", run = ["./own"], env = { PATH = "venv" } }]"#);
    sandbox.write("own", "#!/usr/bin/env python9\n", 0o755).write("venv/python9", "#!/bin/sh\n", 0o755);
    sandbox.write("steps.d/split", "#!/usr/bin/env -S PATH=venv python9\n", 0o755);
    let finished = sandbox.lameduck(&["check"]);
    assert_eq!(finished.code, 0, "{}", finished.stderr);
}
