//! A stand-in OpenID Connect provider with its own key, for the tokens that no real provider would issue. It signs in
//! whoever the test has named, with no form.

use std::{
    collections::HashMap,
    future::ready,
    sync::{Arc, Mutex},
};

use http::{Request, Response};
use jsonwebtoken::{Algorithm, EncodingKey, Header, jwk::Jwk};
use serde_json::{Value, json};

use super::http_server::{HttpServer, json_response};

pub const CLIENT_ID: &str = "fleetup-page";
pub const API_AUDIENCE: &str = "fleetup-api";

/// A running provider.
pub struct Issuer {
    pub url: String,
    state: Arc<Mutex<IssuerState>>,
    _server: HttpServer,
}

struct IssuerState {
    url: String,
    key: EncodingKey,
    is_down: bool,
    next_person: Value,
    /// The claims of the ID token for each unused code.
    codes: HashMap<String, Value>,
}

impl IssuerState {
    fn sign(&self, claims: &Value) -> String {
        let mut all = json!({"iss": self.url, "aud": API_AUDIENCE, "sub": "job", "exp": jiff::Timestamp::now().as_second() + 600});
        json_patch::merge(&mut all, claims);
        jsonwebtoken::encode(&Header::new(Algorithm::ES256), &all, &self.key).unwrap()
    }

    fn respond(&mut self, request: &Request<String>) -> Response<String> {
        let fields = request.uri().query().unwrap_or(request.body());
        let fields: HashMap<_, _> = form_urlencoded::parse(fields.as_bytes()).into_owned().collect();
        let url = &self.url;
        match request.uri().path() {
            _ if self.is_down => json_response(503, &json!({})),
            "/.well-known/openid-configuration" => {
                let [keys, authorize, token] = ["keys", "authorize", "token"].map(|path| format!("{url}/{path}"));
                let document = json!({"issuer": url, "jwks_uri": keys, "authorization_endpoint": authorize, "token_endpoint": token});
                json_response(200, &document)
            }
            "/keys" => {
                json_response(200, &json!({"keys": [Jwk::from_encoding_key(&self.key, Algorithm::ES256).unwrap()]}))
            }
            "/authorize" => {
                let code = fastrand::u64(..).to_string();
                let mut claims = json!({"aud": fields["client_id"], "nonce": fields["nonce"]});
                json_patch::merge(&mut claims, &self.next_person);
                self.codes.insert(code.clone(), claims);
                let location = format!("{}?code={code}&state={}", fields["redirect_uri"], fields["state"]);
                Response::builder().status(302).header("location", location).body(String::new()).unwrap()
            }
            _ => match self.codes.remove(&fields["code"]) {
                Some(claims) => json_response(200, &json!({"id_token": self.sign(&claims)})),
                None => json_response(400, &json!({"error": "invalid_grant"})),
            },
        }
    }
}

impl Issuer {
    pub async fn start() -> Self {
        fleetup::install_crypto_provider();
        let key = EncodingKey::from_ec_der(
            &rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap().serialize_der(),
        );
        let state =
            IssuerState { url: String::new(), key, is_down: false, next_person: json!({}), codes: HashMap::new() };
        let state = Arc::new(Mutex::new(state));
        let shared = state.clone();
        let server = HttpServer::start(false, move |request| ready(shared.lock().unwrap().respond(&request))).await;
        state.lock().unwrap().url.clone_from(&server.url);
        Self { url: server.url.clone(), state, _server: server }
    }

    /// A machine's token. `claims` is merged over valid ones.
    pub fn token(&self, claims: &Value) -> String {
        self.state.lock().unwrap().sign(claims)
    }

    /// Makes the provider call itself by the URL of a proxy in front of it.
    pub fn advertise(&self, url: &str) {
        self.state.lock().unwrap().url = url.to_owned();
    }

    pub fn set_down(&self, is_down: bool) {
        self.state.lock().unwrap().is_down = is_down;
    }

    pub fn set_next_person(&self, claims: Value) {
        self.state.lock().unwrap().next_person = claims;
    }
}
