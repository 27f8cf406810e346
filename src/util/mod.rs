//! Small helpers that know nothing about fleets or Kubernetes.

pub mod backoff;
pub mod csv;
pub mod fail_point;
pub mod file_stamp;
pub mod http;
pub mod limiter;
pub mod redact;
pub mod response_limit;
pub mod tls;
