//! One notice as JSON, signed as the Standard Webhooks specification has it.

use base64::{Engine, engine::general_purpose::STANDARD};
use hmac::{Hmac, KeyInit, Mac};
use jiff::Timestamp;
use serde_json::json;
use sha2::Sha256;

use super::{post, read_secret};
use crate::{config::file::notifications::Webhook, domain::notice::Notice, web::Web};

fn signature(secret: &str, id: &str, time: i64, body: &str) -> Result<String, String> {
    let key = match secret.strip_prefix("whsec_") {
        Some(encoded) => {
            STANDARD.decode(encoded).map_err(|_| "the secret starts with whsec_, and the rest is not base64")?
        }
        None => secret.into(),
    };
    let mac = Hmac::<Sha256>::new_from_slice(&key).map_err(|error| error.to_string())?;
    Ok(format!("v1,{}", STANDARD.encode(mac.chain_update(format!("{id}.{time}.{body}")).finalize().into_bytes())))
}

pub async fn send(hook: &Webhook, id: &str, notice: &Notice) -> Result<(), String> {
    let secret = read_secret(hook.secret_file.clone(), hook.secret_env.clone()).await?;
    let (mut body, time) = (json!(notice), Timestamp::now().as_second());
    body["id"] = id.into();
    let headers = vec![
        ("webhook-id", id.to_owned()),
        ("webhook-timestamp", time.to_string()),
        ("webhook-signature", signature(&secret, id, time, &body.to_string())?),
    ];
    post(&Web { headers, tls: [None, None, hook.ca_file.as_deref()], ..Web::to(&hook.url) }, &body).await
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_signature_matches_the_standards_test_vector() {
        let (secret, id) = ("whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw", "msg_p5jXN8AQM9LWM0D4loKWxJek");
        let signature = super::signature(secret, id, 1_614_265_330, r#"{"test": 2432232314}"#);
        assert_eq!(signature.unwrap(), "v1,g0hM9SsE+OTPJTGt/tmIKtSyZlE3uFJELVlNIOLJ1OE=");
    }
}
