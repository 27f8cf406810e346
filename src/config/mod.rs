//! The fleet file and the daemon's settings.

#[cfg(test)]
mod edit_tests;
pub mod file;
pub mod fleet;
mod git;
pub mod job;
pub mod known;
pub mod path;
mod resolve;
pub mod settings;
#[cfg(test)]
mod tests;
pub mod waiver;
pub mod watch;

pub use resolve::Loader;
