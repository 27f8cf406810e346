//! Typed views of Kubernetes objects that several drivers and checks read.

pub mod admission;
pub mod custom;
pub mod pods;
