//! Short forms of long texts and lists, for names and messages.

use std::fmt;

use sha2::{Digest, Sha256};

/// The first eight hex digits of the SHA-256 of the text.
pub fn short_hash(text: &str) -> String {
    hex::encode(&Sha256::digest(text)[..4])
}

/// Lists a few names for a message: `a, b, c and 7 more`.
pub fn short_list<T: fmt::Display>(names: impl IntoIterator<Item = T>) -> String {
    let mut names = names.into_iter();
    let shown: Vec<_> = names.by_ref().take(5).map(|name| name.to_string()).collect();
    match names.count() {
        0 if shown.is_empty() => "none".to_owned(),
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
