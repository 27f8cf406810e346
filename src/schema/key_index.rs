//! Maps between the keys of a YAML document and their positions, so that a diagnostic can show both.

use std::fmt;

use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, SeqAccess, Visitor},
};
use serde_saphyr::Spanned;

/// The tree of a document's keys and list items, each with its position. Any YAML deserializes into it.
#[derive(Default)]
pub(super) struct KeyIndex(Vec<IndexedKey>);

struct IndexedKey {
    /// `.key` for a key, or `[index]` for a list item.
    segment: String,
    /// The line and the column.
    position: (u64, u64),
    children: KeyIndex,
}

impl KeyIndex {
    /// The path of the innermost key that starts at or before `position`, such as `.clusters[2].name`.
    pub fn key_at(&self, position: (u64, u64)) -> Option<String> {
        let key = self.0.iter().filter(|key| key.position <= position).max_by_key(|key| key.position)?;
        Some(format!("{}{}", key.segment, key.children.key_at(position).unwrap_or_default()))
    }

    /// The line of `path`, such as `clusters[2].name`, or of the longest prefix of `path` that the document has.
    pub fn line_of(&self, path: &str) -> Option<u64> {
        // The example splits into `clusters`, `2]` and `name`: each is a segment without its first character.
        let parts = path.split_inclusive(']').flat_map(|part| part.split(['.', '['])).filter(|part| !part.is_empty());
        let mut index = self;
        let mut line = None;
        for part in parts {
            let Some(key) = index.0.iter().find(|key| key.segment[1..] == *part) else { break };
            index = &key.children;
            line = Some(key.position.0);
        }
        line
    }
}

impl<'de> Deserialize<'de> for KeyIndex {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(KeyIndexVisitor)
    }
}

struct KeyIndexVisitor;

/// A scalar has no keys.
macro_rules! visit_scalars {
    ($($method:ident($($kind:ty)?)),*) => {
        $(fn $method<E>(self $(, _: $kind)?) -> Result<KeyIndex, E> {
            Ok(KeyIndex::default())
        })*
    };
}

impl<'de> Visitor<'de> for KeyIndexVisitor {
    type Value = KeyIndex;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    visit_scalars!(
        visit_unit(),
        visit_none(),
        visit_bool(bool),
        visit_i64(i64),
        visit_u64(u64),
        visit_f64(f64),
        visit_str(&str)
    );

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<KeyIndex, A::Error> {
        let mut keys = Vec::new();
        while let Some(item) = items.next_element::<Spanned<KeyIndex>>()? {
            let position = (item.referenced.line(), item.referenced.column());
            keys.push(IndexedKey { segment: format!("[{}]", keys.len()), position, children: item.value });
        }
        Ok(KeyIndex(keys))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<KeyIndex, A::Error> {
        let mut keys = Vec::new();
        while let Some((key, children)) = map.next_entry::<Spanned<String>, KeyIndex>()? {
            keys.push(IndexedKey {
                segment: format!(".{}", key.value),
                position: (key.defined.line(), key.defined.column()),
                children,
            });
        }
        Ok(KeyIndex(keys))
    }
}
