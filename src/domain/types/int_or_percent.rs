//! A count of clusters, or a share of them.

use std::{fmt, str::FromStr};

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum IntOrPercent {
    Count(usize),
    Percent(usize),
}

impl IntOrPercent {
    /// Percentages round down.
    pub fn resolve(self, total: usize) -> usize {
        match self {
            Self::Count(count) => count,
            Self::Percent(percent) => total * percent / 100,
        }
    }
}

impl fmt::Display for IntOrPercent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Count(count) => write!(f, "{count}"),
            Self::Percent(percent) => write!(f, "{percent}%"),
        }
    }
}

impl FromStr for IntOrPercent {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let quota = match text.trim().strip_suffix('%') {
            Some(percent) => percent.trim().parse().ok().filter(|percent| *percent <= 100).map(Self::Percent),
            None => text.trim().parse().ok().map(Self::Count),
        };
        quota.ok_or_else(|| format!("{text:?} is not a count or a percentage; write a whole number such as 3, or 25%"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentages_round_down() {
        assert_eq!("25%".parse::<IntOrPercent>().unwrap().resolve(7), 1);
        assert_eq!("3".parse::<IntOrPercent>().unwrap().resolve(1), 3);
        for text in ["2.6", "-1", "101%", "many"] {
            assert!(text.parse::<IntOrPercent>().is_err(), "{text}");
        }
    }
}
