//! Finds a repository's place in its forge's API, from the address that `git` uses.

use reqwest::Url;

use super::ForgeKind;

/// The root of a forge's API, and a repository there.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ForgeAddress {
    pub api: String,
    /// Such as `corp/fleet`.
    pub repository: String,
}

impl ForgeAddress {
    /// `api` and `repository` replace what `git_address` implies. `None` if a part is still unknown.
    pub fn of(kind: ForgeKind, git_address: &str, api: Option<&str>, repository: Option<&str>) -> Option<Self> {
        let (origin, path) = split_address(git_address)?;
        let path = path.trim_matches('/').trim_end_matches(".git");
        // GitLab has nested groups. The other forges may be served under a path.
        let owner_start =
            path.rmatch_indices('/').nth(1).filter(|_| kind != ForgeKind::GitLab).map_or(0, |(at, _)| at + 1);
        let (prefix, own_path) = path.split_at(owner_start);
        let implied_api = origin.map(|origin| match kind {
            ForgeKind::GitHub if origin == "https://github.com" => "https://api.github.com".to_owned(),
            ForgeKind::GitHub => format!("{origin}/{prefix}api/v3"),
            ForgeKind::GitLab => format!("{origin}/api/v4"),
            ForgeKind::Gitea => format!("{origin}/{prefix}api/v1"),
        });
        let api = api.map(|api| api.trim_end_matches('/').to_owned()).or(implied_api)?;
        Some(Self {
            api,
            repository: Some(repository.unwrap_or(own_path)).filter(|path| path.contains('/'))?.to_owned(),
        })
    }
}

/// The origin of the server's web pages, which a folder does not have, and the repository's path.
fn split_address(address: &str) -> Option<(Option<String>, String)> {
    if !address.contains("://") {
        return Some(match address.split_once(':').filter(|(host, _)| !host.contains('/')) {
            Some((host, path)) => (Some(format!("https://{}", host.rsplit('@').next()?)), path.to_owned()),
            None => (None, address.to_owned()),
        });
    }
    let url = Url::parse(address).ok()?;
    let origin = match url.scheme() {
        "http" | "https" => Some(url.origin().ascii_serialization()),
        _ => url.host_str().map(|host| format!("https://{host}")),
    };
    Some((origin, url.path().to_owned()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_api_follows_from_an_address_for_https_or_ssh() {
        for (kind, address, expected) in [
            (ForgeKind::GitHub, "git@github.com:corp/fleet.git", "https://api.github.com corp/fleet"),
            (ForgeKind::GitHub, "https://git.test/corp/fleet/", "https://git.test/api/v3 corp/fleet"),
            (
                ForgeKind::GitLab,
                "ssh://git@git.test:2222/corp/infra/fleet.git",
                "https://git.test/api/v4 corp/infra/fleet",
            ),
            (
                ForgeKind::Gitea,
                "http://git.test:3000/gitea/corp/fleet.git",
                "http://git.test:3000/gitea/api/v1 corp/fleet",
            ),
        ] {
            let ForgeAddress { api, repository } = ForgeAddress::of(kind, address, None, None).unwrap();
            assert_eq!(format!("{api} {repository}"), expected);
        }
        assert_eq!(ForgeAddress::of(ForgeKind::Gitea, "/srv/corp/fleet.git", None, None), None);
    }
}
