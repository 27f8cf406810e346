//! The drivers `statefulSet`, `deployment` and `daemonSet`.

mod admission_webhooks;
pub mod images;
mod rolling;
mod stateful_set;
