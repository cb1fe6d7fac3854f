#!/usr/bin/env python3
"""tests/planted_bugs.py [WORD...]: shows that the seeded simulations catch bugs, with the settings of `cargo test`.

Every bug is planted in a copy of the core behind a switch, so the core is compiled once. The simulations have to pass
with no switch on, and to fail with each one. With arguments, only the bugs whose names contain one are tried.
"""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

PROJECT = Path(__file__).resolve().parent.parent
WORK = PROJECT / "target/planted-bugs"

# The simulations, by the names of their tests.
WHOLE = "simulation::the_whole_keeps_its_promises"
ONE_RUN = "drain::tests::simulation::a_run_keeps_its_promises"

SWITCH = """
fn is_planted(bug: usize) -> bool {
    static PLANTED: std::sync::LazyLock<Option<usize>> =
        std::sync::LazyLock::new(|| std::env::var("PLANTED_BUG").ok()?.parse().ok());
    *PLANTED == Some(bug)
}
"""


class Bug(NamedTuple):
    name: str
    caught_by: str
    file: str  # under core/src
    code: str  # occurs once in the file; the expression to replace is between « and »
    wrong: str

    def span_in(self, text: str) -> tuple[int, int]:
        """Where the expression to replace begins and ends."""
        before, right, after = re.split("[«»]", self.code)
        pattern = before + right + after
        if (count := text.count(pattern)) != 1:
            raise ValueError(f"core/src/{self.file} has `{pattern}` {count} times: plant '{self.name}' anew")
        start = text.index(pattern) + len(before)
        return start, start + len(right)


