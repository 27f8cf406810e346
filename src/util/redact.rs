//! Keeps credentials out of the text that fleetup quotes from servers and programs.

use std::{borrow::Cow, sync::LazyLock};

use regex::Regex;

const HIDDEN: &str = "[hidden]";

/// Hiding a shorter secret would garble the text, and the hidden places would give the secret away.
pub const MIN_SECRET_LENGTH: usize = 8;

/// Hides text that has the shape of a credential: a URL's password, a bearer token, a JWT.
pub fn scrub(text: &str) -> Cow<'_, str> {
    static SHAPES: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(
            r"(?-u:(://)[!-.0-9;-?A-~]*:[!-.0-~]*(@)|((?i:bearer) )[\w.~+/=-]{16,}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)",
        )
        .expect("the pattern is a constant")
    });
    SHAPES.replace_all(text, format!("${{1}}${{3}}{HIDDEN}${{2}}"))
}

/// Hides these secrets, however short, in their order. It also hides an object that an API server quotes as an invalid
/// value, since that may be a Secret.
pub fn hide_exactly(text: &str, secrets: &[String]) -> String {
    static QUOTED_OBJECT: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"(Invalid value: )"(?:\{|map\[)(?:\\.|[^"\\])*"?"#).expect("the pattern is a constant")
    });
    let mut text = QUOTED_OBJECT.replace_all(text, format!("${{1}}{HIDDEN}")).into_owned();
    for secret in secrets.iter().filter(|secret| !secret.is_empty() && !HIDDEN.contains(secret.as_str())) {
        text = text.replace(secret, HIDDEN);
    }
    text
}

/// Hides these secrets, and everything that [`scrub`] hides.
pub fn hide_secrets<'a>(text: &str, secrets: impl IntoIterator<Item = &'a str>) -> String {
    let secrets = secrets.into_iter().filter(|secret| secret.len() >= MIN_SECRET_LENGTH);
    scrub(&secrets.fold(text.to_owned(), |text, secret| text.replace(secret, HIDDEN))).into_owned()
}

/// The credentials in a kubeconfig, or in what an exec plugin prints.
pub fn secrets_in(value: &serde_json::Value) -> Vec<&str> {
    let is_secret = |key: &str| {
        let key = key.to_lowercase();
        key == "value" || ["token", "password", "secret", "keydata", "key-data"].iter().any(|end| key.ends_with(end))
    };
    let fields = value.as_object().into_iter().flatten();
    let own = fields.clone().filter(|(key, _)| is_secret(key)).filter_map(|(_, field)| field.as_str());
    let parts = fields.map(|(_, field)| field).chain(value.as_array().into_iter().flatten());
    own.chain(parts.flat_map(secrets_in)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_are_hidden_and_other_text_is_kept() {
        assert_eq!(scrub("proxy socks5://me:p@ss@host:1080/ is down"), "proxy socks5://[hidden]@host:1080/ is down");
        assert_eq!(scrub("sent Bearer abcdefghijklmnop."), "sent Bearer [hidden]");
        assert_eq!(scrub("got eyJhbGciOiJub25l.eyJzdWIiOiJ4In0.c2ln, no"), "got [hidden], no");
        for plain in ["https://host:6443/a@b", "a valid bearer token", "docker://shop:5000/cart@sha256:ab"] {
            assert_eq!(scrub(plain), plain);
        }
        let error = r#"patch: Invalid value: "{\"data\":{\"key\":\"abc\"}}": bad; Invalid value: "7": no"#;
        assert_eq!(hide_exactly(error, &[]), r#"patch: Invalid value: [hidden]: bad; Invalid value: "7": no"#);
        let config = serde_json::json!({"users": [{"name": "somebody", "user": {"token": "0123456789"}}]});
        assert_eq!(hide_secrets("somebody has 0123456789", secrets_in(&config)), "somebody has [hidden]");
    }
}
