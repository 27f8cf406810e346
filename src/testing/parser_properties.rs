//! Property tests of the parsers that fleetup implements itself: versions, selectors, durations and image names.

use std::{cmp::Ordering, collections::BTreeMap, time::Duration};

use kube::core::{Expression, SelectorExt};
use proptest::{collection, option, prelude::*};

use crate::{
    domain::types::{
        selector::Selector,
        version::{Stream, Version},
    },
    drivers::common::image,
    schema::scalars::FromText,
};

/// Random text that is close enough to valid input to get past a parser's first character.
const NOISE: &str = "[a-cv0-9.+_/:@=!(), é\\x00-]{0,24}|\\PC{0,12}|[0-9.]{0,40}";

fn version() -> impl Strategy<Value = Version> {
    "v?[12]\\.(9|10)(\\.[01])?(-rc\\.[12]|-alpine|\\+k3s(9|10)|-gke\\.[12]|-eks-a[12])?".prop_map(|text| (*text).into())
}

fn expression() -> impl Strategy<Value = Expression> {
    let key = || "(a\\.io/)?[ab]";
    let values = || collection::btree_set("[xyz]", 1..3);
    prop_oneof![
        (key(), "[xy]?").prop_map(|(key, value)| Expression::Equal(key, value)),
        (key(), "[xy]?").prop_map(|(key, value)| Expression::NotEqual(key, value)),
        (key(), values()).prop_map(|(key, values)| Expression::In(key, values)),
        (key(), values()).prop_map(|(key, values)| Expression::NotIn(key, values)),
        key().prop_map(Expression::Exists),
        key().prop_map(Expression::DoesNotExist),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_two_versions_compare_the_same_from_both_sides(a in NOISE, b in NOISE) {
        let a = Version::from(&*a);
        let b = Version::from(&*b);
        prop_assert_eq!(a.order(&b), b.order(&a).map(Ordering::reverse));
        prop_assert_eq!(a.stream_to(&b), b.stream_to(&a));
        prop_assert!(!a.is_after(&a) && a.is_met_by(&a) && !(a.skips_minor_to(&b) && b.skips_minor_to(&a)));
        prop_assert!(a.with_v_prefix_of(&b).as_str().starts_with(a.with_precision_of(&b).as_str()));
        prop_assert_eq!(<[&str; 2]>::from(a.split_name()).concat(), a.as_str());
    }

    #[test]
    fn the_order_of_versions_is_transitive(a in version(), b in version(), c in version()) {
        prop_assert!(!(a.is_after(&b) && b.is_after(&c)) || a.is_after(&c));
    }

    #[test]
    fn numbers_decide_order_and_stream(a: [u8; 3], b: [u8; 3], same in 0..4usize, suffix in "(-alpine|\\+k3s1|-gke\\.7)?") {
        let b = std::array::from_fn(|index| if index < same { a[index] } else { b[index] });
        let [from, to] = [("", a), ("v", b)].map(|(v, [x, y, z])| Version::from(&*format!("{v}{x}.{y}.{z}{suffix}")));
        let stream = [Stream::X, Stream::Y].into_iter().zip(0..).find(|(_, index)| a[*index] != b[*index]);
        prop_assert_eq!((from.order(&to), from.stream_to(&to)), (Some(a.cmp(&b)), stream.map_or(Stream::Z, |(stream, _)| stream)));
    }

    #[test]
    fn a_selector_matches_the_same_labels_as_the_kube_crate(
        expressions in collection::vec(expression(), 1..4),
        labels in collection::btree_map("(a\\.io/)?[ab]", "[xy]?", 0..4),
    ) {
        let kube_selector = kube::core::Selector::from_iter(expressions);
        let selector: Selector = kube_selector.to_string().parse().unwrap();
        prop_assert_eq!(selector.matches(&labels), kube_selector.matches(&labels));
        prop_assert_eq!(selector.to_string().parse(), Ok(selector));
    }

    #[test]
    fn no_text_parses_as_the_selector_of_everything(text in NOISE) {
        if let Ok(selector) = text.parse::<Selector>() {
            prop_assert_ne!(&selector, &Selector::default());
            let reparsed: Selector = selector.to_string().parse().unwrap();
            prop_assert_eq!(reparsed.matches(&BTreeMap::new()), selector.matches(&BTreeMap::new()));
            prop_assert_eq!(reparsed, selector);
        }
    }

    #[test]
    fn a_duration_is_the_sum_of_its_parts(parts in [0..1000u64, 0..1000, 0..1000, 0..1000], is_uppercase: bool) {
        let [d, h, m, s] = parts;
        let text = format!("{d}d{h}h{m}m{s}s");
        let read = Duration::from_text(&if is_uppercase { text.to_uppercase() } else { text });
        prop_assert_eq!(read, Ok(Duration::from_secs(((d * 24 + h) * 60 + m) * 60 + s)));
    }

    #[test]
    fn no_duration_can_overflow_a_clock(text in "([0-9.]{0,22}(ns|ms|s|m|h|d|w|y|é| )){0,3}") {
        prop_assert!(Duration::from_text(&text).is_ok_and(|duration| duration.as_secs() > 11 * 366 * 86_400).then_some(text).is_none());
    }

    #[test]
    fn an_image_splits_into_the_repository_tag_and_digest_that_it_was_built_from(
        repository in "([a-z.]{1,6}(:[0-9]{1,4})?/)?[a-z]{1,4}(/[a-z_-]{1,4}){0,2}",
        tag in option::of("[a-zA-Z0-9_][a-z0-9._-]{0,8}"),
        digest in option::of("sha256:[0-9a-f]{8}"),
    ) {
        let part = |separator, part: &Option<String>| part.as_ref().map(|text| format!("{separator}{text}")).unwrap_or_default();
        let whole = format!("{repository}{}{}", part(':', &tag), part('@', &digest));
        prop_assert!(image::is_repository(&repository) && tag.as_deref().is_none_or(image::is_tag));
        prop_assert_eq!((image::repository(&whole), image::digest(&whole)), (&*repository, digest.as_deref()));
        prop_assert_eq!(image::version(&whole).to_string(), tag.or(digest).unwrap_or("latest".into()));
    }

    #[test]
    fn a_tag_cannot_change_the_repository(repository in NOISE, tag in NOISE) {
        let whole = format!("{repository}:{tag}");
        let parts = (image::repository(&whole), image::version(&whole));
        prop_assert!(!(image::is_repository(&repository) && image::is_tag(&tag)) || parts == (&*repository, (*tag).into()));
    }
}
