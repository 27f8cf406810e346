//! `fleetup login` and `fleetup logout`.

use std::{convert::Infallible, process::Stdio, time::Duration};

use anyhow::{Context, anyhow};
use hyper::{Request, Response, body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{net::TcpListener, sync::mpsc, task::JoinHandle, time::timeout};
use url::Url;

use super::{CliError, CliResult, client::DaemonClient, output, render::count, saved_sign_in, source::DataSource};
use crate::{
    clients::oidc::{hash_base64, random_secret},
    config::settings::Settings,
    domain::{forecast::completion::Completion, types::wait::one_line},
    http::auth::sign_in::sign_in_secret,
};

const BROWSER_TIMEOUT: Duration = Duration::from_mins(10);

fn daemon(settings: &Settings) -> Result<DaemonClient, CliError> {
    match DataSource::find(settings)? {
        DataSource::Daemon(client) => Ok(client),
        DataSource::Store(_) => Err(CliError::usage(anyhow!("give the daemon's URL with --server"))),
    }
}

pub async fn login(settings: &Settings, no_browser: bool) -> CliResult {
    let mut client = daemon(settings)?;
    client.check_safe_for_token(settings).map_err(CliError::usage)?;
    let offer =
        client.sign_in_offer().await?.url.context("this daemon has no `oidc` in its settings; use --token-file")?;
    let url = Url::parse(&offer).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
    let mut url = url.context("the daemon names no valid page to sign in at")?;

    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let (port, verifier) = (listener.local_addr()?.port().to_string(), random_secret());
    url.query_pairs_mut().extend_pairs([("port", port), ("challenge", hash_base64(&verifier))]);
    output::note(format_args!("To sign in, open this page in a browser on this machine:\n{url}"));
    if !no_browser {
        // The URL has been printed, so a browser that does not start is no error.
        let mut browser = std::process::Command::new(std::env::var_os("BROWSER").unwrap_or("xdg-open".into()));
        browser.arg(url.as_str()).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().ok();
    }

    let (mut codes, _server) = receive_codes(listener);
    let code =
        timeout(BROWSER_TIMEOUT, codes.recv()).await.ok().flatten().context("nobody signed in within 10 minutes")?;
    let secret = sign_in_secret(&code.map_err(|refusal| anyhow!(one_line(&refusal)))?, &verifier);
    client.token = Some(secret.clone());
    let caller = client.whoami().await?;
    saved_sign_in::save(&client.url, secret, caller.expires_at.context("the daemon has made no sign-in")?)?;
    output::print(one_line(&format!("Signed in as {}: {}.", caller.name, caller.grants.join("; "))))?;
    Ok(Completion::Done)
}

/// Serves the page to which the daemon sends the browser, and passes on the code or the refusal in its URL.
fn receive_codes(listener: TcpListener) -> (mpsc::UnboundedReceiver<Result<String, String>>, JoinHandle<()>) {
    let (sender, codes) = mpsc::unbounded_channel();
    let server = tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let sender = sender.clone();
            let respond = move |request: Request<Incoming>| {
                let mut pairs = form_urlencoded::parse(request.uri().query().unwrap_or_default().as_bytes());
                if let Some((name, value)) = pairs.find(|(name, _)| name == "code" || name == "error") {
                    sender.send(if name == "code" { Ok(value.into()) } else { Err(value.into()) }).ok();
                }
                let text = "You can close this page, and go back to the terminal.\n".to_owned();
                std::future::ready(Ok::<_, Infallible>(Response::new(text)))
            };
            tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(socket), service_fn(respond)));
        }
    });
    (codes, server)
}

pub async fn logout(settings: &Settings, person: Option<&str>) -> CliResult {
    let mut client = daemon(settings)?;
    if let Some(person) = person {
        let ended = client.revoke(person).await?.ended;
        if ended == 0 {
            return Err(anyhow!("nobody with the name or subject {person:?} is signed in").into());
        }
        output::print(format_args!("Ended {}.", count(ended, "sign-in")))?;
        return Ok(Completion::Done);
    }
    client.token = Some(
        saved_sign_in::secret_for(&client.url).with_context(|| format!("you are not signed in to {}", client.url))?,
    );
    let result = client.sign_out().await;
    saved_sign_in::forget(&client.url)?;
    result.context("the sign-in is gone from this machine, but the daemon has not confirmed its end")?;
    output::print("Signed out.")?;
    Ok(Completion::Done)
}
