//! The changes to store, with their history events and notifications, and the state that the changes add up to.

pub mod change;
pub mod notification;
pub mod state;
