//! The few attributes of a resource that the rules read.
//!
//! Everything else is skipped while parsing. As a JSON tree, a plan can take sixty times its size in memory.

use std::fmt;

use serde::Deserialize;
use serde::de::{DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

use super::restarts::{DigestOf, RESTARTING};

/// The attributes that identify a resource, and the arguments of `lameduck_gate`.
const SCALARS: [&str; 12] = [
    "id",
    "instance_id",
    "virtual_machine_id",
    "name",
    "server_id",
    "mailbox",
    "group",
    "enabled",
    "keep",
    "teardown",
    "max_concurrent",
    "drain_begun",
];

/// A change of one of these in place rebuilds a server.
pub const IMAGE: [&str; 2] = ["image_id", "image_name"];

/// The key in `triggers_replace` by which the module marks its gate.
const MODULE_MARKER: &str = "lameduck_gate";

/// The keys in `input` by which a gate that is written by hand names its machine, best first.
const MACHINE_VARIABLES: [&str; 3] = ["LAMEDUCK_SERVER", "LAMEDUCK_INSTANCE", "LAMEDUCK_NAME"];

/// The keys in `input` that say which store a gate asks, best first.
const STORE_VARIABLES: [&str; 3] = ["LAMEDUCK_ADDRESS", "ETCDCTL_ENDPOINTS", "CONSUL_HTTP_ADDR"];

const GROUP_VARIABLE: &str = "LAMEDUCK_GROUP";

/// The key in a provider block's `env` that lifts `max_concurrent`.
const TEARDOWN_VARIABLE: &str = "LAMEDUCK_TEARDOWN";

#[derive(Debug, Default)]
pub struct Attributes {
    scalars: Vec<(&'static str, Value)>,
    pub triggers_replace: Flattened,
    pub input: Flattened,
}

impl Attributes {
    /// The value of one of the attributes listed above, the digest of one in [`RESTARTING`], or null.
    pub fn get(&self, name: &str) -> &Value {
        self.scalars.iter().find(|(own, _)| *own == name).map_or(&Value::Null, |(_, value)| value)
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        self.get(name).as_str()
    }

    /// The machine that a `terraform_data` names, if it is a gate.
    pub fn machine(&self) -> Option<&str> {
        let marked = self.triggers_replace.get(MODULE_MARKER).as_str();
        marked.or_else(|| MACHINE_VARIABLES.iter().find_map(|name| self.input.get(name).as_str()))
    }

    /// The name by which a gate of either form addresses an instance of a cloud.
    pub fn address(&self) -> Option<&str> {
        self.text("name").or_else(|| self.input.get("LAMEDUCK_INSTANCE").as_str())
    }

    /// The group and the name by which a `terraform_data` addresses a member of a fleet.
    pub fn fleet_member(&self) -> Option<(Option<&str>, &str)> {
        Some((self.input.get(GROUP_VARIABLE).as_str(), self.input.get("LAMEDUCK_NAME").as_str()?))
    }

    pub fn store_address(&self) -> Option<&str> {
        STORE_VARIABLES.iter().find_map(|name| self.input.get(name).as_str())
    }

    /// On an `after_unknown`: whether the whole of that attribute is unknown.
    pub fn marks(&self, name: &str) -> bool {
        let digest_of_true = DigestOf(&[]).deserialize(Value::Bool(true)).ok().flatten();
        self.get(name) == true || self.get(name).as_u64() == digest_of_true
    }

    /// On a gate's `after_unknown`: whether its server's id is unknown.
    pub fn marks_server_id(&self) -> bool {
        self.get("server_id") == true || self.triggers_replace.get(MODULE_MARKER) == true
    }

    /// Whether a `terraform_data` has the keys of a gate. Unlike [`Self::machine`], this works on `after_unknown` too.
    pub fn has_gate_keys(&self) -> bool {
        !self.triggers_replace.get(MODULE_MARKER).is_null()
            || MACHINE_VARIABLES.iter().any(|name| !self.input.get(name).is_null())
    }
}

impl<'de> Deserialize<'de> for Attributes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

impl<'de> Visitor<'de> for Attributes {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a resource's attributes")
    }

    fn visit_unit<E: Error>(self) -> Result<Self, E> {
        Ok(self)
    }

    /// `after_unknown` can be a single `true` or `false`.
    fn visit_bool<E: Error>(self, _: bool) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(key) = map.next_key::<String>()? {
            if let Some((name, fields)) = RESTARTING.iter().find(|(name, _)| *name == key) {
                self.scalars.push((name, map.next_value_seed(DigestOf(fields))?.into()));
                continue;
            }
            let scalar = SCALARS.into_iter().chain(IMAGE).find(|name| *name == key);
            match (key.as_str(), scalar) {
                ("triggers_replace", _) => self.triggers_replace = map.next_value()?,
                ("input", _) => self.input = map.next_value()?,
                (_, Some(name)) => self.scalars.push((name, map.next_value_seed(&mut Flattened::default())?)),
                (_, None) => _ = map.next_value::<IgnoredAny>()?,
            }
        }
        self.scalars.retain(|(_, value)| !value.is_null());
        self.scalars.shrink_to_fit();
        Ok(self)
    }
}

/// A value of any shape, without its structure.
#[derive(Debug, Default)]
pub struct Flattened {
    /// Every string in it, at any depth.
    pub strings: Vec<Box<str>>,
    /// The first value of each key that is named above, at any depth.
    entries: Vec<(&'static str, Value)>,
}

impl Flattened {
    fn get(&self, key: &str) -> &Value {
        self.entries.iter().find(|(own, _)| *own == key).map_or(&Value::Null, |(_, value)| value)
    }

    pub fn sets_teardown(&self) -> bool {
        match self.get(TEARDOWN_VARIABLE) {
            Value::Null | Value::Bool(false) => false,
            Value::String(text) => !crate::variables::is_off(text),
            other => *other != 0,
        }
    }
}

impl<'de> Deserialize<'de> for Flattened {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut flattened = Self::default();
        DeserializeSeed::deserialize(&mut flattened, deserializer)?;
        Ok(flattened)
    }
}

/// Adds a value to what has been collected. Gives the value itself if it is a scalar, and otherwise null.
impl<'de> DeserializeSeed<'de> for &mut Flattened {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut Flattened {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("any value")
    }

    fn visit_unit<E: Error>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E: Error>(self, value: bool) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_i64<E: Error>(self, value: i64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_u64<E: Error>(self, value: u64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_f64<E: Error>(self, value: f64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_str<E: Error>(self, value: &str) -> Result<Value, E> {
        self.strings.push(value.into());
        Ok(value.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        while items.next_element_seed(&mut *self)?.is_some() {}
        Ok(Value::Null)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Value, A::Error> {
        while let Some(key) = map.next_key::<String>()? {
            let value = map.next_value_seed(&mut *self)?;
            let mut known = MACHINE_VARIABLES.into_iter().chain(STORE_VARIABLES).chain([
                MODULE_MARKER,
                TEARDOWN_VARIABLE,
                GROUP_VARIABLE,
            ]);
            if let Some(key) = known.find(|known| *known == key)
                && !value.is_null()
                && self.get(key).is_null()
            {
                self.entries.push((key, value));
            }
        }
        Ok(Value::Null)
    }
}
