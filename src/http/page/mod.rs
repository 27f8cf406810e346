//! The web page. Its files hold no data, so they need no token; the API that the page calls does.

use actix_web::{Error, HttpResponse, http::StatusCode, web::Path};

use super::error::json_error;

/// Only the page's own scripts and styles can run, whatever text a cluster gets onto the page.
const CONTENT_SECURITY_POLICY: &str = "default-src 'self'; frame-ancestors 'none'; base-uri 'none'; form-action 'none'";

macro_rules! files {
    ($($name:literal),* $(,)?) => { &[$(($name, include_str!($name))),*] };
}

const ASSETS: &[(&str, &str)] = files![
    "api.js",
    "attention.js",
    "base.css",
    "commands.js",
    "detail.js",
    "dom.js",
    "events.js",
    "filters.js",
    "fleet.js",
    "format.js",
    "grid.js",
    "icons.svg",
    "inventory.js",
    "keys.js",
    "live.js",
    "login.js",
    "logo.svg",
    "main.js",
    "state.js",
    "status.js",
    "steer.js",
    "timeline.js",
    "views.css",
    "widgets.js"
];

fn text_response(content_type: &str, text: &'static str) -> HttpResponse {
    HttpResponse::Ok()
        .content_type(format!("{content_type}; charset=utf-8"))
        .insert_header(("Content-Security-Policy", CONTENT_SECURITY_POLICY))
        .body(text)
}

pub async fn index() -> HttpResponse {
    text_response("text/html", include_str!("index.html"))
}

pub async fn asset(name: Path<String>) -> Result<HttpResponse, Error> {
    let (name, text) = ASSETS
        .iter()
        .find(|(known, _)| **known == *name)
        .ok_or_else(|| json_error(StatusCode::NOT_FOUND, "no such file"))?;
    let content_type = match name.rsplit('.').next() {
        Some("js") => "text/javascript",
        Some("css") => "text/css",
        _ => "image/svg+xml",
    };
    Ok(text_response(content_type, text))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    #[test]
    fn every_file_of_the_page_is_in_the_binary() {
        let folder = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src/http/page")).unwrap();
        let on_disk: BTreeSet<_> = folder.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        // Only the type checker reads types.js.
        let served = super::ASSETS
            .iter()
            .map(|(name, _)| *name)
            .chain(["index.html", "types.js", "mod.rs"])
            .map(String::from)
            .collect();
        assert_eq!(on_disk, served);
    }
}
