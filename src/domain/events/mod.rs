//! What the rules produce: changes to store, history events and notifications.

pub mod change;
pub mod notification;
pub mod state;
