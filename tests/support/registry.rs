//! A real image registry on loopback, Debian's `docker-registry`, and a token service for it.

use std::sync::Arc;

use base64::{
    Engine,
    engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD},
};
use http::Request;
use rcgen::{CertificateParams, KeyPair, SigningKey};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use super::{
    http_server::{HttpServer, json_response},
    programs::{ProcessGuard, free_port},
    test_env::http_client,
    wait_until,
};

pub const USER: &str = "puller";
pub const PASSWORD: &str = "a-registry-password";
pub const IDENTITY_TOKEN: &str = "an-identity-token";
/// The bcrypt hash of [`PASSWORD`].
const PASSWORD_HASH: &str = "$2b$04$E8lSikmvXWae3RC3kCsPdue/8sr8DC6Nm2SjNe42XkC4cPij5YIAm";

/// The media types of one family of images.
#[derive(Clone, Copy)]
pub struct MediaTypes {
    index: &'static str,
    manifest: &'static str,
    config: &'static str,
}

pub const OCI: MediaTypes = MediaTypes {
    index: "application/vnd.oci.image.index.v1+json",
    manifest: "application/vnd.oci.image.manifest.v1+json",
    config: "application/vnd.oci.image.config.v1+json",
};
pub const DOCKER: MediaTypes = MediaTypes {
    index: "application/vnd.docker.distribution.manifest.list.v2+json",
    manifest: "application/vnd.docker.distribution.manifest.v2+json",
    config: "application/vnd.docker.container.image.v1+json",
};

pub fn digest_of(content: &str) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(content)))
}

/// A running registry.
pub struct Registry {
    port: u16,
    guard: Option<ProcessGuard>,
    folder: TempDir,
    /// The images, which several registries may share.
    storage: Arc<TempDir>,
    _token_service: Option<HttpServer>,
}

impl Registry {
    /// Starts a registry that speaks plain HTTP, and lets anyone pull and push.
    pub async fn start() -> Self {
        Self::start_with(Arc::new(tempfile::tempdir().unwrap()), json!({}), &[]).await
    }

    /// Starts a second registry with the same images, which asks for [`USER`] and [`PASSWORD`].
    pub async fn copy_with_password(&self) -> Self {
        let settings = json!({"auth": {"htpasswd": {"realm": "test", "path": "htpasswd"}}});
        Self::start_with(self.storage.clone(), settings, &[("htpasswd", &format!("{USER}:{PASSWORD_HASH}\n"))]).await
    }

