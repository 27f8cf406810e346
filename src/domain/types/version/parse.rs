//! Parses the text of a version, so that two versions can be ordered.

use std::{cmp::Ordering, sync::LazyLock};

use regex::Regex;

/// Words that mark a version as coming before its release.
pub const PRE_RELEASES: [&str; 10] = ["alpha", "beta", "rc", "pre", "preview", "dev", "snapshot", "nightly", "ec", "m"];
/// Words in a suffix that describe a build, and are not variants.
const BUILD_WORDS: [&str; 9] = ["build", "patch", "fix", "hotfix", "final", "ga", "release", "rev", "dirty"];
/// The word after any of these words is a commit hash, whatever it looks like.
const HASH_PREFIXES: [&str; 4] = ["eks", "git", "sha", "commit"];

/// The only variants in a tag without a version number. Any other word there may be a branch or a channel.
const BASE_IMAGES: [&str; 14] = [
    "alpine",
    "bookworm",
    "bullseye",
    "debian",
    "debug",
    "distroless",
    "fips",
    "jammy",
    "musl",
    "noble",
    "slim",
    "trixie",
    "ubi",
    "ubuntu",
];

/// Git abbreviates a commit to seven characters, which are sometimes all digits.
const HASH_LENGTH: usize = 7;

/// A version, split into its numbers and its suffix.
pub struct ParsedVersion {
    pub numbers: [u64; 4],
    pub(super) pre_release: bool,
    suffix: Vec<SuffixToken>,
}

/// One piece of the text after a version's numbers.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum SuffixToken {
    Number(u64),
    Word(String),
    Hash(String),
}

impl ParsedVersion {
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.split('@').next()?;
        let text = text.strip_prefix(['v', 'V']).unwrap_or(text);
        let mut end = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
        // A hash after a dot may start with digits.
        if let Some(dot) = text[..end].rfind('.')
            && words(&text[dot..]).next().is_some_and(is_mixed_hash)
        {
            end = dot;
        }
        let (core, rest) = text.split_at(end);
        let looks_like_hash = text.len() >= HASH_LENGTH && text.chars().all(|c| c.is_ascii_hexdigit());
        if looks_like_hash || (!core.contains('.') && core.len() >= HASH_LENGTH) {
            return None;
        }
        let mut numbers = [0; 4];
        for (index, part) in core.trim_end_matches('.').split('.').enumerate() {
            *numbers.get_mut(index)? = part.parse().ok()?;
        }
        let suffix = tokens(rest);
        let first_word = suffix.iter().find(|token| **token != SuffixToken::Number(0));
        let pre_release = !rest.starts_with('+')
            && matches!(first_word, Some(SuffixToken::Word(word)) if PRE_RELEASES.contains(&word.as_str()));
        let delimited = rest.is_empty() || rest.starts_with(['-', '+', '_', '.']);
        (delimited || pre_release || core.contains('.')).then_some(Self { numbers, pre_release, suffix })
    }

    pub fn order(&self, other: &Self) -> Option<Ordering> {
        let release = self.numbers.cmp(&other.numbers).then(other.pre_release.cmp(&self.pre_release));
        if release.is_ne() || self.suffix == other.suffix {
            return Some(release);
        }
        let own = &self.suffix[..];
        let other = &other.suffix[..];
        let common = own.iter().zip(other).take_while(|(a, b)| a == b).count();
        let is_alike = |pair| match pair {
            (&SuffixToken::Number(_), &SuffixToken::Number(_)) | (&SuffixToken::Hash(_), &SuffixToken::Hash(_)) => true,
            (a, b) => a == b,
        };
        match (&own[common..], &other[common..]) {
            ([SuffixToken::Hash(_), ..], _) | (_, [SuffixToken::Hash(_), ..]) => None,
            // `git describe` adds a count of commits and a hash to the last tag.
            ([], [SuffixToken::Number(_), SuffixToken::Hash(_)]) => Some(Ordering::Less),
            ([SuffixToken::Number(_), SuffixToken::Hash(_)], []) => Some(Ordering::Greater),
            (own, other) if self.pre_release => Some(own.cmp(other)),
            // Builds are ordered by their numbers, if the words around them are the same.
            (own, other) => (own.len() == other.len() && own.iter().zip(other).all(is_alike)).then(|| own.cmp(other)),
        }
    }

    pub fn variants(&self) -> Vec<String> {
        variants_among(&self.suffix)
    }
}

