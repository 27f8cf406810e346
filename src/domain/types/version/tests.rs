//! Tests of the order, variants and streams of versions.

use super::*;

fn order(a: &str, b: &str) -> Option<Ordering> {
    Version::from(a).order(&b.into())
}

#[test]
fn later_versions_follow_earlier_ones() {
    for (earlier, later) in [
        ("1.9.0", "v1.10.0"),
        ("1.3", "1.30"),
        ("16", "17"),
        ("1.30.2+k3s1", "1.30.2+k3s2"),
        ("v1.30.2+rke2r9", "v1.30.2+rke2r10"),
        ("1.30.2-gke.1234000", "1.30.2-gke.1500000"),
        ("1.2.0-rc.1", "1.2.0"),
        ("1.2.0-rc.2", "1.2.0-rc.10"),
        ("1.2.0-beta.3", "1.2.0-rc.1"),
        ("1.2.0-rc.1", "1.2.0-alpine"),
        ("17beta1", "17"),
        ("4.19.0-0.nightly-2026", "4.19.0"),
        ("7.4.1.1", "7.4.1.2"),
        ("v2.1.0-40-g0c77d1e", "v2.1.0-150-gfe12ab3"),
        ("v2.1.0", "v2.1.0-40-g0c77d1e"),
        ("v2.1.0-rc.1-4-gfe12ab3", "v2.1.0-rc.1-12-g0c77d1e"),
        ("RELEASE.2024-12-18T13-15-44Z", "RELEASE.2026-06-01T10-00-00Z"),
        ("RELEASE.2026-06-01T09-00-00Z", "RELEASE.2026-06-01T10-00-00Z"),
        ("20261130", "20261201"),
        ("main-20261130-fe12ab3", "main-20261201-0c77d1e"),
        ("1.2.3-20261130", "1.2.3-20261201"),
        ("2026.06.01.9", "2026.06.01.10"),
        ("1.1.0@sha256:ff", "1.2.0@sha256:00"),
    ] {
        assert_eq!(order(earlier, later), Some(Ordering::Less), "{earlier} {later}");
        assert_eq!(order(later, earlier), Some(Ordering::Greater), "{earlier} {later}");
    }
}

#[test]
fn variants_and_hashes_have_no_order() {
    for (a, b) in [
        ("1.2.0-alpine", "1.2.0"),
        ("1.30.2-eks-1234567", "1.30.2-eks-7654321"),
        ("3fa9c1d", "1.0.0"),
        ("1234567", "7654321"),
        ("12ec345", "13ec345"),
        ("2027.3.9-93a4127", "2027.3.9-15a9033"),
        ("2027.3.9-9304127", "2027.3.9-1509033"),
        ("2027.3.9.93a4127", "2027.3.9.15a9033"),
        ("1.4.0-g8812345", "1.4.0-g2204567"),
        ("1.4.0-dev-93a4127", "1.4.0-dev-15a9033"),
        ("1.4.0+sha.9304127", "1.4.0+sha.1509033"),
        ("v2.1.0-40-gfe12ab3", "v2.1.0-40-g0c77d1e"),
        ("main-20261201-fe12ab3", "main-20261201-0c77d1e"),
        ("main-20261130", "next-20261201"),
        ("latest", "1.0"),
        ("", "1"),
    ] {
        assert_eq!(order(a, b), None, "{a} {b}");
    }
}

#[test]
fn a_variant_is_a_word_that_is_neither_a_pre_release_nor_a_hash() {
    for (version, variant) in [
        ("1.2.3-alpine3.20", "alpine"),
        ("17.5-standard-trixie", "standard trixie"),
        ("1.2.3-rc.1-bookworm", "bookworm"),
        ("7.4.1-debian-12-r3", "debian"),
        ("distroless-1.2.3", "distroless"),
        ("stable-alpine", "alpine"),
        ("RELEASE.2026-06-01T10-00-00Z-cpuv1", "cpuv"),
        ("RELEASE.2026-06-01T10-00-00Z", ""),
        ("main-20261130-fe12ab3", ""),
        ("1.2.3", ""),
        ("1.2.3-rc.1", ""),
        ("1.2.3-r3", ""),
        ("6.1.2.Final", ""),
        ("v2.1.0-150-gfe12ab3", ""),
        ("latest", ""),
    ] {
        assert_eq!(Version::from(version).variants().join(" "), variant, "{version}");
    }
}

#[test]
fn only_an_x_in_place_of_a_number_is_a_wildcard() {
    assert!(
        ["1.33.x", "v1.X", "1.x.x", "1.33.", "1.33.x-alpine"]
            .iter()
            .all(|version| Version::from(*version).is_wildcard())
    );
    assert!(!["1.33", "1.33.0-x", "linux.x", "8u412"].iter().any(|version| Version::from(*version).is_wildcard()));
}

#[test]
fn a_kubernetes_version_is_met_to_the_precision_that_it_is_written_in() {
    for (wanted, found, is_met) in [
        ("1.33", "v1.33.4-eks-49a6c0", true),
        ("1.33.4", "v1.33.4-gke.1001", true),
        ("v1.33.4+k3s1", "v1.33.4+k3s1", true),
        ("v1.33.4+k3s1", "v1.33.4+k3s10", false),
        ("1.33.4", "v1.33.4-rc1+k3s1", false),
        ("1.3", "v1.33.4", false),
        ("1.33.4", "", false),
    ] {
        assert_eq!(Version::from(wanted).is_met_by(&found.into()), is_met, "{wanted} {found}");
    }
}

#[test]
fn the_stream_is_the_first_part_that_differs() {
    for (from, to, stream) in [
        ("1.2.3", "2.0.0", Stream::X),
        ("v1.2.3", "1.3", Stream::Y),
        ("1.2.3", "1.2.4-alpine", Stream::Z),
        ("1.2.3+k3s1", "1.2.3+k3s2", Stream::Z),
        ("1.2.3", "3fa9c1d", Stream::Unknown),
    ] {
        assert_eq!(Version::from(from).stream_to(&to.into()), stream, "{from} {to}");
    }
}
