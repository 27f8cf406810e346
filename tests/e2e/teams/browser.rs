//! Signing in with a real browser, at a real Gitea.

use reqwest::Method;
use serde_json::json;

use super::SharedFleet;
use crate::support::{
    browser::Browser,
    gitea::{GiteaUser, PASSWORD},
    issuer::API_AUDIENCE,
    wait_until,
};

/// Runs a script on Gitea's page, once that page has the element.
async fn on_gitea(browser: &Browser, selector: &str, script: &str) {
    let script = format!("(element => element && ({script}, true))(document.querySelector({selector:?}))");
    wait_until(
        async || (browser.eval(&script).await, browser.eval("document.body?.innerText").await),
        |(done, _)| *done == true,
    )
    .await;
}

#[tokio::test]
async fn a_person_signs_in_approves_their_own_rollout_is_refused_another_teams_and_signs_out() {
    let fleet = SharedFleet::new(json!(true)).await;
    let user = GiteaUser::create().await;
    let group = format!("shop-{}", user.name);
    user.call(Method::POST, "orgs", json!({"username": group})).await;
    let redirect = format!("{}/auth/callback", fleet.url());
    let application = json!({"name": "fleetup", "redirect_uris": [redirect], "confidential_client": true});
    let application = user.call(Method::POST, "user/applications/oauth2", application).await;
    fleet.env.write("sso.secret", application["client_secret"].as_str().unwrap());
    let discovery = user.request(Method::GET, ".well-known/openid-configuration").send().await.unwrap();
    let issuer = discovery.json::<serde_json::Value>().await.unwrap()["issuer"].take();
    let oidc =
        format!(r#"issuer = {issuer}, client_id = {}, client_secret_file = "sso.secret""#, application["client_id"]);
    let machines = format!(r#"issuer = "{}", audience = "{API_AUDIENCE}""#, fleet.issuer.url);
    fleet.write_settings(&oidc, &group, &machines, r#"sub = "job""#);
    // The team may look at the other team's rollout.
    fleet.env.write("settings.toml", fleet.env.read("settings.toml").replace("auditors", &group));
    let _daemon = fleet.start().await;

    let browser = Browser::open(&format!("{}/#cluster=shopone", fleet.url())).await;
    browser.click("sign-in").await;
    let fill =
        format!("element.value = {:?}, element.form.password.value = {PASSWORD:?}, element.form.submit()", user.name);
    on_gitea(&browser, "input[name=user_name]", &fill).await;
    on_gitea(&browser, "#authorize-app", "element.click()").await;
    browser.wait_for_text("detail", "shopone").await;
    assert_eq!(browser.eval("document.cookie.includes('fleetup')").await, false);

    browser.click("close-detail").await;
    browser.click("approve[data-rollout=bank-cart]").await;
    browser.click("confirm").await;
    browser.wait_for_text("error", "has no grant with the role operator for the rollout bank-cart").await;
    browser.click("cancel").await;
    browser.click("approve[data-rollout=shop-cart]").await;
    browser.click("confirm").await;
    browser.wait_for_text("approvals", &format!("user {}", user.name)).await;
    fleet.wait_for_status(|status| status.contains(r#""phase":"Upgraded""#)).await;
    fleet.members[1].assert_untouched().await;

    browser.eval("location.hash = 'cluster=shopone'").await;
    browser.wait_for_text("undo", "fleetup rollback shop-cart --cluster shopone").await;
    browser.click("close-detail").await;
    browser.click("sign-out").await;
    browser.wait_for_text("sign-in", "Sign in").await;
}
