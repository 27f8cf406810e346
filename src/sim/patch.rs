//! Applies JSON patches, merge patches and strategic merge patches.

use serde_json::Value;

/// Why a patch could not be applied.
#[derive(Debug, thiserror::Error)]
pub enum ApplyPatchError {
    #[error("invalid JSON patch: {0}")]
    Parse(#[from] serde_json::Error),
    #[error("cannot apply the JSON patch: {0}")]
    Apply(#[from] json_patch::PatchError),
    #[error("the simulator does not support patches of type {0:?}")]
    UnsupportedType(String),
}

pub fn apply(content_type: &str, object: &mut Value, patch: Value) -> Result<(), ApplyPatchError> {
    match content_type {
        "application/merge-patch+json" => json_patch::merge(object, &patch),
        "application/strategic-merge-patch+json" => strategic_merge(object, patch, None),
        "application/json-patch+json" => {
            let operations: json_patch::Patch = serde_json::from_value(patch)?;
            json_patch::patch(object, &operations)?;
        }
        other => return Err(ApplyPatchError::UnsupportedType(other.to_owned())),
    }
    Ok(())
}

/// Returns the field by which a strategic merge matches a list's items. Other lists are replaced.
fn merge_key(list: &str) -> Option<&'static str> {
    match list {
        "containers" | "initContainers" | "env" | "volumes" => Some("name"),
        "conditions" => Some("type"),
        _ => None,
    }
}

fn strategic_merge(target: &mut Value, patch: Value, key: Option<&str>) {
    match (target, patch, key) {
        (Value::Object(fields), Value::Object(changes), _) => {
            // Directives such as `$setElementOrder` are ignored.
            for (name, change) in changes.into_iter().filter(|(name, _)| !name.starts_with('$')) {
                if change.is_null() {
                    fields.remove(&name);
                } else {
                    let key = merge_key(&name);
                    strategic_merge(fields.entry(name).or_insert(Value::Null), change, key);
                }
            }
        }
        (Value::Array(items), Value::Array(changes), Some(key)) => {
            for change in changes {
                match items.iter_mut().find(|item| item[key] == change[key]) {
                    Some(item) => strategic_merge(item, change, None),
                    None => items.push(change),
                }
            }
        }
        (target, patch @ Value::Object(_), _) => {
            *target = Value::Object(serde_json::Map::new());
            strategic_merge(target, patch, None);
        }
        (target, patch, _) => *target = patch,
    }
}
