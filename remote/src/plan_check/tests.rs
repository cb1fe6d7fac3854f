//! Cases that need a cloud's resources. `tests/system/provider` checks the rest against real plans and applies.

use serde_json::{Value, json};

use super::*;

/// An object's address, its values, what it depends on, and its actions.
type Entry<'a> = (&'a str, Value, &'a [&'a str], &'a [&'a str]);

fn review_of(entries: &[Entry]) -> Review {
    let (mut resources, mut changes) = (Vec::new(), Vec::new());
    for (address, values, depends_on, actions) in entries {
        let (mode, rest) = address.strip_prefix("data.").map_or(("managed", *address), |rest| ("data", rest));
        let kind = rest.split('.').next();
        resources
            .push(json!({"address": address, "mode": mode, "type": kind, "values": values, "depends_on": depends_on}));
        changes.push(
            json!({"address": address, "type": kind, "change": {"actions": actions, "after": {"image_id": "new"}}}),
        );
    }
    let plan = json!({
        "format_version": "1.2", "planned_values": {}, "resource_changes": changes,
        "prior_state": {"values": {"root_module": {"resources": resources}}},
    });
    review(&Plan::parse(plan.to_string().as_bytes()).unwrap(), &Options::default())
}

fn rules_broken(entries: &[Entry]) -> Vec<(&'static str, String)> {
    review_of(entries).findings.into_iter().map(|finding| (finding.rule, finding.address)).collect()
}

#[test]
fn a_resource_that_borrows_the_id_is_not_the_server() {
    let found = rules_broken(&[
        ("aws_instance.a", json!({"id": "i-1"}), &[], &["no-op"]),
        ("aws_ec2_instance_state.a", json!({"id": "i-1"}), &[], &["delete"]),
        ("lameduck_gate.a", json!({"server_id": "i-1"}), &["aws_instance.a", "aws_ec2_instance_state.a"], &["delete"]),
    ]);
    assert_eq!(found, [("server_stays", "lameduck_gate.a".into())]);
}

#[test]
fn a_server_is_found_by_name_and_in_a_data_source() {
    let found = rules_broken(&[
        ("google_compute_instance.a", json!({"id": "p/a", "name": "a"}), &[], &["delete", "create"]),
        ("google_compute_disk.a", json!({"id": "d/a", "name": "a"}), &[], &["no-op"]),
        ("lameduck_gate.a", json!({"server_id": "a"}), &["google_compute_instance.a"], &["no-op"]),
        ("data.aws_instance.b", json!({"id": "i-2"}), &[], &["no-op"]),
        ("lameduck_gate.b", json!({"server_id": "i-2"}), &[], &["delete"]),
    ]);
    assert_eq!(
        found,
        [("not_replaced", "google_compute_instance.a".into()), ("server_stays", "lameduck_gate.b".into())]
    );
}

#[test]
fn what_a_server_is_named_after_is_not_the_server() {
    let (pet, replaced) = ("random_pet.a", &["delete", "create"][..]);
    for (server, name, pet_values, rule) in [
        ("aws_instance.a", "fox", json!({"id": "fox"}), "not_replaced"),
        ("aws_instance.a", "web-fox", json!({"id": "fox"}), "unknown_server"),
        ("libvirt_domain.a", "fox", json!({"id": "fox"}), "unknown_server"),
        ("libvirt_domain.a", "fox", json!({"id": "2", "name": "fox"}), "unknown_server"),
    ] {
        let found = rules_broken(&[
            (server, json!({"id": "1", "name": name}), &[pet], replaced),
            (pet, pet_values, &[], &["no-op"]),
            ("lameduck_gate.a", json!({"server_id": "fox"}), &[server, pet], &["no-op"]),
        ]);
        assert_eq!(found.first().map(|(rule, _)| *rule), Some(rule), "{server} {name}");
    }
}

#[test]
fn nor_is_a_namesake_that_the_gate_does_not_depend_on() {
    let found = rules_broken(&[
        ("aws_instance.a", json!({"id": "i-1"}), &[], &["delete", "create"]),
        ("aws_cloudwatch_log_group.a", json!({"id": "web"}), &[], &["no-op"]),
        ("lameduck_gate.a", json!({"server_id": "web"}), &["aws_instance.a"], &["no-op"]),
    ]);
    assert_eq!(found[0], ("unknown_server", "lameduck_gate.a".into()));
}

#[test]
fn a_namesake_hides_no_machine_from_the_count() {
    let review = review_of(&[
        ("libvirt_domain.a", json!({"id": "1"}), &[], &["delete", "create"]),
        ("aws_key_pair.a", json!({"id": "web"}), &[], &["no-op"]),
        ("lameduck_gate.a", json!({"server_id": "web"}), &["libvirt_domain.a"], &["no-op"]),
    ]);
    assert_eq!(review.unavailable, 1);
}

#[test]
fn a_doubt_about_the_server_takes_no_error_away() {
    let found = rules_broken(&[
        ("libvirt_domain.db", json!({"id": "1"}), &[], &["no-op"]),
        ("aws_instance.web", json!({"id": "i-1"}), &["libvirt_domain.db"], &["no-op"]),
        ("lameduck_gate.db", json!({"server_id": "1"}), &["libvirt_domain.db", "aws_instance.web"], &["delete"]),
    ]);
    assert_eq!(found, [("server_stays", "lameduck_gate.db".into())]);
}

#[test]
fn the_module_names_a_compute_engine_server_by_instance_id() {
    let found = rules_broken(&[
        ("google_compute_instance.a", json!({"id": "p/a", "instance_id": "42"}), &[], &["delete"]),
        ("terraform_data.gate", json!({"triggers_replace": {"lameduck_gate": "42"}}), &[], &["no-op"]),
    ]);
    assert_eq!(found, [("not_replaced", "google_compute_instance.a".into())]);
}

