//! The path to one field of an object.

use serde_json::{Value, json};

use crate::domain::types::names::short_list;

pub struct FieldPath(Vec<PathSegment>);

enum PathSegment {
    Key(String),
    Index(usize),
}

impl FieldPath {
    pub fn parse(text: &str) -> Result<Self, String> {
        let mistake = || format!("{text:?} is not a path to a field; write it as in spec.sources[0].targetRevision");
        let mut parts = Vec::new();
        for step in text.trim_start_matches('.').split('.') {
            let mut pieces = step.split('[');
            parts.push(PathSegment::Key(
                pieces.next().filter(|key| !key.is_empty() && !key.contains([']', ' '])).ok_or_else(mistake)?.into(),
            ));
            for index in pieces {
                parts.push(PathSegment::Index(
                    index.strip_suffix(']').and_then(|index| index.parse().ok()).ok_or_else(mistake)?,
                ));
            }
        }
        match parts.first() {
            Some(PathSegment::Key(key)) if key == "status" || key == "metadata" => {
                Err(format!("a version is not set in the {key}; name a field of the spec"))
            }
            _ => Ok(Self(parts)),
        }
    }

    /// The error says what there is instead. A field that is missing is likelier a slip than one to add.
    pub fn read<'a>(&self, object: &'a Value) -> Result<&'a str, String> {
        let found = self.0.iter().try_fold(object, |node, part| match part {
            PathSegment::Key(key) => node.get(key).ok_or_else(|| {
                format!("there is no {key}, but: {}", short_list(node.as_object().into_iter().flat_map(|it| it.keys())))
            }),
            PathSegment::Index(index) => node.get(index).ok_or_else(|| format!("there is no item {index}")),
        })?;
        found.as_str().ok_or_else(|| "it is not a string".into())
    }

    /// A merge patch replaces a list whole, so the rest of one comes from `object`.
    pub fn patch(&self, object: &Value, value: &str) -> Value {
        build(&self.0, object, value, false)
    }

    /// In the notation of `managedFields`, as far as that follows keys.
    pub fn managed_path(&self) -> Vec<String> {
        self.0
            .iter()
            .map_while(|part| if let PathSegment::Key(key) = part { Some(format!("f:{key}")) } else { None })
            .collect()
    }
}

fn build(parts: &[PathSegment], node: &Value, value: &str, is_in_list: bool) -> Value {
    let mut built = if is_in_list || node.is_array() { node.clone() } else { json!({}) };
    match parts.split_first() {
        None => return value.into(),
        Some((PathSegment::Key(key), rest)) => {
            built.as_object_mut().map(|fields| fields.insert(key.clone(), build(rest, &node[key], value, is_in_list)));
        }
        Some((PathSegment::Index(index), rest)) => {
            built.get_mut(index).into_iter().for_each(|item| *item = build(rest, &node[index], value, true))
        }
    }
    built
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_patch_has_only_the_field_but_keeps_the_rest_of_a_list() {
        let object = json!({"spec": {"other": 1, "sources": [{"chart": "a", "at": "1"}, {"chart": "b", "at": "1"}]}});
        let patch = FieldPath::parse("spec.sources[1].at").unwrap().patch(&object, "2");
        assert_eq!(patch, json!({"spec": {"sources": [{"chart": "a", "at": "1"}, {"chart": "b", "at": "2"}]}}));
        assert!(["", "spec..a", "spec.a[x]", "status.version"].iter().all(|path| FieldPath::parse(path).is_err()));
    }
}
