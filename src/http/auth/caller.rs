//! Who has made a request.

use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    config::access::{Grant, Role},
    domain::run::Person,
    store::sign_ins::SignIn,
};

/// An authenticated caller, with at least one grant.
#[derive(Clone)]
pub struct Caller {
    pub name: String,
    pub credential: CallerCredential,
    pub grants: Arc<[Grant]>,
}

/// What a caller has authenticated with.
#[derive(Clone)]
pub enum CallerCredential {
    /// A token from the settings, or the generated token.
    Token,
    /// A JWT. `issuer` is the name of its entry in the settings.
    Machine {
        issuer: String,
        expires_at: Timestamp,
    },
    SignIn {
        id: String,
        sign_in: Box<SignIn>,
    },
}

/// Who the caller is, and what the caller may do.
#[derive(Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = Identity)]
pub struct CallerInfo {
    pub name: String,
    /// The highest role among the grants.
    pub role: Role,
    /// `token`, `machine` or `person`.
    pub kind: String,
    /// A person's groups.
    pub groups: Vec<String>,
    /// Each grant in words.
    pub grants: Vec<String>,
    pub expires_at: Option<Timestamp>,
}

fn describe(Grant { role, rollouts, clusters, verbs }: &Grant) -> String {
    let mut parts = vec![role.to_string()];
    if let Some(rollouts) = rollouts {
        parts.push(format!(
            "of the rollouts {}",
            rollouts.iter().map(glob::Pattern::as_str).collect::<Vec<_>>().join(", ")
        ));
    }
    parts.extend(clusters.as_ref().map(|selector| format!("in the clusters that match `{selector}`")));
    if let Some(verbs) = verbs {
        let verbs: Vec<_> = verbs.iter().map(|verb| verb.to_string().to_lowercase()).collect();
        parts.push(format!("with the verbs {}", verbs.join(", ")));
    }
    parts.join(" ")
}

impl Caller {
    /// The caller as the history and messages name it. A person's name can change, so the subject is there too.
    pub fn title(&self) -> String {
        match &self.credential {
            CallerCredential::Token => format!("token {}", self.name),
            CallerCredential::Machine { issuer, .. } => format!("machine {} of {issuer}", self.name),
            CallerCredential::SignIn { sign_in, .. } => format!("user {} [{}]", self.name, sign_in.subject),
        }
    }

    pub fn person(&self) -> Option<&Person> {
        match &self.credential {
            CallerCredential::SignIn { sign_in, .. } => Some(&sign_in.person),
            CallerCredential::Token | CallerCredential::Machine { .. } => None,
        }
    }

    pub fn info(&self) -> CallerInfo {
        let (kind, expires_at) = match &self.credential {
            CallerCredential::Token => ("token", None),
            CallerCredential::Machine { expires_at, .. } => ("machine", Some(*expires_at)),
            CallerCredential::SignIn { sign_in, .. } => ("person", Some(sign_in.expires_at)),
        };
        CallerInfo {
            name: self.name.clone(),
            role: self.grants.iter().map(|grant| grant.role).max().unwrap_or(Role::Viewer),
            kind: kind.to_owned(),
            groups: self.person().map(|person| person.groups.clone()).unwrap_or_default(),
            grants: self.grants.iter().map(describe).collect(),
            expires_at,
        }
    }
}
