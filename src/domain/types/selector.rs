//! Kubernetes label selectors, in kubectl's syntax.

use std::{fmt, str::FromStr, sync::LazyLock};

use regex::Regex;
use serde::{Deserialize, Serialize};

use super::names::{Labels, is_label_key, is_label_value};

/// Matches when all its requirements do; the default matches everything.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Selector(Vec<LabelRequirement>);

#[derive(Clone, Debug, PartialEq, Eq)]
struct LabelRequirement {
    key: String,
    /// `None` asks only whether the key is there.
    values: Option<Vec<String>>,
    negated: bool,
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

    /// For a cluster that has these labels, and others that are not known.
    pub fn may_match(&self, known: &Labels) -> bool {
        self.0.iter().all(|requirement| !known.contains_key(&requirement.key) || requirement.matches(known))
    }

    /// Whether it is `old` with some requirements left out, or cut short or mistyped so that they narrow no more.
    /// `clusters` has the labels of every cluster.
    pub fn is_truncation_of<'a>(&self, old: &Self, clusters: impl Iterator<Item = &'a Labels> + Clone) -> bool {
        let narrows_no_more = |new: &LabelRequirement| match (&new.values, new.negated) {
            (_, true) => clusters.clone().all(|labels| new.matches(labels)),
            (None, false) => old.0.iter().any(|it| it.key == new.key && it.values.is_some()),
            (Some(_), false) => false,
        };
        old.0.iter().any(|it| !self.0.contains(it)) && self.0.iter().all(|it| old.0.contains(it) || narrows_no_more(it))
    }
}

impl From<Selector> for String {
    fn from(selector: Selector) -> Self {
        selector.to_string()
    }
}

impl TryFrom<String> for Selector {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if text.is_empty() { Ok(Self::default()) } else { text.parse() }
    }
}

impl FromStr for Selector {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut in_list = false;
        let outer_comma = |c| {
            in_list = (in_list || c == '(') && c != ')';
            c == ',' && !in_list
        };
        text.split(outer_comma).map(|part| part.trim().parse()).collect::<Result<_, _>>().map(Self)
    }
}

static REQUIREMENT: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(
        r"(?x)^(?: !\s*(?<absent>[^\s=!()]+) | (?<key>[^\s=!()]+)
          (?: \s*(?<op>==?|!=)\s*(?<value>[^\s=!()]*) | \s+(?<set>in|notin)\s*\((?<list>[^()]+)\) )? )$",
    )
    .expect("the pattern is a constant")
});

impl FromStr for LabelRequirement {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let bad = |why: String| {
            format!(
                "bad selector: {why}; write `env=prod`, `env!=dev`, `env in (a, b)`, `env notin (a)`, `env` or `!env`, joined by commas"
            )
        };
        let found = REQUIREMENT.captures(text).ok_or_else(|| bad(format!("cannot read {text:?}")))?;
        let group = |name| found.name(name).map(|group| group.as_str());
        let key = group("key").or(group("absent")).unwrap_or_default();
        if !is_label_key(key) {
            return Err(bad(format!("{key:?} is not a label key")));
        }
        let values: Option<Vec<String>> =
            group("value").or(group("list")).map(|list| list.split(',').map(|value| value.trim().to_owned()).collect());
        if let Some(value) = values.iter().flatten().find(|value| !is_label_value(value)) {
            return Err(bad(format!("{value:?} is not a label value")));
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
    fn a_requirement_that_is_cut_short_or_excludes_nothing_is_lost() {
        let clusters = ["dev", "staging", "prod"].map(|env| Labels::from([("env".into(), env.into())]));
        for (old, new, is_lost) in [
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
            let [was, is] = [old, new].map(|text| text.parse::<Selector>().unwrap());
            assert_eq!(is.is_truncation_of(&was, clusters.iter()), is_lost, "{old} to {new}");
        }
    }

    #[test]
    fn a_slip_never_selects_everything() {
        for text in ["", "env in (a", "env in ()", "env=a b", "env=a,", "env: prod", "=a", "env=pr*d", "!env=a"] {
            assert!(text.parse::<Selector>().is_err(), "{text}");
        }
    }
}