#[test]
fn what_the_plan_cannot_settle_is_a_warning() {
    let found = rules_broken(&[
        ("openstack_compute_instance_v2.a", json!({"id": "1", "image_id": "old"}), &[], &["update"]),
        ("lameduck_gate.a", json!({"server_id": "1"}), &[], &["no-op"]),
        ("lameduck_gate.elsewhere", json!({"server_id": "2"}), &[], &["delete"]),
        ("lameduck_gate.unmatched", json!({"server_id": "web-3"}), &["hcloud_server.bare"], &["no-op"]),
        ("hcloud_server.bare", json!({"id": "3"}), &[], &["delete"]),
    ]);
    assert_eq!(
        found.iter().map(|(rule, _)| *rule).collect::<Vec<_>>(),
        ["unknown_server", "unknown_server", "rebuilt", "no_gate"]
    );
}

#[test]
fn a_gated_server_that_is_resized_is_a_warning() {
    for server_id in ["1", "web.internal"] {
        let found = rules_broken(&[
            ("aws_instance.a", json!({"id": "1", "image_id": "new", "instance_type": "small"}), &[], &["update"]),
            ("lameduck_gate.a", json!({"server_id": server_id}), &["aws_instance.a"], &["no-op"]),
        ]);
        assert_eq!(found, [("restarted", "aws_instance.a".into())]);
    }
}

#[test]
fn a_gate_that_goes_without_running_is_an_error_though_its_server_has_another_id() {
    let (server, gate) = ("aws_spot_instance_request.a", json!({"triggers_replace": {"lameduck_gate": "i-1"}}));
    let found = rules_broken(&[
        (server, json!({"id": "sir-1"}), &[], &["create", "delete"]),
        ("terraform_data.gate", gate, &[server], &["create", "delete"]),
    ]);
    assert_eq!(found, [("create_before_destroy", "terraform_data.gate".into())]);
}

#[test]
fn servers_are_out_of_service_without_a_gate_too() {
    let unavailable = |values: Value, actions| review_of(&[("aws_instance.a", values, &[], actions)]).unavailable;
    assert_eq!(unavailable(json!({}), &["delete", "create"]), 1);
    assert_eq!(unavailable(json!({"image_id": "old"}), &["update"]), 1);
    assert_eq!(unavailable(json!({"image_id": "new", "instance_type": "small"}), &["update"]), 1);
    assert_eq!(unavailable(json!({"image_id": "new", "tags": {"a": "b"}}), &["update"]), 0);
}

#[test]
fn an_error_quotes_nothing_from_the_plan() {
    let error = Plan::parse(br#"{"format_version": "1.2", "resource_changes": "hunter2"}"#).unwrap_err();
    assert!(!format!("{error:#}").contains("hunter2"), "{error:#}");
}

#[test]
fn only_some_changes_in_place_stop_a_server() {
    let unavailable = |before: Value, after: Value, unknown: Value| {
        let (address, kind) = ("google_compute_instance.a", "google_compute_instance");
        let server = json!({"address": address, "mode": "managed", "type": kind, "values": before});
        let update = json!({"actions": ["update"], "after": after, "after_unknown": unknown});
        let change = json!({"address": address, "type": kind, "change": update});
        let plan = json!({
            "format_version": "1.2", "planned_values": {}, "resource_changes": [change],
            "prior_state": {"values": {"root_module": {"resources": [server]}}},
        });
        review(&Plan::parse(plan.to_string().as_bytes()).unwrap(), &Options::default()).unavailable
    };
    let interface =
        |network: &str, address: &str| json!([{"network": network, "access_config": [{"nat_ip": address}]}]);
    for (name, before, after, stops) in [
        ("machine_type", json!("e2-small"), json!("e2-medium"), true),
        ("service_account", json!([{"email": "a"}]), json!([{"email": "b"}]), true),
        ("service_account", json!([{"email": "a"}]), json!([{"email": "a"}]), false),
        ("service_account", json!([]), Value::Null, false),
        ("scheduling", json!([{"graceful_shutdown": []}]), json!([{"graceful_shutdown": [{"enabled": true}]}]), true),
        ("os_disk", json!([{"disk_size_gb": 30}]), json!([{"disk_size_gb": 60}]), true),
        ("network_interface", interface("a", "1"), interface("b", "1"), true),
        ("network_interface", interface("a", "1"), interface("a", "2"), false),
    ] {
        let count = unavailable(json!({ name: before }), json!({ name: after }), json!({ name: [{}] }));
        assert_eq!(count, usize::from(stops), "{name}: {after}");
    }
    for name in ["user_data", "image_id"] {
        assert_eq!(unavailable(json!({}), json!({}), json!({ name: true })), 1, "{name}");
    }
}

#[test]
fn a_gate_must_know_the_resource_group_that_its_azure_machine_is_in_now() {
    let server = "azurerm_linux_virtual_machine.a";
    let id =
        |group: &str| format!("/subscriptions/1/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachines/a");
    for (group, expected) in [("SHOP", vec![]), ("old", vec![("moved", server.to_owned())])] {
        let module = json!({"triggers_replace": {"lameduck_gate": "vm-1"}, "input": {"LAMEDUCK_INSTANCE": id(group)}});
        assert_eq!(serde_json::from_value::<attributes::Attributes>(module).unwrap().address(), Some(&*id(group)));
        let found = rules_broken(&[
            (server, json!({"id": id("shop"), "virtual_machine_id": "vm-1"}), &[], &["delete"]),
            ("lameduck_gate.a", json!({"server_id": "vm-1", "name": id(group)}), &[server], &["delete"]),
        ]);
        assert_eq!(found, expected);
    }
}
