//! Metrics, dashboards, alert rules and notifications.

mod dashboards;
mod metrics;
mod notifications;