fn variants_among(tokens: &[SuffixToken]) -> Vec<String> {
    let is_known = |word: &str| {
        [&PRE_RELEASES[..], &BUILD_WORDS, &HASH_PREFIXES].iter().any(|known_words| known_words.contains(&word))
    };
    let variant = |token: &SuffixToken| match token {
        SuffixToken::Word(word) if word.len() > 1 && !is_known(word) => Some(word.clone()),
        _ => None,
    };
    tokens.iter().filter_map(variant).collect()
}

/// The variants in the name in front of a version, such as `distroless-`.
pub fn variants_in_name(name: &str) -> Vec<String> {
    variants_among(&tokens(name))
}

/// The variants of a tag without a version number: the words after its date, or else the names of base images.
pub fn variants_in_other_tag(tag: &str) -> Vec<String> {
    if let Some((name, _)) = find_date(tag) {
        return variants_among(&tokens(&tag[name.len()..]));
    }
    variants_in_name(tag).into_iter().filter(|word| BASE_IMAGES.contains(&word.as_str())).collect()
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty())
}

/// Whether the word is a commit hash with at least one letter. The `g` that `git describe` puts in front counts.
fn is_mixed_hash(word: &str) -> bool {
    let hash = word.strip_prefix('g').unwrap_or(word);
    hash.len() >= HASH_LENGTH - 1 && hash.chars().all(|c| c.is_ascii_hexdigit()) && word.parse::<u128>().is_err()
}

fn tokens(text: &str) -> Vec<SuffixToken> {
    let mut tokens = Vec::new();
    for word in words(&text.to_ascii_lowercase()) {
        let is_hash = match tokens.last() {
            Some(SuffixToken::Word(before)) if HASH_PREFIXES.contains(&before.as_str()) => true,
            // After these words a run of digits is a build number, as in `gke.1234000`.
            Some(SuffixToken::Word(before)) if ["gke", "build"].contains(&before.as_str()) => is_mixed_hash(word),
            _ if word.parse::<u64>().is_ok() => [7, 8].contains(&word.len()) && find_date(word).is_none(),
            _ => is_mixed_hash(word),
        };
        if is_hash {
            tokens.push(SuffixToken::Hash(word.to_owned()));
            continue;
        }
        for chunk in word.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit()) {
            let chunk = String::from_utf8_lossy(chunk).into_owned();
            tokens.push(chunk.parse().map_or(SuffixToken::Word(chunk), SuffixToken::Number));
        }
    }
    tokens
}

/// Finds a date in a tag. Returns the prefix before the date, which has no digit, and the digits of the date and of any
/// time after it.
fn find_date(text: &str) -> Option<(&str, String)> {
    static DATE: LazyLock<Regex> = LazyLock::new(|| {
        let day = r"20\d\d[-.]?(?:0[1-9]|1[0-2])[-.]?(?:0[1-9]|[12]\d|3[01])";
        let time = r"[Tt_.-]?[0-2]\d[-.]?[0-5]\d(?:[-.]?[0-5]\d)?";
        Regex::new(&format!(r"(?-u)^([A-Za-z._-]*)({day}(?:{time})?)(?:$|[Zz._+@-])"))
            .expect("the pattern is a constant")
    });
    let (_, [name, date]) = DATE.captures(text)?.extract();
    Some((name, date.chars().filter(char::is_ascii_digit).collect()))
}

/// Orders tags such as `RELEASE.2026-06-01T10-00-00Z` and `main-20260601-fe12ab3` by date. `None` unless the prefixes
/// are equal and the dates differ.
pub fn date_order(own: &str, other: &str) -> Option<Ordering> {
    let (prefix, digits) = find_date(own)?;
    let (other_prefix, other_digits) = find_date(other)?;
    let length = digits.len().min(other_digits.len());
    let order = digits[..length].cmp(&other_digits[..length]);
    (order.is_ne() && prefix == other_prefix).then_some(order)
}
