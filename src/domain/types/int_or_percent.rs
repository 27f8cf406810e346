//! A count, or a percentage of a total.

use std::{fmt, num::ParseIntError, str::FromStr};

/// A count such as `3` or a percentage such as `25%`, like `maxUnavailable` in Kubernetes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum IntOrPercent {
    Count(usize),
    Percent(usize),
}

impl IntOrPercent {
    /// The count for this total. Percentages round down.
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

/// Why a text is not an [`IntOrPercent`].
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum IntOrPercentError {
    #[error("{text:?} is not a count or a percentage; write a whole number such as 3, or 25%")]
    NotANumber { text: String, source: ParseIntError },
    #[error("{percent}% is more than 100%; write a percentage up to 100%, or a whole number such as 3")]
    PercentTooLarge { percent: usize },
}

impl FromStr for IntOrPercent {
    type Err = IntOrPercentError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let not_a_number = |source| IntOrPercentError::NotANumber { text: text.to_owned(), source };
        let Some(digits) = text.trim().strip_suffix('%') else {
            return text.trim().parse().map(Self::Count).map_err(not_a_number);
        };
        let percent = digits.trim().parse().map_err(not_a_number)?;
        if percent > 100 {
            return Err(IntOrPercentError::PercentTooLarge { percent });
        }
        Ok(Self::Percent(percent))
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
