//! The fleet file and the daemon's settings.

mod discovery;
pub mod file;
pub mod fleet;
pub mod job;
mod load;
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

pub use load::{load, load_all};
