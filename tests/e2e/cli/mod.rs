//! The command line.

mod commands;
mod getting_started;
mod plan;
mod simulate;