    /// Starts a second registry with the same images, which asks for a token. Repositories under `public/` are open to
    /// anyone, and the others need [`PASSWORD`] or [`IDENTITY_TOKEN`].
    pub async fn copy_with_tokens(&self) -> Self {
        let key = KeyPair::generate_for(&rcgen::PKCS_RSA_SHA256).unwrap();
        let certificate = CertificateParams::default().self_signed(&key).unwrap();
        let header = json!({"typ": "JWT", "alg": "RS256", "x5c": [STANDARD.encode(certificate.der())]});
        let service = HttpServer::start(false, move |request| {
            std::future::ready(match token_claims(&request) {
                Some(claims) => {
                    let signed = [&header, &claims].map(|part| URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
                    let token = format!("{signed}.{}", URL_SAFE_NO_PAD.encode(key.sign(signed.as_bytes()).unwrap()));
                    let name = if request.method() == "POST" { "access_token" } else { "token" };
                    json_response(200, &json!({name: token}))
                }
                None => json_response(401, &json!({})),
            })
        })
        .await;
        let token = json!({"realm": service.url, "service": "test", "issuer": "test", "rootcertbundle": "issuer.pem"});
        let settings = json!({"auth": {"token": token}});
        let registry = Self::start_with(self.storage.clone(), settings, &[("issuer.pem", &certificate.pem())]).await;
        Self { _token_service: Some(service), ..registry }
    }

    /// Starts a second registry with the same images, which speaks only HTTPS. Also returns its certificate in PEM.
    pub async fn copy_with_tls(&self) -> (Self, String) {
        let identity = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
        let settings = json!({"http": {"tls": {"certificate": "tls.crt", "key": "tls.key"}}});
        let certificate = identity.cert.pem();
        let key = identity.signing_key.serialize_pem();
        let files = [("tls.crt", certificate.as_str()), ("tls.key", key.as_str())];
        (Self::start_with(self.storage.clone(), settings, &files).await, certificate)
    }

    async fn start_with(storage: Arc<TempDir>, extra: Value, files: &[(&str, &str)]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let port = free_port();
        let mut settings = json!({
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": storage.path()}},
            "http": {"addr": format!("127.0.0.1:{port}")},
        });
        json_patch::merge(&mut settings, &extra);
        std::fs::write(folder.path().join("config.yml"), settings.to_string()).unwrap();
        for (name, content) in files {
            std::fs::write(folder.path().join(name), content).unwrap();
        }
        let mut registry = Self { port, guard: None, folder, storage, _token_service: None };
        registry.restart().await;
        registry
    }

    /// The registry's address, as the start of an image's name has it: `127.0.0.1:PORT`.
    pub fn host(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    pub fn stop(&mut self) {
        self.guard = None;
    }

    /// Starts the registry again, with the same address and images, and with an empty log.
    pub async fn restart(&mut self) {
        self.stop();
        let args = ["serve".into(), "config.yml".into()];
        self.guard = Some(ProcessGuard::start(self.folder.path(), "docker-registry", &args));
        wait_until(async || self.log(), |log| log.contains("listening on")).await;
    }

    fn log(&self) -> String {
        std::fs::read_to_string(self.folder.path().join("docker-registry.log")).unwrap()
    }

    /// The requests that fleetup has sent, such as `HEAD /v2/shop/cart/manifests/1.1.0`.
    pub fn requests(&self) -> Vec<String> {
        let log = self.log();
        let lines = log.lines().filter(|line| line.starts_with("127.0.0.1") && line.contains("\"fleetup/"));
        lines.map(|line| line.split('"').nth(1).unwrap().trim_end_matches(" HTTP/1.1").to_owned()).collect()
    }

    /// Pushes a new build under the tag, as an OCI index of two platforms, and returns the index's digest.
    pub async fn push(&self, repository: &str, tag: &str) -> String {
        self.push_index(repository, tag, OCI).await
    }

    pub async fn push_index(&self, repository: &str, tag: &str, types: MediaTypes) -> String {
        let mut manifests = Vec::new();
        for architecture in ["amd64", "arm64"] {
            let manifest = self.new_manifest(repository, types).await;
            let digest = self.put_manifest(repository, &digest_of(&manifest), types.manifest, &manifest).await;
            let platform = json!({"os": "linux", "architecture": architecture});
            manifests.push(
                json!({"mediaType": types.manifest, "digest": digest, "size": manifest.len(), "platform": platform}),
            );
        }
        let index = json!({"schemaVersion": 2, "mediaType": types.index, "manifests": manifests});
        self.put_manifest(repository, tag, types.index, &index.to_string()).await
    }

    /// Pushes a new build for one platform under the tag, and returns the manifest's digest.
    pub async fn push_manifest(&self, repository: &str, tag: &str, types: MediaTypes) -> String {
        self.put_manifest(repository, tag, types.manifest, &self.new_manifest(repository, types).await).await
    }

    /// Uploads a configuration that no other image has, and returns a manifest with no layers for it.
    async fn new_manifest(&self, repository: &str, types: MediaTypes) -> String {
        let config = json!({"os": "linux", "author": fastrand::u64(..).to_string()}).to_string();
        let uploads = format!("http://{}/v2/{repository}/blobs/uploads/", self.host());
        let upload = http_client().post(uploads).send().await.unwrap().error_for_status().unwrap();
        let request = http_client().put(upload.headers()["location"].to_str().unwrap());
        let request = request.query(&[("digest", digest_of(&config))]).body(config.clone());
        request.send().await.unwrap().error_for_status().unwrap();
        let config = json!({"mediaType": types.config, "digest": digest_of(&config), "size": config.len()});
        json!({"schemaVersion": 2, "mediaType": types.manifest, "config": config, "layers": []}).to_string()
    }

    async fn put_manifest(&self, repository: &str, reference: &str, media_type: &str, manifest: &str) -> String {
        let request = http_client().put(format!("http://{}/v2/{repository}/manifests/{reference}", self.host()));
        let request = request.header("content-type", media_type).body(manifest.to_owned());
        request.send().await.unwrap().error_for_status().unwrap();
        digest_of(manifest)
    }
}

/// The claims of the token that the request gets, or `None` if its credentials are wrong.
fn token_claims(request: &Request<String>) -> Option<Value> {
    let form = request.uri().query().unwrap_or(request.body());
    let parameter = |name| form_urlencoded::parse(form.as_bytes()).find(|(key, _)| key == name).map(|(_, value)| value);
    let basic = format!("Basic {}", STANDARD.encode(format!("{USER}:{PASSWORD}")));
    let is_signed_in = match (request.headers().get("authorization"), parameter("refresh_token")) {
        (None, None) => false,
        (Some(header), None) if *header == basic => true,
        (None, Some(token)) if token == IDENTITY_TOKEN && parameter("grant_type")? == "refresh_token" => true,
        _ => return None,
    };
    let scope = parameter("scope")?;
    let name = scope.split(':').nth(1)?;
    let actions = if is_signed_in || name.starts_with("public/") { vec!["pull"] } else { vec![] };
    let now = jiff::Timestamp::now().as_second();
    let access = json!([{"type": "repository", "name": name, "actions": actions}]);
    Some(json!({"iss": "test", "aud": parameter("service")?, "nbf": now - 60, "exp": now + 300, "access": access}))
}