BUGS = [
    # A request that does not end, or lends something to a later one.
    Bug(
        "steps start for a gate that left while it was queued",
        WHOLE,
        "drain/request.rs",
        "|gate| «gate.confirm_by.is_some()»",
        "false",
    ),
    Bug(
        "a request from an outage is believed",
        WHOLE,
        "drain/inbox.rs",
        "«follows_outage && outages < MOST_CHALLENGES»",
        "false",
    ),
    Bug("a request from a backup is believed", WHOLE, "drain/inbox.rs", "too_old && «!confirms»", "false"),
    Bug(
        "the request of a gate that has left never ends",
        WHOLE,
        "drain/confirmation.rs",
        "«self.is_due(limit, now)»",
        "false",
    ),
    Bug(
        "a request lends its kind to a later one",
        WHOLE,
        "drain/admission.rs",
        "notice.kind = «self.plan.kind_for(notice.kind)»",
        "self.plan.kind_for(notice.kind).max(self.header.summary.kind)",
    ),
    Bug(
        "a request lends its teardown to a later one",
        WHOLE,
        "drain/admission.rs",
        "«Request::new(notice, now)»",
        "Request::new(Notice { teardown: notice.teardown || self.header.summary.teardown, ..notice }, now)",
    ),
    Bug(
        "a request lends its power-off to a later one",
        WHOLE,
        "drain/admission.rs",
        "«same_sender && notice.request.is_none()»",
        "false",
    ),
    Bug(
        "a request lends its deadline to a later one",
        WHOLE,
        "drain/demand.rs",
        "(«request.is_open() || request.is_shutdown()»)",
        "true",
    ),
    # A verdict that is not the asker's own, or is not about now.
    Bug(
        "a plain gate gets the verdict of a teardown",
        WHOLE,
        "drain/verdict.rs",
        "|(rules, _)| «request.wants(rules)»",
        "request.wants(rules) && !self.demand().skips_for_teardown(rules)",
    ),
    Bug(
        "a gate passes a machine that is off on the verdict of a teardown",
        WHOLE,
        "judge/ending.rs",
        "«report.covers(kind, teardown, skip_step.as_deref())»",
        "report.covers(kind, true, skip_step.as_deref())",
    ),
    Bug(
        "a gate takes any last report of a machine that is off",
        WHOLE,
        "judge/ending.rs",
        "«self.is_pass(report)»",
        "report.left.is_none()",
    ),
    Bug(
        "a gate that posts again stays hidden behind another's answer",
        ONE_RUN,
        "drain/answers.rs",
        "«self.requests_by_last_post()»",
        "self.header.requests.iter().collect::<Vec<_>>()",
    ),
    Bug("finished steps are not checked for a new asker", WHOLE, "drain/admission.rs", "if «needs_checks» {", "false"),
    Bug(
        "a step that has come undone is not run again",
        WHOLE,
        "drain/checks.rs",
        "«repeats[index] && !is_stopped»",
        "false",
    ),
    Bug(
        "a step that exits 0 on SIGTERM counts as done",
        ONE_RUN,
        "drain/jobs.rs",
        "«self.fail(index, StepState::TimedOut, now)»",
        "if succeeded { self.mark_done(index, now) } else { self.fail(index, StepState::TimedOut, now) }",
    ),
    # A report that makes the machine look better than it is.
    Bug(
        "a probe hides that the machine is left drained",
        ONE_RUN,
        "drain/inbox.rs",
        "«report.state != RunState::Restored»",
        "report.ended.is_none()",
    ),
    Bug(
        "a step with no undo is shown as undone",
        ONE_RUN,
        "drain/undo.rs",
        "«self.plan.steps[index].lasting»",
        "false",
    ),
    Bug(
        "a cancel forgets why the drain failed",
        ONE_RUN,
        "drain/undo.rs",
        "«self.header.end_retirement()»",
        "self.header.end_retirement(); self.header.summary.failure.clear()",
    ),
    # The fleet's slots.
    Bug(
        "a slot that a restore has lost is not written again",
        WHOLE,
        "fleet/reconcile.rs",
        "«Some(held_record(slot, owner, stored, true, now))»",
        "None",
    ),
    Bug(
        "an idle machine keeps a slot that it finds in the store",
        WHOLE,
        "fleet/reconcile.rs",
        "(DesiredSlot::None, _) if «!is_of_lost_run»",
        "false",
    ),
    Bug(
        "one machine too many gets a slot",
        WHOLE,
        "fleet/rules.rs",
        "«holders.len() < slots as usize»",
        "holders.len() <= slots as usize",
    ),
    Bug(
        "steps do not wait for a slot",
        WHOLE,
        "drain/slot.rs",
        "«self.plan.fleet.is_some() && self.header.can_wait()»",
        "false",
    ),
    Bug("an undo never gives the slot back", WHOLE, "drain/undo.rs", "«self.give_back_slot()»", "()"),
    # Deadlines, and an agent with no config.
    Bug(
        "no time is kept for an essential step",
        WHOLE,
        "drain/schedule.rs",
        "«cap.deadline - neighbours.reserved»",
        "cap.deadline",
    ),
    Bug(
        "the last report holds a shutdown past its limit",
        ONE_RUN,
        "drain/run.rs",
        "«limits.fold(until, Moment::min)»",
        "until",
    ),
    Bug(
        "an agent with no config begins a run",
        ONE_RUN,
        "drain/controller.rs",
        "«self.has_config = false»",
        "()",
    ),
    # Saved state, the undo and the order of steps.
    Bug(
        "a change to a step is not saved",
        ONE_RUN,
        "drain/run.rs",
        "«self.unsaved.get_or_insert_default().insert(index)»",
        "false",
    ),
    Bug(
        "a notice after a boot loses what was still to undo",
        WHOLE,
        "drain/revision.rs",
        "began: «step.began»",
        "None",
    ),
    Bug(
        "a step that is dropped from the config loses its undo",
        WHOLE,
        "drain/revision.rs",
        "&& «(!undo_has_failed || is_only_renamed())»",
        "step.has_failed()",
    ),
    Bug(
        "undo runs for steps that never began",
        WHOLE,
        "drain/undo.rs",
        "«self.steps[index].began.is_some()»",
        "self.steps[index].state != StepState::Undone",
    ),
    Bug("a late step runs beside one that follows it", WHOLE, "drain/schedule.rs", "«running[index]»", "None"),
    Bug(
        "a late step is undone before one that follows it",
        WHOLE,
        "drain/schedule.rs",
        "«followers_rank.map_or(job.number, |rank| rank.min(job.number))»",
        "job.number",
    ),
    Bug("a skipped step drops its ordering", ONE_RUN, "drain/schedule.rs", "«own.max(before)»", "own"),
    Bug(
        "an unknown shutdown runs terminate steps",
        ONE_RUN,
        "drain/plan.rs",
        "«self.when.contains(&Kind::Reboot)»",
        "self.when.iter().any(|kind| *kind != Kind::Stop)",
    ),
    Bug(
        "a retry repeats finished steps",
        ONE_RUN,
        "drain/admission.rs",
        "StepState::Done => «step.began.is_none()»",
        "retry_failed || step.began.is_none()",
    ),
]


