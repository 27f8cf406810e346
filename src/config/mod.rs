//! The fleet file and the daemon's settings.

mod discovery;
#[cfg(test)]
mod edit_tests;
pub mod file;
pub mod fleet;
mod history;
pub mod job;
pub mod known;
mod load;
pub mod path;
pub mod problem;
pub mod scalars;
pub mod secret;
pub mod settings;
pub mod stamp;
#[cfg(test)]
mod tests;
pub mod text;
pub mod watch;
pub mod yaml;

pub use load::Loader;
