//! Who has to approve a wave, and who has.

use serde::{Deserialize, Serialize};

use crate::domain::{steering::Note, types::names::short_list};

/// Whose approvals a wave with `approval` needs. The default is one approval, by anyone who may steer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ApproverRule {
    /// How many different people have to approve.
    pub count: u32,
    /// Each of them has to be in one of these groups. Empty allows anyone.
    pub groups: Vec<String>,
}

/// Someone who has signed in. A token, a machine and a command that goes straight into the store have no person.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Person {
    /// The provider's issuer and subject, which stay the same when a name changes.
    pub id: String,
    pub groups: Vec<String>,
}

/// One approval of one wave of one run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Approval {
    pub note: Note,
    pub person: Option<Person>,
}

impl Default for ApproverRule {
    fn default() -> Self {
        Self { count: 1, groups: Vec::new() }
    }
}

impl ApproverRule {
    pub fn needs_people(&self) -> bool {
        self.count > 1 || !self.groups.is_empty()
    }

    pub fn accepts(&self, person: Option<&Person>) -> bool {
        match person {
            Some(person) => self.groups.is_empty() || person.groups.iter().any(|group| self.groups.contains(group)),
            None => !self.needs_people(),
        }
    }

    /// The approvals that count. No person is in `approvals` twice.
    pub fn counted<'a>(&'a self, approvals: &'a [Approval]) -> impl Iterator<Item = &'a Approval> {
        approvals.iter().filter(|approval| self.accepts(approval.person.as_ref()))
    }

    pub fn missing(&self, approvals: &[Approval]) -> u32 {
        self.count.saturating_sub(self.counted(approvals).count().try_into().unwrap_or(u32::MAX))
    }

    /// Who still has to approve, and who has, as in "1 more signed-in person in the group sre; approved by user ana".
    pub fn describe(&self, approvals: &[Approval]) -> String {
        let approvers: Vec<_> = self.counted(approvals).map(|approval| &approval.note.by).collect();
        let missing = self.missing(approvals);
        let more = if approvers.is_empty() { "" } else { " more" };
        let mut text = format!("{missing}{more} signed-in {}", if missing == 1 { "person" } else { "people" });
        if !self.groups.is_empty() {
            text += &format!(" in the group {}", self.groups.join(" or "));
        }
        if !approvers.is_empty() {
            text += &format!("; approved by {}", short_list(approvers));
        }
        text
    }
}
