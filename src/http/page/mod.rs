//! The web page. Its files hold no data, so they are open; the API behind it is not.

use actix_web::{Error, HttpResponse, http::StatusCode, web::Path};

use super::problem;

/// No script or style but our own files can run, whatever text a cluster gets onto the page.
const POLICY: &str = "default-src 'self'; frame-ancestors 'none'; base-uri 'none'; form-action 'none'";

macro_rules! files {
    ($($name:literal),* $(,)?) => { &[$(($name, include_str!($name))),*] };
}

const ASSETS: &[(&str, &str)] = files![
    "api.js",
    "attention.js",
    "base.css",
    "detail.js",
    "dom.js",
    "events.js",
    "filters.js",
    "fleet.js",
    "format.js",
    "grid.js",
    "keys.js",
    "live.js",
    "login.js",
    "logo.svg",
    "main.js",
    "marks.svg",
    "offers.js",
    "parts.js",
    "state.js",
    "steer.js",
    "timeline.js",
    "views.css"
];

fn serve(kind: &str, text: &'static str) -> HttpResponse {
    HttpResponse::Ok()
        .content_type(format!("{kind}; charset=utf-8"))
        .insert_header(("Content-Security-Policy", POLICY))
        .body(text)
}

pub async fn index() -> HttpResponse {
    serve("text/html", include_str!("index.html"))
}

pub async fn asset(name: Path<String>) -> Result<HttpResponse, Error> {
    let (name, text) = ASSETS
        .iter()
        .find(|(known, _)| **known == *name)
        .ok_or_else(|| problem(StatusCode::NOT_FOUND, "no such file"))?;
    Ok(serve(
        match name.rsplit('.').next() {
            Some("js") => "text/javascript",
            Some("css") => "text/css",
            _ => "image/svg+xml",
        },
        text,
    ))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    #[test]
    fn every_file_of_the_page_is_in_the_binary() {
        let folder = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src/http/page")).unwrap();
        let there: BTreeSet<_> = folder.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        // Only the type checker reads types.js.
        let served =
            super::ASSETS.iter().map(|(name, _)| *name).chain(["index.html", "types.js"]).map(String::from).collect();
        assert_eq!(there, served);
    }
}
