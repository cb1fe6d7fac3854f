//! Gives an input to each parser of our own. `tests/fuzz/run` has libFuzzer make inputs; `cargo test` replays `inputs/`.

#![cfg_attr(fuzzing, no_main)]
#![allow(clippy::unwrap_used, reason = "a panic is a finding")]

mod saved_run;

use lameduck::parse_for_fuzzing;
use lameduck::protocol::{Answer, Request, lines};

fn check(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    saved_run::check(bytes);
    if let Ok(request) = Request::decode(&text) {
        check_request(&request);
    }
    // No fuzzer guesses a checksum, so the input also counts as an answer without its line.
    lines::decode_boot(&text, |_| false).into_iter().chain(Answer::decode(&text)).for_each(check_answer);
}

fn check_request(request: &Request) {
    let json = request.encode();
    assert!(json.is_ascii() && json.len() <= Answer::SHORT, "{json}");
    assert_eq!(&Request::decode(&json).unwrap(), request);
}

fn check_answer(answer: Answer) {
    assert!(!answer.summary().contains(char::is_control));
    // An agent names only ids that it has checked, and facts of its own.
    let answer = Answer { to: vec!["a".repeat(36); answer.to.len().min(8)], facts: None, after: None, ..answer };
    let short = answer.encode(Answer::SHORT);
    assert!(short.len() <= Answer::SHORT, "{short}");
    let on_console = lines::decode_boot(&lines::encode(std::slice::from_ref(&answer)), |_| false);
    assert_eq!(on_console.len(), 1);
    for read in on_console.into_iter().chain([Answer::decode(&short).unwrap()]) {
        assert_eq!(
            (read.state, read.kind, read.seq, read.to.last()),
            (answer.state, answer.kind, answer.seq, answer.to.last())
        );
    }
}

/// # Safety
///
/// `data` points to `size` bytes.
#[unsafe(export_name = "LLVMFuzzerTestOneInput")]
pub unsafe extern "C" fn from_libfuzzer(data: *const u8, size: usize) -> i32 {
    // SAFETY: libFuzzer promises it.
    check(unsafe { std::slice::from_raw_parts(data, size) });
    0
}

#[cfg(not(fuzzing))]
fn main() {
    for entry in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fuzz/inputs")).unwrap() {
        let path = entry.unwrap().path();
        let bytes = std::fs::read(&path).unwrap();
        assert!(std::panic::catch_unwind(|| check(&bytes)).is_ok(), "{}", path.display());
    }
}
