//! The syntax of label keys, label values, object names and host names.

use super::short_hash;

const MAX_LABEL_LENGTH: usize = 63;

fn is_label_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.')
}

fn has_alphanumeric_ends(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric()) && text.ends_with(|c: char| c.is_ascii_alphanumeric())
}

pub fn is_label_value(text: &str) -> bool {
    text.is_empty()
        || (text.len() <= MAX_LABEL_LENGTH && text.chars().all(is_label_char) && has_alphanumeric_ends(text))
}

pub fn is_label_key(text: &str) -> bool {
    let (prefix, name) = text.split_once('/').map_or((None, text), |(prefix, name)| (Some(prefix), name));
    prefix.is_none_or(is_object_name) && !name.is_empty() && is_label_value(name)
}

/// Whether the text is a DNS subdomain, which Kubernetes requires of most object names.
pub fn is_object_name(text: &str) -> bool {
    let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    text.len() <= 253 && text.split('.').all(|part| has_alphanumeric_ends(part) && part.chars().all(allowed))
}

/// Turns any text into a valid label value. A long text is cut and gets a hash, so that long texts stay distinct.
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
    } else if safe.len() > MAX_LABEL_LENGTH {
        // Keep the end of the text, because ARNs differ at their end.
        format!("{}-{}", trim(&safe[safe.len() - (MAX_LABEL_LENGTH - 9)..]), short_hash(text))
    } else {
        safe
    }
}

/// Whether a URL's host is this machine.
pub fn is_loopback_host(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost")
        || host.trim_matches(['[', ']']).parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback())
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
    fn object_names_cannot_escape_their_url_path() {
        for name in ["", "..", "a/b", "a?watch=1", "A", "a-"] {
            assert!(!is_object_name(name), "{name}");
        }
        assert!(is_object_name("calico-node.v2"));
    }
}
