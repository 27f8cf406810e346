//! Fail points, which are compiled in for tests only.

/// Always true, but in a test build. The tests take guards out, to show that the fault campaign would notice.
pub fn guard_is_on(_name: &str) -> bool {
    fail::fail_point!(_name, |_| false);
    true
}
