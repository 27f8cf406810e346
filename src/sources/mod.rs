//! Reads the release sources that `follow` names. Each kind of source has a module, and `domain/follow` has the rules.

mod command;
mod download;
mod error;
mod github;
mod helm;
mod image;
mod openshift;
mod reader;
mod settings;
mod url;

pub use self::{
    download::{Download, SourceCredentials},
    error::SourceError,
    reader::{FollowedSource, SourceReader},
    settings::{CommandSource, HelmSource, OpenShiftSource, SourceKind, SourceSettings},
};
