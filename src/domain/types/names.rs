//! Names and ids, each with a type of its own.

use std::{borrow::Borrow, collections::BTreeMap, fmt, sync::Arc};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

pub type Labels = BTreeMap<String, String>;

macro_rules! name {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(Arc<str>);

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl From<&str> for $name {
            fn from(text: &str) -> Self {
                Self(text.into())
            }
        }

        impl Borrow<str> for $name {
            fn borrow(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }
    };
}

name!(ClusterName);
name!(RolloutName);
name!(WaveName);
name!(
    /// What is upgraded inside a cluster, such as `statefulset/shop/cart`.
    TargetName
);
name!(
    /// Made once per store, so that Leases and marks tell two installations apart.
    StoreId
);
name!(AttemptId);

impl TargetName {
    /// It has `*` for a name, and stands for whatever a selector will find.
    pub fn is_selector_placeholder(&self) -> bool {
        self.0.ends_with("/*")
    }

    /// Whether it is the other, or stands for a selector that may find the other.
    pub fn includes(&self, other: &Self) -> bool {
        self.0.split('/').zip(other.0.split('/')).all(|(own, other)| own == other || own == "*")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RunNumber(pub u32);

impl fmt::Display for RunNumber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// One rollout's target in one cluster. It has one current upgrade, whichever run that is of.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct UpgradeId {
    pub rollout: RolloutName,
    pub cluster: ClusterName,
    pub target: TargetName,
}

const MAX_LABEL: usize = 63;

fn is_label_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.')
}

fn has_alphanumeric_ends(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric()) && text.ends_with(|c: char| c.is_ascii_alphanumeric())
}

pub fn is_label_value(text: &str) -> bool {
    text.is_empty() || (text.len() <= MAX_LABEL && text.chars().all(is_label_char) && has_alphanumeric_ends(text))
}

pub fn is_label_key(text: &str) -> bool {
    let (prefix, name) = text.split_once('/').map_or((None, text), |(prefix, name)| (Some(prefix), name));
    prefix.is_none_or(is_object_name) && !name.is_empty() && is_label_value(name)
}

/// A DNS subdomain, which is what Kubernetes asks of most names.
pub fn is_object_name(text: &str) -> bool {
    let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    text.len() <= 253 && text.split('.').all(|part| has_alphanumeric_ends(part) && part.chars().all(allowed))
}

/// Makes a label value of any text. Long texts end in a hash, so that they stay distinct.
pub fn to_label_value(text: &str) -> String {
    if is_label_value(text) {
        return text.to_owned();
    }
    let words: Vec<_> = text.split(|c| !is_label_char(c)).filter(|word| !word.is_empty()).collect();
    let joined = words.join("-");
    let trim = |text: &str| text.trim_matches(|c: char| !c.is_ascii_alphanumeric()).to_owned();
    let safe = trim(&joined);
    if safe.is_empty() {
        short_hash(text)
    } else if safe.len() > MAX_LABEL {
        // The end is what tells ARNs apart.
        format!("{}-{}", trim(&safe[safe.len() - (MAX_LABEL - 9)..]), short_hash(text))
    } else {
        safe
    }
}

/// Whether a URL's host is this machine.
pub fn is_loopback_host(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost")
        || host.trim_matches(['[', ']']).parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback())
}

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn context_names_become_label_values() {
        assert_eq!(to_label_value("arn:aws:eks:eu-west-1:123:cluster/shop"), "arn-aws-eks-eu-west-1-123-cluster-shop");
        assert_eq!(to_label_value("default/api-x:6443/kube:admin"), "default-api-x-6443-kube-admin");
        assert_eq!(to_label_value("gke_shop_eu_main"), "gke_shop_eu_main");
        assert!(is_label_value(&to_label_value("日本")));
    }

    #[test]
    fn long_names_stay_distinct() {
        let [a, b] = ["a", "b"].map(|start| to_label_value(&format!("{start}:{}", "x".repeat(80))));
        assert_ne!(a, b);
        assert!(is_label_value(&a) && is_label_value(&b));
    }

    #[test]
    fn object_names_cannot_leave_their_path() {
        for name in ["", "..", "a/b", "a?watch=1", "A", "a-"] {
            assert!(!is_object_name(name), "{name}");
        }
        assert!(is_object_name("calico-node.v2"));
    }
}
