//! Headless Chromium.

use fantoccini::{Client, ClientBuilder, Locator};
use hyper_util::client::legacy::connect::HttpConnector;
use serde_json::{Value, json};

use super::{
    lab::TestEnv,
    programs::{self, ProcessGuard},
    wait_until,
};

pub struct Browser {
    client: Client,
    _guard: ProcessGuard,
    _folder: TestEnv,
}

/// `upgrade[data-cluster=a]` is the element with `data-test="upgrade"` and that cluster.
fn selector(hook: &str) -> String {
    let (name, rest) = hook.split_at(hook.find('[').unwrap_or(hook.len()));
    format!("[data-test={name}]{rest}")
}

impl Browser {
    pub async fn open(url: &str) -> Self {
        let (folder, port) = (TestEnv::empty(), programs::free_port());
        let guard = ProcessGuard::start(&folder.path(""), "chromedriver", &[format!("--port={port}")]);
        let args = [
            "--headless",
            // It has no sandbox as root, and sees only the daemon's page.
            "--no-sandbox",
            "--no-proxy-server",
            "--host-resolver-rules=MAP fleetup.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
            "--disable-dev-shm-usage",
            "--disable-gpu",
            "--window-size=1400,1000",
            &format!("--user-data-dir={}", folder.path("profile").display()),
        ];
        let options = json!({"binary": programs::find("chromium"), "args": args});
        let mut builder = ClientBuilder::new(HttpConnector::new());
        builder.capabilities([("goog:chromeOptions".into(), options)].into_iter().collect());
        wait_until(async || tokio::net::TcpStream::connect(("127.0.0.1", port)).await.is_ok(), |is_up| *is_up).await;
        let client = builder.connect(&format!("http://127.0.0.1:{port}")).await.unwrap();
        client.goto(url).await.unwrap();
        Self { client, _guard: guard, _folder: folder }
    }

    pub async fn eval(&self, expression: &str) -> Value {
        self.client.execute(&format!("return {expression}"), Vec::new()).await.unwrap()
    }

    pub async fn wait_for_count(&self, hook: &str, expected: usize) {
        let count = format!("document.querySelectorAll({:?}).length", selector(hook));
        wait_until(async || (hook, self.eval(&count).await), |(_, count)| *count == expected).await;
    }

    /// Waits for such an element with this in its text.
    pub async fn wait_for_text(&self, hook: &str, part: &str) {
        let text = format!("document.querySelector({:?})?.textContent", selector(hook));
        wait_until(
            async || (hook, self.eval(&text).await),
            |(_, text)| text.as_str().is_some_and(|it| it.contains(part)),
        )
        .await;
    }

    pub async fn click(&self, hook: &str) {
        let click = async || self.client.find(Locator::Css(&selector(hook))).await?.click().await;
        wait_until(click, Result::is_ok).await.unwrap();
    }

    pub async fn fill(&self, hook: &str, text: &str) {
        self.wait_for_text(hook, "").await;
        let field = self.client.find(Locator::Css(&selector(hook))).await.unwrap();
        field.clear().await.unwrap();
        field.send_keys(text).await.unwrap();
    }

    /// To whatever has the focus.
    pub async fn press_keys(&self, keys: &str) {
        self.client.active_element().await.unwrap().send_keys(keys).await.unwrap();
    }
}
