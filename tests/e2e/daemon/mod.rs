//! The daemon process, its store, its replicas and its Helm chart.

mod helm_chart;
mod process;
mod replicas;
mod store;
