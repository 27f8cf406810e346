//! One upgrade's way through the stops of `via`.

use crate::domain::types::version::Version;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct UpgradePath {
    /// The version that it was found on, once it has reached a stop.
    pub origin: Option<Version>,
    /// The stops that it has left.
    pub passed: Vec<Version>,
    /// Those that it has yet to leave: all of them, until the target has been read.
    pub remaining: Vec<Version>,
}

impl UpgradePath {
    /// The stops that are left for a target which is set to this version.
    pub fn remaining_hops(&self, via: &[Version], set_to: &Version) -> Vec<Version> {
        let is_left =
            |stop: &&Version| stop.is_after(set_to) || (stop.is_same(set_to.as_str()) && !self.passed.contains(stop));
        via.iter().filter(is_left).cloned().collect()
    }

    /// How many of `via` lie before the version that it is after.
    pub fn hop_index(&self, via: &[Version]) -> usize {
        let place = |aim: &Version| {
            via.iter().position(|stop| stop == aim).unwrap_or_else(|| via.partition_point(|stop| aim.is_after(stop)))
        };
        self.remaining.first().map_or(via.len(), place)
    }

    pub fn pass_hop(&mut self) {
        self.passed.extend(self.remaining.drain(..self.remaining.len().min(1)));
    }
}
