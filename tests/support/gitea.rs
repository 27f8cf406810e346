//! A real Gitea on loopback. Tests share the server, with a user for each test.

use std::{
    fs,
    os::unix::fs::chown,
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use super::{
    programs::{ProcessGuard, find, free_port},
    test_env::http_client,
};

pub const PASSWORD: &str = "a-gitea-password";
const ADMINISTRATOR: &str = "administrator";
const NOBODY: u32 = 65534;

struct Server {
    url: String,
    folder: PathBuf,
    _guards: [ProcessGuard; 2],
}

/// A user of the shared server, whose repositories and packages are private.
pub struct GiteaUser {
    /// The server's URL.
    pub url: &'static str,
    folder: &'static Path,
    pub name: String,
    pub token: String,
}

fn settings(folder: &Path, port: u16, user: &str) -> String {
    format!(
        "RUN_USER = {user}\nWORK_PATH = {}\n\
         [server]\nHTTP_ADDR = 127.0.0.1\nHTTP_PORT = {port}\nROOT_URL = http://127.0.0.1:{port}/\nDISABLE_SSH = true\nOFFLINE_MODE = true\n\
         [database]\nDB_TYPE = sqlite3\nSQLITE_JOURNAL_MODE = WAL\nSQLITE_TIMEOUT = 20000\n\
         [security]\nINSTALL_LOCK = true\nPASSWORD_HASH_ALGO = pbkdf2_v1\n\
         [service]\nDEFAULT_USER_VISIBILITY = private\nREQUIRE_SIGNIN_VIEW = true\n\
         [api]\nMAX_RESPONSE_ITEMS = 3\n\
         [actions]\nENABLED = false\n[cron.update_checker]\nENABLED = false\n[log]\nLEVEL = Warn\n",
        folder.display()
    )
}

impl Server {
    async fn start() -> Self {
        let folder = tempfile::Builder::new().prefix("fleetup-gitea-").tempdir().unwrap().keep();
        let port = free_port();
        let owner = rustix::process::geteuid().is_root().then_some(NOBODY);
        let own_name = String::from_utf8(Command::new("id").arg("-un").output().unwrap().stdout).unwrap();
        let user = if owner.is_some() { "nobody" } else { own_name.trim() };
        fs::write(folder.join("app.ini"), settings(&folder, port, user)).unwrap();
        for path in [folder.clone(), folder.join("app.ini")] {
            chown(path, owner, owner).unwrap();
        }
        let mut command = vec![format!("HOME={}", folder.display()), format!("USER={user}")];
        command.extend([
            find("gitea").display().to_string(),
            "--config".into(),
            folder.join("app.ini").display().to_string(),
        ]);
        let create = format!(
            "admin user create --admin --username {ADMINISTRATOR} --password {PASSWORD} --email admin@fleetup.test --must-change-password=false"
        );
        for args in ["migrate", &create] {
            let output =
                Command::new("env").args(&command).args(args.split(' ')).current_dir(&folder).output().unwrap();
            assert!(output.status.success(), "gitea {args}: {output:?}");
        }
        command.push("web".into());
        let guards = [ProcessGuard::remove_later(&folder), ProcessGuard::start(&folder, "env", &command)];
        let url = format!("http://127.0.0.1:{port}");
        for _ in 0..1500 {
            if http_client().get(format!("{url}/api/healthz")).send().await.is_ok() {
                return Self { url, folder, _guards: guards };
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        panic!("Gitea did not start: {}", fs::read_to_string(folder.join("env.log")).unwrap());
    }
}

/// Sends a request that must succeed, and returns its JSON, or null if it has none.
pub async fn expect_success(request: RequestBuilder) -> Value {
    let response = request.send().await.unwrap();
    let (status, url) = (response.status(), response.url().clone());
    let body = response.text().await.unwrap();
    assert!(status.is_success(), "{url}: {status} {body}");
    serde_json::from_str(&body).unwrap_or_default()
}

impl GiteaUser {
    pub async fn create() -> Self {
        static SERVER: OnceCell<Server> = OnceCell::const_new();
        let Server { url, folder, .. } = SERVER.get_or_init(Server::start).await;
        let name = format!("team{:08x}", fastrand::u32(..));
        let user = json!({"username": name, "email": format!("{name}@fleetup.test"), "password": PASSWORD, "must_change_password": false});
        let create = http_client().post(format!("{url}/api/v1/admin/users")).basic_auth(ADMINISTRATOR, Some(PASSWORD));
        expect_success(create.json(&user)).await;
        let create = http_client().post(format!("{url}/api/v1/users/{name}/tokens")).basic_auth(&name, Some(PASSWORD));
        let token = expect_success(create.json(&json!({"name": "test", "scopes": ["all"]}))).await;
        Self { url, folder, name, token: token["sha1"].as_str().unwrap().to_owned() }
    }

    /// Where the server keeps one of the user's repositories.
    pub fn repository_folder(&self, name: &str) -> PathBuf {
        self.folder.join(format!("data/gitea-repositories/{}/{name}.git", self.name))
    }

    /// `path` is below the server's root.
    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        http_client().request(method, format!("{}/{path}", self.url)).bearer_auth(&self.token)
    }

    /// Calls the API. `path` is below `/api/v1`.
    pub async fn call(&self, method: Method, path: &str, body: Value) -> Value {
        let request = self.request(method, &format!("api/v1/{path}"));
        expect_success(if body.is_null() { request } else { request.json(&body) }).await
    }

    /// Creates a private repository with one commit on `main`, and returns its path in the API.
    pub async fn create_repository(&self, name: &str) -> String {
        let repository = json!({"name": name, "private": true, "auto_init": true, "default_branch": "main"});
        self.call(Method::POST, "user/repos", repository).await;
        format!("repos/{}/{name}", self.name)
    }
}
