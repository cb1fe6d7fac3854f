//! A block's values, from the MessagePack that Terraform sends.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail};
use rmpv::Value as Packed;
use serde_json::{Map, Value};

use super::messages::DynamicValue;

#[derive(Debug, Default, PartialEq)]
pub struct Values {
    /// Attributes that are set. Null ones are left out, at every depth.
    pub known: Map<String, Value>,
    /// Attributes that are not known until apply, or hold something that is not.
    pub unknown: BTreeSet<String>,
}

impl Values {
    /// `None` for a resource that does not exist.
    pub fn decode(value: &DynamicValue) -> Result<Option<Self>> {
        let attributes = match rmpv::decode::read_value(&mut value.msgpack.as_slice())? {
            Packed::Nil => return Ok(None),
            Packed::Map(attributes) => attributes,
            _ => bail!("Terraform sent a block that is not an object"),
        };
        let mut values = Self::default();
        for (name, value) in attributes.iter().filter(|(_, value)| !value.is_nil()) {
            let name = name.as_str().context("Terraform sent a name that is not text")?.to_owned();
            if let Some(value) = known(value) {
                values.known.insert(name, value);
            } else {
                values.unknown.insert(name);
            }
        }
        Ok(Some(values))
    }
}

impl DynamicValue {
    pub fn with_text(self, name: &str, text: Option<&str>) -> Result<Self> {
        self.with(name, text.map_or(Packed::Nil, Packed::from))
    }

    pub fn with_flag(self, name: &str, flag: bool) -> Result<Self> {
        self.with(name, flag.into())
    }

    /// Marks an attribute as known only after the apply.
    pub fn with_unknown(self, name: &str) -> Result<Self> {
        self.with(name, Packed::Ext(0, vec![0]))
    }

    /// Replaces one attribute. A resource that does not exist stays so.
    fn with(mut self, name: &str, value: Packed) -> Result<Self> {
        if let Packed::Map(mut attributes) = rmpv::decode::read_value(&mut self.msgpack.as_slice())? {
            attributes.retain(|(other, _)| other.as_str() != Some(name));
            attributes.push((name.into(), value));
            self.msgpack.clear();
            rmpv::encode::write_value(&mut self.msgpack, &Packed::Map(attributes))?;
        }
        Ok(self)
    }
}

fn known(value: &Packed) -> Option<Value> {
    Some(match value {
        Packed::Nil => Value::Null,
        Packed::Boolean(flag) => (*flag).into(),
        Packed::Integer(number) => number.as_i64()?.into(),
        Packed::F32(_) | Packed::F64(_) => value.as_f64()?.into(),
        Packed::String(text) => text.as_str()?.into(),
        Packed::Array(items) => items.iter().filter(|item| !item.is_nil()).map(known).collect::<Option<_>>()?,
        Packed::Map(entries) => {
            let set = entries.iter().filter(|(_, value)| !value.is_nil());
            set.map(|(key, value)| Some((key.as_str()?, known(value)?))).collect::<Option<_>>()?
        }
        Packed::Ext(..) | Packed::Binary(_) => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn object(entries: Vec<(&str, Packed)>) -> Packed {
        Packed::Map(entries.into_iter().map(|(name, value)| (name.into(), value)).collect())
    }

    #[test]
    fn null_unknown_and_set_are_three_things() {
        let unknown = Packed::Ext(0, vec![0]);
        let block = object(vec![
            ("unset", Packed::Nil),
            ("later", unknown.clone()),
            ("partly", object(vec![("a", 1.into()), ("b", unknown)])),
            ("set", object(vec![("a", "x".into()), ("b", Packed::Nil)])),
        ]);
        let mut value = DynamicValue::default();
        rmpv::encode::write_value(&mut value.msgpack, &block).unwrap();
        let values = Values::decode(&value).unwrap().unwrap();
        assert_eq!(Value::Object(values.known), serde_json::json!({"set": {"a": "x"}}));
        assert_eq!(Vec::from_iter(values.unknown), ["later", "partly"]);
        assert_eq!(Values::decode(&DynamicValue { msgpack: vec![0xc0], json: vec![] }).unwrap(), None);
    }
}
