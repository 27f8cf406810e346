//! A rollout's `after` in the fleet file.

use std::{borrow::Cow, fmt};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{
    Deserialize, Deserializer,
    de::{self, MapAccess, Visitor, value::MapAccessDeserializer},
};

use crate::{
    domain::spec::after::AfterScope,
    schema::scalars::{Parsed, choice, not_blank},
};

choice!(AfterScope, "scope");

/// An item of `after`, which is written as a rollout's name or as a map.
#[derive(Debug)]
pub struct AfterEntry {
    pub rollout: String,
    pub scope: AfterScope,
}

/// A rollout to wait for, and where to wait for it.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(inline)]
struct AfterKeys {
    /// The name of the earlier rollout.
    rollout: String,
    /// With `fleet`, the earlier rollout must pass its last wave. With `cluster`, each cluster waits only until the
    /// earlier rollout is done in that cluster. Default: fleet.
    #[serde(default, deserialize_with = "not_blank")]
    scope: Option<Parsed<AfterScope>>,
}

impl<'de> Deserialize<'de> for AfterEntry {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(AfterVisitor)
    }
}

struct AfterVisitor;

impl<'de> Visitor<'de> for AfterVisitor {
    type Value = AfterEntry;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a rollout's name, or `{rollout: NAME, scope: cluster}`")
    }

    fn visit_str<E: de::Error>(self, name: &str) -> Result<AfterEntry, E> {
        Ok(AfterEntry { rollout: name.to_owned(), scope: AfterScope::Fleet })
    }

    // YAML reads an unquoted name such as `2027` or `1.34` as a number.
    fn visit_u64<E: de::Error>(self, name: u64) -> Result<AfterEntry, E> {
        self.visit_str(&name.to_string())
    }

    fn visit_i64<E: de::Error>(self, name: i64) -> Result<AfterEntry, E> {
        self.visit_str(&name.to_string())
    }

    fn visit_f64<E: de::Error>(self, name: f64) -> Result<AfterEntry, E> {
        self.visit_str(&format!("{name:?}"))
    }

    fn visit_bool<E: de::Error>(self, _: bool) -> Result<AfterEntry, E> {
        Err(E::custom("YAML reads this name as true or false; put the name in quotes"))
    }

    fn visit_unit<E: de::Error>(self) -> Result<AfterEntry, E> {
        Err(E::custom("the item is blank; name a rollout, or remove the item"))
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<AfterEntry, A::Error> {
        let AfterKeys { rollout, scope } = AfterKeys::deserialize(MapAccessDeserializer::new(map))?;
        Ok(AfterEntry { rollout, scope: scope.map(AfterScope::from).unwrap_or_default() })
    }
}

impl JsonSchema for AfterEntry {
    fn schema_name() -> Cow<'static, str> {
        "After".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        json_schema!({"anyOf": [{"type": "string"}, generator.subschema_for::<AfterKeys>()]})
    }
}
