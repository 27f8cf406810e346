//! Building blocks of the fleet file's syntax: templated text, scalars, secrets, paths, and errors with file and line.

pub mod diagnostic;
mod key_index;
pub mod paths;
pub mod scalars;
pub mod secret;
pub mod text;
pub mod yaml;
pub mod yaml_field;
