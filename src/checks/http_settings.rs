//! The keys that all HTTP-based checks share. Such a check is unknown whenever no response arrives.

/// Declares the settings of an HTTP-based check. `serde(flatten)` would lose unknown keys and their line numbers.
macro_rules! http_based_check {
    ($(#[$doc:meta])* pub struct $name:ident { $($fields:tt)* }) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
        #[serde(deny_unknown_fields, rename_all = "camelCase")]
        pub struct $name {
            /// The component's name in `fleetup why` and in metrics. Default: the kind of check.
            name: Option<Text>,
            /// The URL to request. Without a URL, `alerts` and `promql` query OpenShift's own Prometheus.
            #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "crate::schema::scalars::not_blank")]
            url: Option<Text>,
            $($fields)*
            /// A file that holds a bearer token.
            token_file: Option<Text>,
            /// A variable that holds a bearer token.
            token_env: Option<Text>,
            /// The user name, for basic authentication.
            #[serde(default, skip_serializing_if = "Option::is_none")]
            username: Option<Text>,
            /// A file that holds that user's password.
            #[serde(default, skip_serializing_if = "Option::is_none")]
            password_file: Option<Text>,
            /// A variable that holds that user's password.
            #[serde(default, skip_serializing_if = "Option::is_none")]
            password_env: Option<Text>,
            /// More headers, by name. Each is a text, `{file: PATH}` or `{env: NAME}`.
            #[serde(default, skip_serializing_if = "Option::is_none")]
            headers: Option<$crate::clients::headers::Headers>,
            /// A client certificate, in PEM.
            cert_file: Option<Text>,
            /// The client certificate's key, in PEM.
            key_file: Option<Text>,
            /// The only authorities to trust, in PEM. Default: the system's.
            ca_file: Option<Text>,
            /// How long to wait for the response. Default: 10s.
            timeout: Option<$crate::schema::scalars::Parsed<std::time::Duration>>,
            /// When the check gates an upgrade. Default: always.
            when: Option<Vec<super::When>>,
        }

        impl $name {
            fn endpoint(&self) -> $crate::clients::HttpEndpoint<'_> {
                $crate::clients::HttpEndpoint {
                    // Until the OpenShift route is known, a placeholder lets the other keys be validated.
                    url: self.url.clone().unwrap_or_else(|| String::from("https://route.invalid").into()),
                    token: [self.token_file.as_deref(), self.token_env.as_deref()],
                    username: self.username.as_deref(),
                    password: [self.password_file.as_deref(), self.password_env.as_deref()],
                    headers: self.headers.clone().into_iter().flatten().collect(),
                    tls: [self.cert_file.as_deref(), self.key_file.as_deref(), self.ca_file.as_deref()],
                    timeout: self.timeout.map_or($crate::clients::DEFAULT_TIMEOUT, |timeout| timeout.0),
                    ..Default::default()
                }
            }
        }

        impl super::CheckSettings for $name {
            fn name_mut(&mut self) -> &mut Option<Text> {
                &mut self.name
            }

            fn when(&self) -> Option<&[super::When]> {
                self.when.as_deref()
            }

            fn template_mode(&self, key: &str) -> $crate::schema::text::TemplateMode {
                use $crate::schema::text::TemplateMode;
                if key == "url" { TemplateMode::Url } else { TemplateMode::Text }
            }

            fn resolve_paths(&mut self, resolve: &crate::schema::paths::PathResolver<'_>) {
                let mut files = vec![
                    &mut self.token_file,
                    &mut self.password_file,
                    &mut self.cert_file,
                    &mut self.key_file,
                    &mut self.ca_file,
                ];
                for value in self.headers.iter_mut().flat_map(|headers| headers.values_mut()) {
                    if let $crate::clients::headers::HeaderValue::Secret(secret) = value {
                        files.push(&mut secret.file);
                    }
                }
                for file in files.into_iter().flatten() {
                    file.resolve_path(resolve);
                }
            }
        }
    };
}
pub(super) use http_based_check;
