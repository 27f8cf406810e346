//! The fleet file and the daemon's settings.
//!
//! [`Loader`] parses the files into the types of [`mod@file`], and resolves those into a [`fleet::Fleet`].

pub mod access;
pub mod attempt_spec;
pub mod file;
pub mod fleet;
pub mod fleet_files;
mod git;
pub mod load_context;
pub mod proposed;
mod resolve;
pub mod settings;
#[cfg(test)]
mod tests;
pub mod waiver;
pub mod watch;

pub use resolve::Loader;
