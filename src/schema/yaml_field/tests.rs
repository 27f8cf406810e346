//! Tests that an edit changes only its value.

use proptest::prelude::*;
use serde_json::Value;

use super::*;

fn field(path: &str, document: &str) -> YamlField {
    YamlField { path: YamlPath::parse(path).unwrap(), document: serde_json::from_str(document).unwrap() }
}

/// Files with `@@` where the value of `spec.images[name=cart].tag` goes.
const LAYOUTS: [&str; 4] = [
    "# größe: 1.0.0\nspec:\n  images:\n  - name: other\n    tag: 1.0.0\n  -   name: cart\n      tag:   @@   # {\"$imagepolicy\": \"x\"}\n",
    "spec: {images: [{name: cart, tag: @@}, {name: \"日本\", tag: '1.0.0'}]}",
    "---\n# nothing\n---\nnote: |\n  tag: 1.0.0\n...\n---\nspec:\n  images:\n    - tag:\n        @@\n\n      name: cart\n---\nspec: &a {b: 1}\nc: *a\n",
    "\"spec\":\n images:\n - {name: cart,\n    tag: @@ ,\n    x: y}\n",
];

proptest! {
    #[test]
    fn an_edit_changes_only_its_value(
        layout in prop::sample::select(&LAYOUTS[..]),
        quote in prop::sample::select(&["", "'", "\""][..]),
        line_end in prop::sample::select(&["\n", "\r\n"][..]),
        mark in prop::sample::select(&["", BYTE_ORDER_MARK][..]),
        value in "[0-9]{1,2}\\.[0-9]{1,2}|v?[0-9.]{1,8}(-[a-z]{1,4})?|[0-9]e[0-9]{2}|no|null|[!-~][ -~]{0,12}",
    ) {
        let layout = format!("{mark}{}", layout.replace('\n', line_end).replace("spec: &a {b: 1}", "other: &a {b: 1}"));
        let (head, tail) = layout.split_once("@@").unwrap();
        let field = field("spec.images[name=cart].tag", "null");
        let edited = field.replace(format!("{head}{quote}1.0.0{quote}{tail}").as_bytes(), &value).unwrap();
        let edited = String::from_utf8(edited).unwrap();
        let written = edited.strip_prefix(head).unwrap().strip_suffix(tail).unwrap();
        prop_assert!(written.starts_with(quote));
        // Another parser reads the same string, and not a number or a boolean.
        prop_assert_eq!(serde_saphyr::from_str::<Value>(written).unwrap(), Value::from(value));
    }
}

#[test]
fn a_path_without_exactly_one_plain_match_is_an_error() {
    let manifests = "kind: A\nmetadata: {name: a}\nv: 1\n---\nkind: B\nv: '2'\nl: {a.b/c: 3}\n";
    for (file, path, document, expected) in [
        (manifests, "v", "null", Err(YamlFieldError::SeveralMatches { count: 2 })),
        (manifests, "v", "1", Ok("2")),
        (manifests, "v", r#"{"kind": "A", "name": "a"}"#, Ok("1")),
        (manifests, "l[\"a.b/c\"]", "null", Ok("3")),
        (manifests, "v", "2", Err(YamlFieldError::NoDocument { count: 2 })),
        ("a: {b: 1, c: 2}", "a.d", "null", Err(YamlFieldError::NoMatch { keys: "b, c".into() })),
        ("v: 1\nv: 2", "v", "null", Err(YamlFieldError::SeveralMatches { count: 2 })),
        ("a: &v 1\nb: *v", "a", "null", Err(YamlFieldError::Shared)),
        ("a: &v 1\nb: *v", "b", "null", Err(YamlFieldError::Shared)),
        ("a: &m {v: 1}\nb: {<<: *m}", "a.v", "null", Err(YamlFieldError::Shared)),
        ("v: |\n  1\n", "v", "null", Err(YamlFieldError::NotOneLine)),
        ("v:\nw: 1", "v", "null", Err(YamlFieldError::NotOneLine)),
        ("a: 1\nv: [", "v", "null", Err(YamlFieldError::Syntax { line: 2 })),
    ] {
        assert_eq!(field(path, document).read(file.as_bytes()), expected.map(String::from), "{path} in {file}");
    }
    assert!(["", "a..b", "a[x]", "a b"].iter().all(|path| YamlPath::parse(path).is_err()));
}

#[test]
fn an_integer_stays_an_integer() {
    assert_eq!(field("v", "null").replace(b"v: 15 # major", "16").unwrap(), b"v: 16 # major");
}
