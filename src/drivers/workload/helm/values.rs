//! The `values` files of the driver `helm`, and the text to hide so that no value is stored or shown.

use std::{cmp::Reverse, io};

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::Value;
use tokio::io::AsyncReadExt;

use super::{HelmDriver, manifest};
use crate::{
    domain::types::wait::{Reason, Wait},
    exec::{ProgramFile, Secrets},
    util::redact::MIN_SECRET_LENGTH,
};

const MAX_FILE_BYTES: u64 = 8 << 20;
/// Under a key with one of these words, even a short value is hidden.
const SECRET_KEY_WORDS: [&str; 6] = ["pass", "secret", "token", "key", "credential", "auth"];
const MIN_PASSWORD_LENGTH: usize = 4;

/// Reads the files, so that Helm gets the very content whose values are hidden from its output.
pub async fn read_files(driver: &HelmDriver) -> Result<Vec<ProgramFile>, Wait> {
    let mut files = Vec::new();
    for name in &driver.values {
        let path = driver.folder().join(&**name);
        let mut bytes = Vec::new();
        let read = async {
            tokio::fs::File::open(&path).await?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes).await?;
            if bytes.len() as u64 > MAX_FILE_BYTES {
                return Err(io::Error::other(format!("it is over the limit of {} MiB", MAX_FILE_BYTES >> 20)));
            }
            Ok(())
        };
        if let Err(error) = read.await {
            let message = format!("cannot read the values file {}: {error}", path.display());
            return Err(Wait::new(Reason::Invalid, message));
        }
        files.push(ProgramFile { argument: path.to_string_lossy().into_owned(), content: bytes.into() });
    }
    Ok(files)
}

/// The documents in the files. A file that is not YAML has none, and Helm then reports what is wrong with it.
pub fn parse_files(files: &[ProgramFile]) -> Vec<Value> {
    let parse = |file: &ProgramFile| manifest::parse_documents(&encoding_rs::UTF_8.decode(&file.content).0);
    files.iter().flat_map(|file| parse(file).unwrap_or_default()).collect()
}

/// Every value that may be a secret, in each form in which an error may quote it.
pub fn secrets_in<'a>(documents: impl IntoIterator<Item = &'a Value>) -> Secrets {
    let mut texts = Vec::new();
    for document in documents {
        collect(document, false, &mut texts);
    }
    let mut forms = Vec::new();
    for text in texts {
        // The API server quotes a value, and Helm's log quotes that message again.
        let mut escaped = text.clone();
        for _ in 0..3 {
            let quoted = Value::from(escaped).to_string();
            escaped = quoted[1..quoted.len() - 1].to_owned();
            forms.push(escaped.clone());
        }
        forms.push(STANDARD.encode(&text));
        // Within longer text, as in `user:password`, the value starts at any of three offsets of a base64 group.
        let groups = (0..3).filter_map(|offset| text.as_bytes().get(offset..)).map(|rest| &rest[..rest.len() / 3 * 3]);
        let pieces = text.split(|c: char| !c.is_ascii_graphic() && c != ' ' || "\\\"<>&'".contains(c)).map(str::trim);
        let parts = pieces
            .chain(text.lines().map(str::trim))
            .map(String::from)
            .chain(groups.map(|bytes| STANDARD.encode(bytes)));
        forms.extend(parts.filter(|part| part.len() >= MIN_SECRET_LENGTH));
        forms.push(text);
    }
    // A value that is part of a longer value must not break that one up first.
    forms.sort_by(|a, b| (Reverse(a.len()), a).cmp(&(Reverse(b.len()), b)));
    forms.dedup();
    Secrets(forms)
}

fn collect(value: &Value, is_under_secret_key: bool, texts: &mut Vec<String>) {
    let text = match value {
        Value::String(text) => text.clone(),
        Value::Number(number) => number.to_string(),
        Value::Array(items) => return items.iter().for_each(|item| collect(item, is_under_secret_key, texts)),
        Value::Object(fields) => {
            for (key, field) in fields {
                let key = key.to_lowercase();
                collect(field, is_under_secret_key || SECRET_KEY_WORDS.iter().any(|word| key.contains(word)), texts);
            }
            return;
        }
        Value::Null | Value::Bool(_) => return,
    };
    if text.len() >= if is_under_secret_key { MIN_PASSWORD_LENGTH } else { MIN_SECRET_LENGTH } {
        texts.push(text);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::util::redact::hide_exactly;

    #[test]
    fn long_values_and_short_passwords_are_hidden_in_every_form() {
        let values =
            json!({"db": {"url": "db.test/\"shop\"", "password": "hunter2"}, "pin": {"secret": 4711}, "log": "info"});
        let error = r#"info: db.test/"shop", db.test/\"shop\", hunter2, aHVudGVyMg== and 4711"#;
        assert_eq!(
            hide_exactly(error, &secrets_in([&values]).0),
            "info: [hidden], [hidden], [hidden], [hidden] and [hidden]"
        );
        let secrets = secrets_in([&json!({"password": r"abc\def", "token": "correct-horse"})]).0;
        assert_eq!(hide_exactly(r"abc\\\\def", &secrets), "[hidden]");
        assert_eq!(hide_exactly(&STANDARD.encode("u:correct-horse"), &secrets), "dTpj[hidden]");
    }
}
