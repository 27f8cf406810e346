//! The three kinds of patch.

use serde_json::Value;

pub fn apply(content_type: &str, object: &mut Value, patch: Value) -> Result<(), String> {
    match content_type {
        "application/merge-patch+json" => json_patch::merge(object, &patch),
        "application/strategic-merge-patch+json" => strategic(object, patch, None),
        "application/json-patch+json" => {
            let operations: json_patch::Patch = serde_json::from_value(patch).map_err(|error| error.to_string())?;
            json_patch::patch(object, &operations).map_err(|error| error.to_string())?;
        }
        other => return Err(format!("the simulator does not take patches of type {other:?}")),
    }
    Ok(())
}

/// The field by which a list's items are matched. Other lists are replaced.
fn merge_key(list: &str) -> Option<&'static str> {
    match list {
        "containers" | "initContainers" | "env" | "volumes" => Some("name"),
        "conditions" => Some("type"),
        _ => None,
    }
}

fn strategic(target: &mut Value, patch: Value, key: Option<&str>) {
    match (target, patch, key) {
        (Value::Object(fields), Value::Object(changes), _) => {
            // Directives such as `$setElementOrder` are passed over.
            for (name, change) in changes.into_iter().filter(|(name, _)| !name.starts_with('$')) {
                if change.is_null() {
                    fields.remove(&name);
                } else {
                    let key = merge_key(&name);
                    strategic(fields.entry(name).or_insert(Value::Null), change, key);
                }
            }
        }
        (Value::Array(items), Value::Array(changes), Some(key)) => {
            for change in changes {
                match items.iter_mut().find(|item| item[key] == change[key]) {
                    Some(item) => strategic(item, change, None),
                    None => items.push(change),
                }
            }
        }
        (target, patch @ Value::Object(_), _) => {
            *target = Value::Object(serde_json::Map::new());
            strategic(target, patch, None);
        }
        (target, patch, _) => *target = patch,
    }
}
