//! The drivers `statefulSet`, `deployment`, `daemonSet` and `images`.

mod admission_webhooks;
mod apps;
pub mod images;
mod pin;
mod rolling;
mod stateful_set;
