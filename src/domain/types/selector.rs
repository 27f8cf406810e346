//! Kubernetes label selectors, in kubectl's syntax.

use std::{fmt, str::FromStr, sync::LazyLock};

use regex::Regex;
use serde::{Deserialize, Serialize};

use super::names::{Labels, is_label_key, is_label_value};

/// A label selector, which matches if all its requirements match. The default selector matches everything.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Selector(Vec<LabelRequirement>);

/// One of the comma-separated terms of a selector.
#[derive(Clone, Debug, PartialEq, Eq)]
struct LabelRequirement {
    key: String,
    /// With `None`, the requirement tests only whether the key exists.
    values: Option<Vec<String>>,
    negated: bool,
}

const SYNTAX_HINT: &str =
    "write `env=prod`, `env!=dev`, `env in (a, b)`, `env notin (a)`, `env` or `!env`, joined by commas";

/// Why a text is not a [`Selector`].
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum SelectorError {
    #[error("bad selector: cannot read {requirement:?}; {SYNTAX_HINT}")]
    Syntax { requirement: String },
    #[error("bad selector: {key:?} is not a label key; {SYNTAX_HINT}")]
    InvalidKey { key: String },
    #[error("bad selector: {value:?} is not a label value; {SYNTAX_HINT}")]
    InvalidValue { value: String },
}

impl LabelRequirement {
    fn matches(&self, labels: &Labels) -> bool {
        let listed = |value| self.values.as_ref().is_none_or(|values| values.contains(value));
        labels.get(&self.key).is_some_and(listed) != self.negated
    }
}

impl Selector {
    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.iter().all(|requirement| requirement.matches(labels))
    }

    /// The labels, each as `key=value`, that everything which matches must have.
    pub fn required_labels(&self) -> impl Iterator<Item = String> {
        self.0.iter().filter_map(|requirement| match requirement.values.as_deref() {
            Some([value]) if !requirement.negated => Some(format!("{}={value}", requirement.key)),
            _ => None,
        })
    }

    /// Whether the selector could match a cluster that has the `known` labels, and further labels that are unknown.
    pub fn may_match(&self, known: &Labels) -> bool {
        self.0.iter().all(|requirement| !known.contains_key(&requirement.key) || requirement.matches(known))
    }

    /// Whether this selector looks like a damaged `old`: some requirements are missing, or are cut short or mistyped so
    /// that they no longer exclude anything. `clusters` yields the labels of every cluster.
    pub fn is_truncation_of<'a>(&self, old: &Self, clusters: impl Iterator<Item = &'a Labels> + Clone) -> bool {
        let no_longer_narrows = |new: &LabelRequirement| match (&new.values, new.negated) {
            (_, true) => clusters.clone().all(|labels| new.matches(labels)),
            (None, false) => old.0.iter().any(|earlier| earlier.key == new.key && earlier.values.is_some()),
            (Some(_), false) => false,
        };
        let has_lost_requirement = old.0.iter().any(|earlier| !self.0.contains(earlier));
        has_lost_requirement && self.0.iter().all(|new| old.0.contains(new) || no_longer_narrows(new))
    }
}

impl From<Selector> for String {
    fn from(selector: Selector) -> Self {
        selector.to_string()
    }
}

impl TryFrom<String> for Selector {
    type Error = SelectorError;

    fn try_from(text: String) -> Result<Self, SelectorError> {
        if text.is_empty() { Ok(Self::default()) } else { text.parse() }
    }
}

impl FromStr for Selector {
    type Err = SelectorError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        // A comma inside `in (a, b)` does not end a requirement.
        let mut in_list = false;
        let is_outer_comma = |c| {
            in_list = (in_list || c == '(') && c != ')';
            c == ',' && !in_list
        };
        text.split(is_outer_comma).map(|requirement| requirement.trim().parse()).collect::<Result<_, _>>().map(Self)
    }
}

