//! The header `WWW-Authenticate`, with which a registry says how to sign in.

use std::sync::LazyLock;

use regex::Regex;
use reqwest::header::{HeaderMap, WWW_AUTHENTICATE};

/// A way to sign in that a registry offers.
#[derive(Debug, PartialEq, Eq)]
pub enum Challenge {
    Basic,
    /// `realm` is the URL of the token service.
    Bearer {
        realm: String,
        service: Option<String>,
        scope: Option<String>,
    },
}

/// A scheme of the header, with the names and values of its parameters. The scheme and the names are in lower case.
type OfferedScheme = (String, Vec<(String, String)>);

impl Challenge {
    /// The best of the challenges that fleetup can answer. A token is better, because it is limited to one repository.
    pub fn from_headers(headers: &HeaderMap) -> Option<Self> {
        let values = headers.get_all(WWW_AUTHENTICATE).iter().filter_map(|value| value.to_str().ok());
        let offered: Vec<_> = values.flat_map(parse).collect();
        for (scheme, parameters) in &offered {
            let get = |name: &str| parameters.iter().find(|(key, _)| key == name).map(|(_, value)| value.clone());
            if scheme == "bearer"
                && let Some(realm) = get("realm")
            {
                return Some(Self::Bearer { realm, service: get("service"), scope: get("scope") });
            }
        }
        offered.iter().any(|(scheme, _)| scheme == "basic").then_some(Self::Basic)
    }
}

/// One header may list several schemes. A word with a value is a parameter, and any other word begins a scheme.
fn parse(header: &str) -> Vec<OfferedScheme> {
    static WORD: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"([A-Za-z0-9_-]+)(?: *= *(?:"((?:[^"\\]|\\.)*)"|([^, ]*)))?"#).expect("the pattern is a constant")
    });
    let mut schemes: Vec<OfferedScheme> = Vec::new();
    for word in WORD.captures_iter(header) {
        let name = word[1].to_ascii_lowercase();
        let Some(value) = word.get(2).or(word.get(3)) else {
            schemes.push((name, Vec::new()));
            continue;
        };
        if let Some((_, parameters)) = schemes.last_mut() {
            parameters.push((name, unescape(value.as_str())));
        }
    }
    schemes
}

fn unescape(value: &str) -> String {
    let mut text = String::new();
    let mut chars = value.chars();
    while let Some(c) = chars.next() {
        text.extend(if c == '\\' { chars.next() } else { Some(c) });
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    fn challenge(values: &[&str]) -> Option<Challenge> {
        Challenge::from_headers(&values.iter().map(|value| (WWW_AUTHENTICATE, value.parse().unwrap())).collect())
    }

    #[test]
    fn values_may_hold_commas_and_quotes_or_be_unquoted() {
        let header = r#"bearer Realm="https://auth.test/token?a=1", service=hub,scope="repository:\"a\":pull,push""#;
        let expected = Challenge::Bearer {
            realm: "https://auth.test/token?a=1".into(),
            service: Some("hub".into()),
            scope: Some(r#"repository:"a":pull,push"#.into()),
        };
        assert_eq!(challenge(&[header]), Some(expected));
    }

    #[test]
    fn a_token_is_preferred_however_the_schemes_are_listed() {
        let bearer = || Some(Challenge::Bearer { realm: "/token".into(), service: None, scope: None });
        assert_eq!(challenge(&[r#"Basic realm="x", Bearer realm="/token""#]), bearer());
        assert_eq!(challenge(&[r#"Basic realm="x""#, r#"Bearer realm="/token""#]), bearer());
        assert_eq!(challenge(&[r#"Basic realm="Bearer realm=x""#]), Some(Challenge::Basic));
    }

    #[test]
    fn other_schemes_and_broken_headers_give_no_challenge() {
        for values in [&["Negotiate"][..], &["Bearer"], &["realm=\""], &[""], &[]] {
            assert_eq!(challenge(values), None);
        }
    }
}
