pub mod checks;
pub mod config;
pub mod domain;
pub mod drivers;
pub mod k8s;
pub mod metrics;
pub mod store;
