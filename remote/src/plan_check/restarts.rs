//! The attributes for whose change a cloud's provider stops a server, though it does not replace it.

use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};

use serde::de::{DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};

/// Each attribute, with the fields of it that count. If none is named, all do.
pub const RESTARTING: &[(&str, &[&str])] = &[
    // The size, the power and the user data, on one cloud or another.
    ("desired_status", &[]),
    ("flavor", &[]),
    ("flavor_id", &[]),
    ("flavor_name", &[]),
    ("instance_type", &[]),
    ("machine_type", &[]),
    ("power_state", &[]),
    ("server_type", &[]),
    ("size", &[]),
    ("user_data", &[]),
    ("user_data_base64", &[]),
    // AWS
    ("capacity_reservation_specification", &[]),
    ("cpu_options", &[]),
    // Azure
    ("additional_capabilities", &[]),
    ("capacity_reservation_group_id", &[]),
    ("dedicated_host_group_id", &[]),
    ("dedicated_host_id", &[]),
    ("disk_controller_type", &[]),
    ("encryption_at_host_enabled", &[]),
    ("max_bid_price", &[]),
    ("network_interface_ids", &[]),
    ("os_disk", &[]),
    ("proximity_placement_group_id", &[]),
    // Compute Engine
    ("advanced_machine_features", &[]),
    ("enable_display", &[]),
    ("min_cpu_platform", &[]),
    ("network_interface", &["network", "subnetwork", "subnetwork_project"]),
    ("scheduling", &["graceful_shutdown", "max_run_duration", "node_affinities"]),
    ("service_account", &[]),
    ("shielded_instance_config", &[]),
    // Hetzner
    ("iso", &[]),
    ("public_net", &[]),
    ("rescue", &[]),
    // Huawei
    ("power_action", &[]),
];

/// Reads a value of any shape, and keeps only a digest of these fields of it.
pub struct DigestOf(pub &'static [&'static str]);

impl<'de> DeserializeSeed<'de> for DigestOf {
    type Value = Option<u64>;

    /// Gives `None` for a value that is null or empty, since a plan also leaves such an attribute out.
    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Option<u64>, D::Error> {
        let mut hasher = DefaultHasher::new();
        let of_nothing = hasher.finish();
        Feed { hasher: &mut hasher, fields: self.0 }.deserialize(deserializer)?;
        Ok(Some(hasher.finish()).filter(|digest| *digest != of_nothing))
    }
}

/// Feeds a value to a hasher as it is read.
struct Feed<'a> {
    hasher: &'a mut DefaultHasher,
    fields: &'static [&'static str],
}

impl Feed<'_> {
    fn scalar<E>(self, value: impl Hash) -> Result<(), E> {
        value.hash(self.hasher);
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for Feed<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Feed<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("any value")
    }

    fn visit_unit<E: Error>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_bool<E: Error>(self, value: bool) -> Result<(), E> {
        self.scalar(value)
    }

    fn visit_i64<E: Error>(self, value: i64) -> Result<(), E> {
        self.scalar(value)
    }

    fn visit_u64<E: Error>(self, value: u64) -> Result<(), E> {
        self.scalar(value)
    }

    fn visit_f64<E: Error>(self, value: f64) -> Result<(), E> {
        self.scalar(value.to_bits())
    }

    fn visit_str<E: Error>(self, value: &str) -> Result<(), E> {
        self.scalar(value)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(Feed { hasher: self.hasher, fields: self.fields })?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some(key) = map.next_key::<String>()? {
            if self.fields.is_empty() || self.fields.contains(&key.as_str()) {
                key.hash(self.hasher);
                map.next_value_seed(Feed { hasher: self.hasher, fields: &[] })?;
            } else {
                map.next_value::<IgnoredAny>()?;
            }
        }
        Ok(())
    }
}
