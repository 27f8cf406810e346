//! Accidents that must upgrade nothing, and faults that must stay local.

mod edits;
mod identity;
mod isolation;
mod kill_switch;
mod limits;
mod records;
mod renames;
mod reverts;
