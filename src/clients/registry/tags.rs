//! Lists the tags of a repository, page by page.

use reqwest::Method;
use serde::Deserialize;

use super::{error::RegistryError, session::RegistrySession};
use crate::util::http::next_page;

/// The largest page that Amazon ECR allows.
const FIRST_QUERY: &str = "n=1000";
const MAX_TAGS: usize = 500_000;
const MAX_PAGES: usize = 5000;

#[derive(Deserialize)]
struct TagList {
    /// Null in a repository whose tags have all been deleted.
    #[serde(deserialize_with = "Option::deserialize")]
    tags: Option<Vec<String>>,
}

/// All tags, in no particular order. If any page fails, so does the whole list.
pub async fn list_tags(session: &mut RegistrySession) -> Result<Vec<String>, RegistryError> {
    let mut tags = Vec::new();
    let mut query = FIRST_QUERY.to_owned();
    for _ in 0..MAX_PAGES {
        let response = session.request(Method::GET, &["tags", "list"], Some(&query), "application/json").await?;
        let page: TagList = serde_json::from_slice(&response.body).map_err(|_| RegistryError::NotATagList)?;
        let page = page.tags.unwrap_or_default();
        // Gitea links from its last page to an empty one. Only the link's query is used, so no other host is asked.
        let next = next_page(&response.headers).filter(|_| !page.is_empty());
        tags.extend(page);
        match next {
            None => return Ok(tags),
            Some(_) if tags.len() > MAX_TAGS => break,
            Some(link) => link.split_once('?').ok_or(RegistryError::InvalidUrl("next page"))?.1.clone_into(&mut query),
        }
    }
    Err(RegistryError::TooManyTags(MAX_TAGS))
}
