use crate::sandbox::Sandbox;

/// Written by the first release. Never edit it.
const FORMAT_1: &str = include_str!("../formats/history-1.json");

#[test]
fn format_1_opens_whole_beside_a_damaged_file() {
    let sandbox = Sandbox::new("");
    sandbox.write("state/history/000001-a.json", FORMAT_1, 0o600).write(
        "state/history/000002-b.json",
        &FORMAT_1[..40],
        0o600,
    );
    let finished = sandbox.lameduck(&["history", "--json"]);
    let (saved, shown): (serde_json::Value, _) = (serde_json::from_str(FORMAT_1).unwrap(), finished.json());
    assert_eq!((finished.code, shown.as_array().unwrap().len()), (0, 1));
    for (field, value) in saved.as_object().unwrap() {
        assert_eq!(&shown[0][field], value, "{field}");
    }
    assert!(finished.stderr.contains("000002-b.json is not a report"));
    assert!(sandbox.lameduck(&["history"]).stdout.contains("drained"));
}
