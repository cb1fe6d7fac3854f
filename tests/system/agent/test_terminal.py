import subprocess

from rig import binary, tools
from rig.wait import until

CONFIG = """
[[step]]
name = "sessions"
wait_for = "echo 3 sessions open; test -e go"
interval = 0.05
[[step]]
name = "stop-app"
run = "echo stopped"
"""


def test_run_redraws_a_line_for_each_step_and_leaves_a_timeline(lameduck, cleanup):
    def tmux(*arguments):
        command = [tools.program("tmux"), "-u", "-S", lameduck.runtime_dir / "tmux", *arguments]
        return subprocess.run(command, env=lameduck.env, capture_output=True, text=True, check=True).stdout

    def screen():
        return [line.split() for line in tmux("capture-pane", "-p").splitlines() if line]

    tmux("new-session", "-d", "-x", "100", "-y", "20", f"{binary.path()} run -c {lameduck.config(CONFIG)}; sleep 600")
    cleanup.callback(tmux, "kill-server")

    def live_lines():
        lines = screen()
        return lines if len(lines) == 3 and lines[0][3:] == ["3", "sessions", "open"] else None

    first = until(live_lines)
    assert [line[:2] for line in first] == [["sessions", "running"], ["stop-app", "pending"], ["draining", "for"]]
    until(lambda: (live_lines() or first)[0][2] != first[0][2], what="the elapsed time to move")

    lameduck.write("go", "")
    until(lambda: screen()[-1:] and screen()[-1][0] == "drained")
    assert [line[:2] for line in screen()] == [["sessions", "done"], ["stop-app", "done"], ["drained", "(stop,"]]
    assert "█" in screen()[0][3]
