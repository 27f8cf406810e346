//! One upgrade's way through the stops of `via`.

use crate::domain::types::version::Version;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ladder {
    /// The version that it was found on, once it has reached a stop.
    pub origin: Option<Version>,
    /// The stops that it has left.
    pub passed: Vec<Version>,
    /// Those that it has yet to leave: all of them, until the target has been read.
    pub ahead: Vec<Version>,
}

impl Ladder {
    /// The stops that are left for a target which is set to this version.
    pub fn needed(&self, via: &[Version], set_to: &Version) -> Vec<Version> {
        let is_left =
            |stop: &&Version| stop.is_after(set_to) || (stop.is_same(set_to.as_str()) && !self.passed.contains(stop));
        via.iter().filter(is_left).cloned().collect()
    }

    /// How many of `via` lie before the version that it is after.
    pub fn leg(&self, via: &[Version]) -> usize {
        let place = |aim: &Version| {
            via.iter().position(|stop| stop == aim).unwrap_or_else(|| via.partition_point(|stop| aim.is_after(stop)))
        };
        self.ahead.first().map_or(via.len(), place)
    }

    pub fn leave_stop(&mut self) {
        self.passed.extend(self.ahead.drain(..self.ahead.len().min(1)));
    }
}
