//! The settings of a workload driver that say which containers are upgraded, and to which image.

use super::super::image;
use crate::{
    domain::types::version::Version,
    schema::text::{FieldError, Text},
};

/// Declares the settings of a driver that sets images in a pod template.
macro_rules! workload_driver {
    ($(#[$doc:meta])* $name:ident) => {
        $crate::drivers::common::target_ref::namespaced_driver! {
            $(#[$doc])*
            pub struct $name {
                /// The one container whose image changes. Default: the main container, and all that run the same image.
                container: Option<$crate::schema::text::Text>,
                /// In place of `container`: several containers, which all get the same tag.
                #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "crate::schema::scalars::not_blank")]
                containers: Option<Vec<$crate::schema::text::Text>>,
                /// Also changes the image's repository to this one.
                repository: Option<$crate::schema::text::Text>,
                /// The tag to write, such as `"{{ to }}-alpine"`. Default: the version.
                #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "crate::schema::scalars::not_blank")]
                tag: Option<$crate::schema::text::Text>,
                /// Allows an image that is pinned by a digest to be replaced by a tag without a digest. Default: false.
                #[serde(default, skip_serializing_if = "std::ops::Not::not")]
                unpin: bool,
                /// Looks up the tag's digest in its registry, once for each run, and writes the image with it. Default: false.
                #[serde(default, skip_serializing_if = "std::ops::Not::not")]
                pin: bool,
            }
        }

        impl $name {
            /// See [`crate::drivers::Driver::identity`].
            fn workload_identity(&self) -> serde_json::Value {
                let Self { namespace, name, selector, container, containers, repository, tag, unpin: _, pin } = self;
                serde_json::json!({
                    "namespace": namespace, "name": name, "selector": selector,
                    "container": container, "containers": containers, "repository": repository, "tag": tag, "pin": pin,
                })
            }

            fn image_settings(&self) -> $crate::drivers::common::container::ImageSettings<'_> {
                $crate::drivers::common::container::ImageSettings {
                    container: self.container.as_ref(),
                    containers: self.containers.as_deref(),
                    repository: self.repository.as_deref(),
                    tag: self.tag.as_ref(),
                    unpin: self.unpin,
                    pin: self.pin,
                }
            }
        }
    };
}
pub(in crate::drivers) use workload_driver;

/// The image settings of a workload driver, borrowed from the struct that `workload_driver!` declares.
#[derive(Clone, Copy)]
pub struct ImageSettings<'a> {
    pub container: Option<&'a Text>,
    pub containers: Option<&'a [Text]>,
    pub repository: Option<&'a str>,
    pub tag: Option<&'a Text>,
    pub unpin: bool,
    pub pin: bool,
}

impl<'a> ImageSettings<'a> {
    /// The containers that the fleet file names. The first is the main container.
    pub fn names(self) -> Vec<&'a str> {
        self.container.into_iter().chain(self.containers.unwrap_or_default()).map(|name| &**name).collect()
    }

    /// The text that `tag`, filled in for `to`, has before and after the version.
    pub fn tag_affixes(self, to: &Version) -> Option<(String, String)> {
        let version = to.without_digest();
        let (prefix, suffix) = self.tag?.split_once(version.as_str()).unwrap_or_default();
        // If the version already has the affixes, adding them again would give `1.1.0-alpine-alpine`.
        if version.as_str().starts_with(prefix) && version.as_str().ends_with(suffix) {
            return Some((String::new(), String::new()));
        }
        Some((prefix.to_owned(), suffix.to_owned()))
    }

    pub fn validate(self, to: &Version) -> Result<(), FieldError> {
        if let Some(container) = self.container {
            container.validate_name("container")?;
        }
        if let Some(names) = self.containers {
            if self.container.is_some() {
                return Err(FieldError::at("containers", "give `container` or `containers`, not both"));
            }
            if names.is_empty() || (1..names.len()).any(|index| names[..index].contains(&names[index])) {
                return Err(FieldError::at("containers", "list each container once, or remove `containers`"));
            }
            for name in names {
                name.validate_name("containers")?;
            }
        }
        if let Some(repository) = self.repository
            && !image::is_repository(&Text::from(repository.to_owned()).sample())
        {
            let message = format!("{repository:?} is not an image repository; leave out any tag, digest or https://");
            return Err(FieldError::at("repository", message));
        }
        let version = to.without_digest();
        // The version of an image without a tag is its digest, and a rollback may return to such an image.
        if image::is_digest(version.as_str()) {
            return Ok(());
        }
        if !image::is_tag(version.as_str()) {
            return Err(FieldError::in_version(format!(
                "{:?} cannot be an image tag, which has only letters, digits, `_`, `.` and `-`",
                version.as_str()
            )));
        }
        match self.tag.map(|tag| tag.sample_with(version.as_str())) {
            Some(tag) if !tag.contains(version.as_str()) || !image::is_tag(&tag) => {
                Err(FieldError::at("tag", "write a tag with the version in it, as in \"{{ to }}-alpine\""))
            }
            _ => Ok(()),
        }
    }
}
