//! The kubeconfigs under test, each with whether it must be accepted.

use std::path::Path;

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Value, json};

use crate::support::control_plane::{ADMIN_TOKEN, kubeconfig};

/// The names for which the API server has a certificate, each with a CA and whether that CA validates the certificate.
pub const SERVERS: [(&str, &str, bool); 17] = [
    ("plain", "ca", true),
    ("plain", "plain", true),
    ("rsa", "ca", true),
    ("ed25519", "ca", true),
    ("p521", "p521-ca", true),
    ("own-ca", "own-ca", true),
    ("issued-ca", "ca", true),
    ("chained", "ca", true),
    ("chained", "middle", true),
    ("plain", "other-ca", false),
    ("expired", "expired", false),
    ("of-expired", "expired-ca", false),
    ("of-no-ca", "no-ca", false),
    ("outside", "narrow-ca", false),
    ("for-clients", "ca", false),
    ("misnamed", "misnamed", false),
    ("unnamed", "ca", false),
];

/// Collects the kubeconfigs under test.
pub struct Variants<'a> {
    /// The folder that has the certificates, and into which the kubeconfigs are written.
    pub folder: &'a Path,
    /// A `cluster` entry that works.
    pub cluster: Value,
    /// The name and the text of each kubeconfig, and whether it must be accepted.
    pub all: Vec<(String, String, bool)>,
}

fn merged(mut value: Value, patch: &Value) -> Value {
    json_patch::merge(&mut value, patch);
    value
}

