//! The path of one upgrade through the hops of `via`.

use crate::domain::types::version::Version;

/// The hops of `via` that an upgrade has passed, and the hops that remain.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct UpgradePath {
    /// The version that the target was found on. Set once the target has reached a hop.
    pub origin: Option<Version>,
    /// The hops that the target has left behind.
    pub passed: Vec<Version>,
    /// The hops that the target has yet to leave. Until the target has been read, these are all hops of `via`.
    pub remaining: Vec<Version>,
}

impl UpgradePath {
    /// The hops that remain for a target whose spec is set to `set_to`.
    pub fn remaining_hops(&self, via: &[Version], set_to: &Version) -> Vec<Version> {
        let is_remaining =
            |hop: &&Version| hop.is_after(set_to) || (hop.is_same(set_to.as_str()) && !self.passed.contains(hop));
        via.iter().filter(is_remaining).cloned().collect()
    }

    /// How many hops of `via` come before the version that the upgrade is heading for.
    pub fn hop_index(&self, via: &[Version]) -> usize {
        let index_of = |next: &Version| {
            via.iter().position(|hop| hop == next).unwrap_or_else(|| via.partition_point(|hop| next.is_after(hop)))
        };
        self.remaining.first().map_or(via.len(), index_of)
    }

    /// Moves the first remaining hop to `passed`.
    pub fn pass_hop(&mut self) {
        if !self.remaining.is_empty() {
            self.passed.push(self.remaining.remove(0));
        }
    }
}
