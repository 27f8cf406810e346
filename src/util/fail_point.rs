//! Fail points, which are compiled in for tests only.

/// Always true, except in a test build, where a test can turn a guard off to show that the fault campaign notices.
pub fn guard_is_on(_name: &str) -> bool {
    fail::fail_point!(_name, |_| false);
    true
}
