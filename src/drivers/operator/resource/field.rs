//! The setting `field`: the path to the field that holds an object's version.

use serde_json::{Value, json};

use crate::domain::types::names::short_list;

/// Why a field path is invalid, or leads to no string in an object.
#[derive(Debug, thiserror::Error)]
pub enum VersionFieldError {
    #[error("{path:?} is not a path to a field; write it as in spec.sources[0].targetRevision")]
    Syntax { path: String },
    #[error("a version is not set in the {root}; name a field of the spec")]
    OutsideSpec { root: String },
    #[error("there is no {key}; the keys at that level are: {existing}")]
    MissingKey { key: String, existing: String },
    #[error("there is no item {index}")]
    MissingItem { index: usize },
    #[error("the value is not a string")]
    NotAString,
}

/// A parsed path such as `spec.sources[0].targetRevision`.
pub struct VersionField(Vec<PathSegment>);

enum PathSegment {
    Key(String),
    Index(usize),
}

impl VersionField {
    pub fn parse(text: &str) -> Result<Self, VersionFieldError> {
        let syntax_error = || VersionFieldError::Syntax { path: text.to_owned() };
        let mut segments = Vec::new();
        for key_with_indexes in text.trim_start_matches('.').split('.') {
            let mut pieces = key_with_indexes.split('[');
            let key =
                pieces.next().filter(|key| !key.is_empty() && !key.contains([']', ' '])).ok_or_else(syntax_error)?;
            segments.push(PathSegment::Key(key.into()));
            for piece in pieces {
                let index = piece.strip_suffix(']').and_then(|index| index.parse().ok()).ok_or_else(syntax_error)?;
                segments.push(PathSegment::Index(index));
            }
        }
        match segments.first() {
            Some(PathSegment::Key(root)) if root == "status" || root == "metadata" => {
                Err(VersionFieldError::OutsideSpec { root: root.clone() })
            }
            _ => Ok(Self(segments)),
        }
    }

    /// The field's value. A missing field is an error, because it is more likely a typo than a field to add.
    pub fn read<'a>(&self, object: &'a Value) -> Result<&'a str, VersionFieldError> {
        let mut node = object;
        for segment in &self.0 {
            node = match segment {
                PathSegment::Key(key) => node.get(key).ok_or_else(|| VersionFieldError::MissingKey {
                    key: key.clone(),
                    existing: short_list(node.as_object().into_iter().flat_map(|fields| fields.keys())),
                })?,
                PathSegment::Index(index) => node.get(index).ok_or(VersionFieldError::MissingItem { index: *index })?,
            };
        }
        node.as_str().ok_or(VersionFieldError::NotAString)
    }

    /// The merge patch that sets the field.
    /// Such a patch replaces a whole list, so the rest of a list comes from `object`.
    pub fn merge_patch(&self, object: &Value, value: &str) -> Value {
        build_patch(&self.0, object, value, false)
    }

    /// The path in the notation of `managedFields`, up to the first list index.
    pub fn managed_fields_path(&self) -> Vec<String> {
        self.0
            .iter()
            .map_while(|segment| match segment {
                PathSegment::Key(key) => Some(format!("f:{key}")),
                PathSegment::Index(_) => None,
            })
            .collect()
    }
}

fn build_patch(segments: &[PathSegment], node: &Value, value: &str, is_in_list: bool) -> Value {
    let Some((segment, rest)) = segments.split_first() else { return value.into() };
    let mut patch = if is_in_list || node.is_array() { node.clone() } else { json!({}) };
    match segment {
        PathSegment::Key(key) => {
            if let Some(fields) = patch.as_object_mut() {
                fields.insert(key.clone(), build_patch(rest, &node[key], value, is_in_list));
            }
        }
        PathSegment::Index(index) => {
            if let Some(item) = patch.get_mut(index) {
                *item = build_patch(rest, &node[index], value, true);
            }
        }
    }
    patch
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_patch_has_only_the_field_but_keeps_the_rest_of_a_list() {
        let object = json!({"spec": {"other": 1, "sources": [{"chart": "a", "at": "1"}, {"chart": "b", "at": "1"}]}});
        let patch = VersionField::parse("spec.sources[1].at").unwrap().merge_patch(&object, "2");
        assert_eq!(patch, json!({"spec": {"sources": [{"chart": "a", "at": "1"}, {"chart": "b", "at": "2"}]}}));
        assert!(["", "spec..a", "spec.a[x]", "status.version"].iter().all(|path| VersionField::parse(path).is_err()));
    }
}
