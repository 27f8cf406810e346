//! The fleet file and the daemon's settings.

mod discovery;
pub mod file;
pub mod fleet;
pub mod job;
mod load;
pub mod problem;
pub mod scalars;
pub mod settings;
pub mod stamp;
#[cfg(test)]
mod tests;
pub mod text;
mod yaml;

pub use load::{DEFER_AFTER, load};

pub fn parse_duration(text: &str) -> Result<std::time::Duration, String> {
    scalars::FromText::from_text(text)
}
