//! The fleet file and the daemon's settings.
//!
//! [`Loader`] parses the files into the types of [`mod@file`], and resolves those into a [`fleet::Fleet`].

pub mod file;
pub mod fleet;
mod git;
pub mod job;
pub mod load_context;
pub mod path;
mod resolve;
pub mod settings;
#[cfg(test)]
mod tests;
pub mod waiver;
pub mod watch;

pub use resolve::Loader;
