//! A wave's `approval`, which is written as a boolean or as a map.

use std::{borrow::Cow, fmt, num::NonZeroU32};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{
    Deserialize, Deserializer,
    de::{self, MapAccess, Visitor, value::MapAccessDeserializer},
};

use crate::{domain::run::ApproverRule, schema::scalars::not_blank};

/// Whose approvals the wave needs. `None` for `approval: false`.
#[derive(Debug)]
pub struct ApprovalEntry(pub Option<ApproverRule>);

/// The people who have to approve a wave.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(inline)]
struct ApprovalKeys {
    /// How many different people have to approve. Above 1, they have to be signed in.
    count: NonZeroU32,
    /// Only signed-in people in one of these groups can approve. Default: anyone who may steer the rollout.
    #[serde(default, deserialize_with = "not_blank")]
    groups: Option<Vec<String>>,
}

impl<'de> Deserialize<'de> for ApprovalEntry {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ApprovalVisitor)
    }
}

struct ApprovalVisitor;

impl<'de> Visitor<'de> for ApprovalVisitor {
    type Value = ApprovalEntry;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("true, false, or a map such as `{count: 2, groups: [sre]}`")
    }

    fn visit_bool<E: de::Error>(self, is_needed: bool) -> Result<ApprovalEntry, E> {
        Ok(ApprovalEntry(is_needed.then(ApproverRule::default)))
    }

    // A template often puts a boolean in quotes.
    fn visit_str<E: de::Error>(self, text: &str) -> Result<ApprovalEntry, E> {
        match text.to_ascii_lowercase().as_str() {
            "true" | "yes" | "y" | "on" => self.visit_bool(true),
            "false" | "no" | "n" | "off" => self.visit_bool(false),
            _ => Err(E::invalid_value(de::Unexpected::Str(text), &self)),
        }
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<ApprovalEntry, A::Error> {
        let ApprovalKeys { count, groups } = ApprovalKeys::deserialize(MapAccessDeserializer::new(map))?;
        if groups.as_ref().is_some_and(|groups| groups.is_empty() || groups.iter().any(String::is_empty)) {
            return Err(de::Error::custom("`groups` is empty; name a group, or remove the key"));
        }
        Ok(ApprovalEntry(Some(ApproverRule { count: count.get(), groups: groups.unwrap_or_default() })))
    }
}

impl JsonSchema for ApprovalEntry {
    fn schema_name() -> Cow<'static, str> {
        "Approval".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        json_schema!({"anyOf": [{"type": "boolean"}, generator.subschema_for::<ApprovalKeys>()]})
    }
}
