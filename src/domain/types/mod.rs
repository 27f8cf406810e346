//! Small value types: names, versions, digests, selectors, templates, steps, cluster identities and wait reasons.

pub mod cluster_identity;
pub mod condition_timers;
pub mod image_digests;
pub mod int_or_percent;
pub mod json_text;
pub mod markdown;
pub mod names;
pub mod selector;
pub mod step;
pub mod template;
pub mod version;
pub mod wait;