static REQUIREMENT_PATTERN: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(
        r"(?x)^(?: !\s*(?<absent>[^\s=!()]+) | (?<key>[^\s=!()]+)
          (?: \s*(?<op>==?|!=)\s*(?<value>[^\s=!()]*) | \s+(?<set>in|notin)\s*\((?<list>[^()]+)\) )? )$",
    )
    .expect("the pattern is a constant")
});

impl FromStr for LabelRequirement {
    type Err = SelectorError;

    fn from_str(text: &str) -> Result<Self, SelectorError> {
        let found =
            REQUIREMENT_PATTERN.captures(text).ok_or_else(|| SelectorError::Syntax { requirement: text.to_owned() })?;
        let group = |name| found.name(name).map(|group| group.as_str());
        let key = group("key").or(group("absent")).unwrap_or_default();
        if !is_label_key(key) {
            return Err(SelectorError::InvalidKey { key: key.to_owned() });
        }
        let values: Option<Vec<String>> =
            group("value").or(group("list")).map(|list| list.split(',').map(|value| value.trim().to_owned()).collect());
        if let Some(value) = values.iter().flatten().find(|value| !is_label_value(value)) {
            return Err(SelectorError::InvalidValue { value: value.clone() });
        }
        let negated = group("absent").is_some() || group("op") == Some("!=") || group("set") == Some("notin");
        Ok(Self { key: key.to_owned(), values, negated })
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = self.0.iter().map(|LabelRequirement { key, values, negated }| match (values.as_deref(), negated) {
            (None, false) => key.clone(),
            (None, true) => format!("!{key}"),
            (Some([value]), false) => format!("{key}={value}"),
            (Some([value]), true) => format!("{key}!={value}"),
            (Some(values), false) => format!("{key} in ({})", values.join(",")),
            (Some(values), true) => format!("{key} notin ({})", values.join(",")),
        });
        f.write_str(&parts.collect::<Vec<_>>().join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn selectors_match_as_in_kubernetes() {
        let labels = Labels::from([("env".into(), "prod".into()), ("a.io/tier".into(), "1".into())]);
        for (text, expected) in [
            ("env=prod", true),
            ("env == dev", false),
            ("env in (dev, prod), a.io/tier=1", true),
            ("env notin (prod)", false),
            ("zone!=a", true),
            ("zone notin (a,b)", true),
            ("env,!zone", true),
            ("zone", false),
        ] {
            let selector: Selector = text.parse().unwrap();
            assert_eq!(selector.matches(&labels), expected, "{text}");
            assert_eq!(selector.to_string().parse(), Ok(selector));
        }
    }

    #[test]
    fn a_selector_that_is_cut_short_or_excludes_nothing_is_a_truncation() {
        let clusters = ["dev", "staging", "prod"].map(|env| Labels::from([("env".into(), env.into())]));
        for (old, new, is_truncation) in [
            ("env=dev,region=eu", "env=dev", true),
            ("env=dev", "env", true),
            ("env!=prod", "env!=pr", true),
            ("env!=prod", "env!=", true),
            ("env!=prod", "env", true),
            ("env=dev", "env!=dve", true),
            ("!env", "!en", true),
            ("env=dev", "env!=prod", false),
            ("env=dev", "env in (dev, staging, prod)", false),
            ("env=dev", "env=dev,region!=eu", false),
        ] {
            let [old_selector, new_selector] = [old, new].map(|text| text.parse::<Selector>().unwrap());
            assert_eq!(new_selector.is_truncation_of(&old_selector, clusters.iter()), is_truncation, "{old} to {new}");
        }
    }

    #[test]
    fn a_malformed_selector_is_rejected_instead_of_selecting_everything() {
        for text in ["", "env in (a", "env in ()", "env=a b", "env=a,", "env: prod", "=a", "env=pr*d", "!env=a"] {
            assert!(text.parse::<Selector>().is_err(), "{text}");
        }
    }
}
