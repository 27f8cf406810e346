//! Health checks, and the preflight that runs before an upgrade starts.

mod external;
mod preflight;
mod workloads;