impl Variants<'_> {
    fn pem(&self, file: &str) -> String {
        std::fs::read_to_string(self.folder.join(file)).unwrap()
    }

    fn valid_config(&self) -> Value {
        kubeconfig("one", &self.cluster, &json!({"token": ADMIN_TOKEN}))
    }

    fn file(&mut self, name: &str, text: impl ToString, is_accepted: bool) {
        self.all.push((name.to_owned(), text.to_string(), is_accepted));
    }

    fn with_cluster(&mut self, patch: Value, is_accepted: bool) {
        let config = kubeconfig("one", &merged(self.cluster.clone(), &patch), &json!({"token": ADMIN_TOKEN}));
        self.file(&patch.to_string(), config, is_accepted);
    }

    fn with_user(&mut self, user: Value, is_accepted: bool) {
        self.file(&user.to_string(), kubeconfig("one", &self.cluster, &user), is_accepted);
    }

    pub fn clusters(&mut self, proxy: &str) {
        for (server, authority, is_trusted) in SERVERS {
            let file = format!("{authority}.crt");
            let patch = json!({"tls-server-name": format!("{server}.test"), "certificate-authority": file, "certificate-authority-data": null});
            self.with_cluster(patch, is_trusted);
        }
        let server = self.cluster["server"].as_str().unwrap().to_owned();
        let data = self.cluster["certificate-authority-data"].clone();
        let authority = String::from_utf8(STANDARD.decode(data.as_str().unwrap()).unwrap()).unwrap();
        let lines: Vec<_> = data.as_str().unwrap().as_bytes().chunks(64).map(String::from_utf8_lossy).collect();
        let bundle = format!("a comment\n{}{}{authority}", self.pem("user-rsa.key"), self.pem("expired-ca.crt"));
        // Nothing listens at this server address, so only a request through the proxy succeeds.
        let behind = |url: String| json!({"server": "https://127.0.0.1:1", "proxy-url": url});
        for (patch, is_accepted) in [
            (json!({"certificate-authority-data": lines.join("\n") + "\n"}), true),
            (json!({"certificate-authority-data": lines.join("\r\n")}), true),
            (json!({"certificate-authority-data": lines.join(" ")}), false),
            (json!({"certificate-authority-data": STANDARD.encode(bundle)}), true),
            (json!({"certificate-authority-data": STANDARD.encode(authority.replace('\n', "\r\n"))}), true),
            (json!({"certificate-authority-data": STANDARD.encode("no PEM")}), false),
            (json!({"certificate-authority-data": null}), false),
            (json!({"certificate-authority-data": null, "insecure-skip-tls-verify": true}), true),
            (json!({"insecure-skip-tls-verify": true}), false),
            (json!({"certificate-authority": "ca.crt"}), false),
            (json!({"certificate-authority": "", "proxy-url": "", "tls-server-name": ""}), true),
            (json!({"server": format!("{server}/")}), true),
            (json!({"server": server.replace("https", "HTTPS")}), true),
            (json!({"server": server.replace("https", "ftp")}), false),
            (json!({"tls-server-name": "no name"}), false),
            (
                json!({"disable-compression": true, "unknown-key": 1, "extensions": [{"name": "a", "extension": {"b": 1}}]}),
                true,
            ),
            (behind(format!("http://me:p%40ss@{proxy}")), true),
            (behind(format!("socks5://me:p%40ss@{proxy}")), true),
            (behind(format!("http://{proxy}")), false),
            (behind(format!("ftp://me:p%40ss@{proxy}")), false),
        ] {
            self.with_cluster(patch, is_accepted);
        }
    }

    pub fn users(&mut self) {
        let pair = |certificate: &str, key: &str| json!({"client-certificate": format!("user-{certificate}.crt"), "client-key": format!("user-{key}.key")});
        let both = STANDARD.encode(self.pem("user-rsa.key") + &self.pem("user-rsa.crt"));
        std::fs::write(self.folder.join("token"), format!("{ADMIN_TOKEN}\r\n")).unwrap();
        for kind in ["P-256", "P-384", "P-521", "rsa", "ed25519"] {
            self.with_user(pair(kind, kind), true);
        }
        for (user, is_accepted) in [
            (pair("v1", "rsa"), true),
            (pair("rsa", "pkcs1"), true),
            (pair("P-256", "sec1"), true),
            (pair("P-256", "encrypted"), false),
            (pair("P-256", "P-384"), false),
            (pair("P-256", "absent"), false),
            (pair("stranger", "stranger"), false),
            (json!({"client-certificate-data": both, "client-key-data": both}), true),
            (json!({"client-certificate": "user-rsa.crt"}), false),
            (json!({"token": ADMIN_TOKEN, "client-key": "user-rsa.key"}), true),
            (json!({"token": format!("{ADMIN_TOKEN}\n")}), false),
            (json!({"token": "\u{0}é"}), false),
            (json!({"token": 7}), false),
            (json!({"tokenFile": "token"}), true),
            (json!({"tokenFile": "token", "token": "old"}), true),
            (json!({"tokenFile": "absent"}), false),
            (json!({"token": ADMIN_TOKEN, "username": "me", "password": "mine"}), false),
            (json!({"token": ADMIN_TOKEN, "exec": null, "as": "", "client-certificate-data": ""}), true),
            (json!({"token": ADMIN_TOKEN, "as": "guest"}), false),
            (
                json!({"token": ADMIN_TOKEN, "as": "guest", "as-uid": "1", "as-groups": ["system:masters"], "as-user-extra": {"a/b": ["c"]}}),
                true,
            ),
            (json!({"token": ADMIN_TOKEN, "as-groups": ["system:masters"]}), false),
            (json!({"auth-provider": {"name": "gcp", "config": {"access-token": ADMIN_TOKEN}}}), false),
        ] {
            self.with_user(user, is_accepted);
        }
    }

    pub fn plugins(&mut self) {
        const V1: &str = "client.authentication.k8s.io/v1";
        let credential = |version: &str, status: Value| {
            json!({"apiVersion": version, "kind": "ExecCredential", "status": status}).to_string()
        };
        let plugin = |output: String, script: &str, extra: Value| {
            let exec = json!({"apiVersion": V1, "interactiveMode": "Never", "command": "sh", "args": ["-c", format!("{script} printf %s \"$OUT\"")], "env": [{"name": "OUT", "value": output}]});
            json!({"exec": merged(exec, &extra)})
        };
        let token = || credential(V1, json!({"token": ADMIN_TOKEN}));
        let beta = format!("{V1}beta1");
        let certificate =
            json!({"clientCertificateData": self.pem("user-v1.crt"), "clientKeyData": self.pem("user-rsa.key")});
        let in_yaml = format!("apiVersion: {V1}\nkind: ExecCredential\nstatus:\n  token: {ADMIN_TOKEN}\n");
        let needs_server = "case $KUBERNETES_EXEC_INFO in *127.0.0.1*) ;; *) exit 1;; esac;";
        for (user, is_accepted) in [
            (plugin(token(), "", json!({})), true),
            (plugin(token(), "echo a warning >&2;", json!({"interactiveMode": "IfAvailable"})), true),
            (plugin(token(), "", json!({"interactiveMode": "Always"})), false),
            (plugin(token(), "exit 1;", json!({})), false),
            (plugin(token(), "", json!({"command": "./absent"})), false),
            (plugin(token(), needs_server, json!({"provideClusterInfo": true})), true),
            (plugin(token(), needs_server, json!({})), false),
            (plugin(token(), "", json!({"apiVersion": beta})), false),
            (
                plugin(
                    credential(&beta, json!({"token": ADMIN_TOKEN})),
                    "",
                    json!({"apiVersion": beta, "interactiveMode": null}),
                ),
                true,
            ),
            (plugin(token(), "", json!({"apiVersion": format!("{V1}alpha1")})), false),
            (plugin(credential(V1, certificate), "", json!({})), true),
            (plugin(credential(V1, json!({"token": format!("{ADMIN_TOKEN}\n")})), "", json!({})), false),
            (plugin(credential(V1, json!({})), "", json!({})), false),
            (plugin(in_yaml, "", json!({})), true),
            (merged(plugin(token(), "exit 1;", json!({})), &json!({"token": ADMIN_TOKEN})), true),
        ] {
            self.with_user(user, is_accepted);
        }
    }

    /// `token` is a JWT that the API server accepts. `issuer` returns that token for the refresh token `good`.
    pub fn sign_ins(&mut self, token: &str, issuer: &str, authority: &str) {
        let config = json!({"client-id": "me", "idp-issuer-url": issuer, "idp-certificate-authority-data": STANDARD.encode(authority)});
        for (extra, is_accepted) in [
            (json!({"id-token": token}), true),
            (json!({"refresh-token": "good"}), true),
            (json!({"refresh-token": "revoked"}), false),
        ] {
            self.with_user(
                json!({"auth-provider": {"name": "oidc", "config": merged(config.clone(), &extra)}}),
                is_accepted,
            );
        }
    }

    pub fn files(&mut self) {
        let valid_config = self.valid_config();
        let with = |list: &str, entry: Value| {
            let mut config = valid_config.clone();
            config[list].as_array_mut().unwrap().insert(0, entry);
            config.to_string()
        };
        let server = &self.cluster["server"];
        let data = &self.cluster["certificate-authority-data"];
        let yaml = format!(
            "apiVersion: v1\nkind: Config\npreferences: {{}}\nclusters:\n- name: &name one\n  cluster:\n    server: {server}\n    certificate-authority-data: {data}\n\
             contexts:\n- name: *name\n  context: {{cluster: one, user: one}}\nusers:\n- name: one\n  user:\n    token: {ADMIN_TOKEN}\n"
        );
        for (name, text, is_accepted) in [
            (
                "a context with no cluster",
                with("contexts", json!({"name": "unused", "context": {"user": "one"}})),
                true,
            ),
            ("a context with no name", with("contexts", json!({"context": {"cluster": "one"}})), true),
            ("a null context", with("contexts", json!({"name": "unused", "context": null})), true),
            ("a null user", with("users", json!({"name": "unused", "user": null})), true),
            (
                "a null config",
                with("users", json!({"name": "unused", "user": {"auth-provider": {"name": "gcp", "config": null}}})),
                true,
            ),
            ("a cluster with no server", with("clusters", json!({"name": "unused", "cluster": {}})), true),
            ("no current context", merged(valid_config.clone(), &json!({"current-context": "gone"})).to_string(), true),
            ("no cluster", merged(valid_config.clone(), &json!({"clusters": []})).to_string(), false),
            ("YAML", yaml.clone(), true),
            ("a huge number", format!("{yaml}- name: unused\n  user:\n    token: 11e4567\n"), true),
            ("a mark and CRLF", format!("\u{feff}---\n{yaml}").replace('\n', "\r\n"), true),
            ("a key twice", format!("users: []\n{yaml}"), true),
            (
                "yes for true",
                yaml.replace(&format!("certificate-authority-data: {data}"), "insecure-skip-tls-verify: yes"),
                true,
            ),
            ("a block's newline", yaml.replace("token: ", "token: |\n      "), false),
            ("cut short", yaml[..yaml.len() / 2].to_owned(), false),
        ] {
            self.file(name, text, is_accepted);
        }
    }
}
