//! Sends one notification as JSON, signed by the Standard Webhooks specification.

use base64::{
    Engine,
    engine::general_purpose::{STANDARD, STANDARD_NO_PAD},
};
use hmac::{Hmac, KeyInit, Mac};
use jiff::Timestamp;
use serde_json::json;
use sha2::Sha256;
use url::Url;

use super::{DeliveryError, post, read_secret};
use crate::{
    clients::{HttpEndpoint, headers::HeaderValue},
    config::file::notifications::Webhook,
    domain::events::notification::Notification,
};

/// The header may list several signatures, of which a receiver has to accept one.
fn signature(secret: &str, id: &str, time: i64, body: &str) -> Result<String, DeliveryError> {
    let keys = match secret.strip_prefix("whsec_") {
        Some(encoded) => {
            vec![STANDARD.decode(encoded).map_err(|_| DeliveryError::SecretNotBase64)?]
        }
        // The standard's libraries decode a secret with no prefix too, while other receivers take it as it is.
        None => [Vec::from(secret)].into_iter().chain(STANDARD_NO_PAD.decode(secret.trim_end_matches('='))).collect(),
    };
    let mut signatures = Vec::new();
    for key in keys {
        let mac = Hmac::<Sha256>::new_from_slice(&key)?;
        let signed = mac.chain_update(format!("{id}.{time}.{body}")).finalize().into_bytes();
        signatures.push(format!("v1,{}", STANDARD.encode(signed)));
    }
    Ok(signatures.join(" "))
}

pub(super) async fn send(
    hook: &Webhook,
    id: &str,
    notification: &Notification,
    link: Option<Url>,
) -> Result<(), DeliveryError> {
    let secret = read_secret(hook.secret_file.clone(), hook.secret_env.clone()).await?;
    let time = Timestamp::now().as_second();
    let mut body = json!(notification);
    body["id"] = id.into();
    if let Some(link) = link {
        body["url"] = link.as_str().into();
    }
    let headers = [
        ("webhook-id", id.to_owned()),
        ("webhook-timestamp", time.to_string()),
        ("webhook-signature", signature(&secret, id, time, &body.to_string())?),
    ];
    let headers = headers.map(|(name, value)| (name.to_owned(), HeaderValue::Text(value.into()))).into();
    post(&HttpEndpoint { headers, tls: [None, None, hook.ca_file.as_deref()], ..HttpEndpoint::new(&hook.url) }, &body)
        .await
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_signature_matches_the_standards_test_vector() {
        let secret = "whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw";
        let id = "msg_p5jXN8AQM9LWM0D4loKWxJek";
        let signature = super::signature(secret, id, 1_614_265_330, r#"{"test": 2432232314}"#);
        assert_eq!(signature.unwrap(), "v1,g0hM9SsE+OTPJTGt/tmIKtSyZlE3uFJELVlNIOLJ1OE=");
    }

    #[test]
    fn a_secret_with_no_prefix_verifies_with_the_standards_libraries_too() {
        let secret = "MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw";
        let id = "msg_p5jXN8AQM9LWM0D4loKWxJek";
        let signatures = super::signature(secret, id, 1_614_265_330, r#"{"test": 2432232314}"#).unwrap();
        assert!(signatures.split(' ').any(|signature| signature == "v1,g0hM9SsE+OTPJTGt/tmIKtSyZlE3uFJELVlNIOLJ1OE="));
    }
}