def planted_files() -> dict[str, str]:
    """The text of each file of the core that gets a bug. Raises `ValueError` if a bug no longer fits the source."""
    texts = {"lib.rs": (PROJECT / "core/src/lib.rs").read_text() + SWITCH}
    for file in {bug.file for bug in BUGS}:
        original = (PROJECT / "core/src" / file).read_text()
        spans = sorted((bug.span_in(original), number) for number, bug in enumerate(BUGS) if bug.file == file)
        text, copied = "", 0
        for (start, end), number in spans:
            if start < copied:
                raise ValueError(f"'{BUGS[number].name}' overlaps another bug")
            switch = f"(if crate::is_planted({number}) {{ {BUGS[number].wrong} }} else {{ {original[start:end]} }})"
            text += original[copied:start] + switch
            copied = end
        texts[file] = text + original[copied:]
    return texts


def build() -> str:
    """Compiles the core's tests with every bug planted. Returns the test program."""
    source = WORK / "source"
    shutil.rmtree(source, ignore_errors=True)
    shutil.copytree(PROJECT, source, ignore=shutil.ignore_patterns("target", "dist", ".git"), copy_function=shutil.copy)
    for file, text in planted_files().items():
        (source / "core/src" / file).write_text(text)
    command = ["cargo", "test", "--locked", "-p", "lameduck-core", "--lib", "--no-run", "--message-format", "json"]
    done = subprocess.run([*command, "--target-dir", WORK / "target"], cwd=source, stdout=subprocess.PIPE, text=True)
    messages = [json.loads(line) for line in done.stdout.splitlines()]
    if done.returncode != 0:
        diagnostics = [it["message"] for it in messages if it["reason"] == "compiler-message"]
        sys.exit("".join(it["rendered"] for it in diagnostics if it["level"] == "error") or "the build failed")
    return next(str(it["executable"]) for it in messages if it.get("executable"))


def broken_rule(program: str, simulation: str, planted: int | None) -> str | None:
    """The message of the first rule that fails, or None if the simulation passes."""
    # No setting of the caller's reaches the test. Shrinking begins only once a case has failed.
    environment = {"PLANTED_BUG": str(planted), "PROPTEST_MAX_SHRINK_ITERS": "0"}
    done = subprocess.run([program, "--exact", simulation], env=environment, capture_output=True, text=True)
    if "1 passed" in done.stdout:
        return None
    # A panic of the core itself, as from an overflow, would not show that a rule works.
    failure = re.search(r"panicked at (\S+):\n(.*)", done.stdout)
    if not failure or not re.search(r"src/(simulation|drain/tests)/", failure[1]):
        sys.exit(f"{simulation} neither passed nor broke a rule:\n{done.stdout[:2000]}{done.stderr}")
    return failure[2]


def main(words: list[str]) -> int:
    chosen = {number: bug for number, bug in enumerate(BUGS) if not words or any(word in bug.name for word in words)}
    if not chosen:
        sys.exit(f"no bug's name contains any of {words}")
    program = build()
    for simulation in sorted({bug.caught_by for bug in chosen.values()}):
        if rule := broken_rule(program, simulation, None):
            sys.exit(f"{simulation} fails with no bug planted: {rule}")
    missed = 0
    for number, bug in chosen.items():
        rule = broken_rule(program, bug.caught_by, number)
        missed += rule is None
        print(f"{bug.name}\n    {bug.caught_by.split('::')[-1]}: {rule or 'MISSED'}", flush=True)
    print(f"{len(chosen) - missed} of {len(chosen)} caught")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
