//! Headless Chromium, driven through WebDriver.

use fantoccini::{Client, ClientBuilder, Locator};
use hyper_util::client::legacy::connect::HttpConnector;
use serde_json::{Value, json};

use super::{
    programs::{self, ProcessGuard},
    test_env::TestEnv,
    wait_until,
};

/// A browser with one open page. Its methods find elements by their `data-test` attribute.
pub struct Browser {
    client: Client,
    _guard: ProcessGuard,
    _folder: TestEnv,
}

/// The CSS selector for a test id: `upgrade[data-cluster=a]` is the element with `data-test="upgrade"` and that
/// cluster.
fn selector(test_id: &str) -> String {
    let (name, rest) = test_id.split_at(test_id.find('[').unwrap_or(test_id.len()));
    format!("[data-test={name}]{rest}")
}

impl Browser {
    pub async fn open(url: &str) -> Self {
        let folder = TestEnv::empty();
        let port = programs::free_port();
        let guard = ProcessGuard::start(&folder.path(""), "chromedriver", &[format!("--port={port}")]);
        let args = [
            "--headless",
            // Chromium's sandbox does not work as root. The browser loads only the daemon's page.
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

    pub async fn wait_for_count(&self, test_id: &str, expected: usize) {
        let count = format!("document.querySelectorAll({:?}).length", selector(test_id));
        wait_until(async || (test_id, self.eval(&count).await), |(_, count)| *count == expected).await;
    }

    /// Waits for an element with this test id whose text contains `part`.
    pub async fn wait_for_text(&self, test_id: &str, part: &str) {
        let text = format!("document.querySelector({:?})?.textContent", selector(test_id));
        wait_until(
            async || (test_id, self.eval(&text).await),
            |(_, text)| text.as_str().is_some_and(|text| text.contains(part)),
        )
        .await;
    }

    pub async fn click(&self, test_id: &str) {
        let click = async || self.client.find(Locator::Css(&selector(test_id))).await?.click().await;
        wait_until(click, Result::is_ok).await.unwrap();
    }

    pub async fn fill(&self, test_id: &str, text: &str) {
        self.wait_for_text(test_id, "").await;
        let field = self.client.find(Locator::Css(&selector(test_id))).await.unwrap();
        field.clear().await.unwrap();
        field.send_keys(text).await.unwrap();
    }

    /// Sends keys to the element that has the focus.
    pub async fn press_keys(&self, keys: &str) {
        self.client.active_element().await.unwrap().send_keys(keys).await.unwrap();
    }
}
