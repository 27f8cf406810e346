//! Fixtures and property tests that span modules. The benchmarks run the property tests too.

#[cfg_attr(not(test), allow(dead_code, reason = "only unit tests use most of the fixtures"))]
pub mod fixtures;
#[cfg(test)]
mod parser_properties;
pub mod properties;
