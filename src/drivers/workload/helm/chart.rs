//! Fetches a chart once for the whole fleet. Every cluster then gets the same archive, and an outage of the repository
//! cannot fail an upgrade half-way.

use std::{
    collections::BTreeMap,
    fmt, fs,
    io::{self, Read},
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use futures::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use tokio::{task::spawn_blocking, time::timeout};
use url::Url;
use walkdir::WalkDir;

use super::{
    HelmDriver,
    archive::Chart,
    cli::{self, Helm},
};
use crate::{
    domain::types::{
        version::Version,
        wait::{Reason, Wait},
    },
    util::file_stamp::FileStamp,
};

const MAX_ARCHIVE_BYTES: u64 = 32 << 20;
const MAX_FOLDER_ENTRIES: usize = 20_000;
const RETRY_AFTER_FAILURE: Duration = Duration::from_secs(5);
/// A repository that hangs may delay a cluster's probe only once. Later probes wait this long, and use the last result.
const MAX_WAIT_FOR_REFRESH: Duration = Duration::from_secs(3);
const KEEP_UNUSED_FOR: Duration = Duration::from_hours(24);

type FetchResult = Result<Arc<Chart>, Wait>;

static CACHE: Mutex<BTreeMap<ChartRequest, CacheEntry>> = Mutex::new(BTreeMap::new());

/// Where a chart comes from.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum ChartSource {
    Repository {
        url: String,
        name: String,
    },
    /// An `oci://` reference, or the URL of an archive.
    Url {
        url: String,
        is_plain_http: bool,
    },
    /// A repository that `helm repo add` has registered, perhaps with credentials.
    Alias {
        alias: String,
        name: String,
    },
    /// A folder or an archive on this machine.
    Path(PathBuf),
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct ChartRequest {
    helm: Helm,
    source: ChartSource,
    version: String,
}

struct CacheEntry {
    last: Option<(FetchResult, Instant)>,
    running: Option<Shared<BoxFuture<'static, ()>>>,
    /// For a chart on this machine, the stamps of its files.
    stamps: Vec<FileStamp>,
    used_at: Instant,
}

fn cache() -> MutexGuard<'static, BTreeMap<ChartRequest, CacheEntry>> {
    CACHE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The chart with this version. It is fetched again if it is older than `max_age`, or if its local files have changed.
pub async fn get(driver: &HelmDriver, version: &Version, max_age: Duration) -> FetchResult {
    let request =
        ChartRequest { helm: Helm::of(driver), source: ChartSource::of(driver), version: version.to_string() };
    let stamps = match request.source.clone() {
        ChartSource::Path(path) => spawn_blocking(move || stamps_in(&path)).await.unwrap_or_default(),
        _ => Vec::new(),
    };
    let (running, has_result) = start_if_due(&request, stamps, max_age);
    if let Some(running) = running {
        timeout(if has_result { MAX_WAIT_FOR_REFRESH } else { Duration::MAX }, running).await.ok();
    }
    let last = cache().get(&request).and_then(|entry| entry.last.clone());
    let is_being_fetched = || Err(Wait::new(Reason::InProgress, format!("{request} is being fetched")));
    last.map_or_else(is_being_fetched, |(result, _)| result)
}

fn stamps_in(path: &Path) -> Vec<FileStamp> {
    let entries = WalkDir::new(path).follow_links(true).sort_by_file_name().into_iter().take(MAX_FOLDER_ENTRIES);
    entries.flatten().map(|entry| FileStamp::of(entry.path())).collect()
}

/// Returns the fetch that is running, and whether there is an earlier result.
fn start_if_due(
    request: &ChartRequest,
    stamps: Vec<FileStamp>,
    max_age: Duration,
) -> (Option<Shared<BoxFuture<'static, ()>>>, bool) {
    let mut cache = cache();
    cache.retain(|_, entry| entry.used_at.elapsed() < KEEP_UNUSED_FOR);
    let new_entry = || CacheEntry { last: None, running: None, stamps: Vec::new(), used_at: Instant::now() };
    let entry = cache.entry(request.clone()).or_insert_with(new_entry);
    entry.used_at = Instant::now();
    if entry.running.is_none() && entry.stamps != stamps {
        entry.stamps = stamps;
        entry.last = None;
    }
    let is_due = match &entry.last {
        None => true,
        Some((Ok(_), at)) => at.elapsed() >= max_age,
        Some((Err(_), at)) => at.elapsed() >= RETRY_AFTER_FAILURE,
    };
    if is_due && entry.running.is_none() {
        // The fetch is a task of its own, because the probe that starts it may be cancelled.
        entry.running = Some(tokio::spawn(fetch_into_cache(request.clone())).map(drop).boxed().shared());
    }
    (entry.running.clone(), entry.last.is_some())
}

async fn fetch_into_cache(request: ChartRequest) {
    let fetched = request.fetch().await;
    if let Some(entry) = cache().get_mut(&request) {
        let result = match (fetched, entry.last.take()) {
            (Err(wait), Some((Ok(earlier), _))) if wait.reason == Reason::Unreachable => Ok(earlier),
            (fetched, _) => fetched,
        };
        entry.last = Some((result, Instant::now()));
        entry.running = None;
    }
}

impl ChartSource {
    fn of(driver: &HelmDriver) -> Self {
        let chart = driver.chart.to_string();
        let is_plain_http = driver.plain_http;
        match driver.repo.as_deref() {
            Some(repo) if repo.starts_with("oci://") => {
                Self::Url { url: format!("{}/{chart}", repo.trim_end_matches('/')), is_plain_http }
            }
            Some(repo) => Self::Repository { url: repo.to_owned(), name: chart },
            None if chart.contains("://") => Self::Url { url: chart, is_plain_http },
            None => {
                let path = driver.folder().join(&chart);
                let is_local = |first: &str| first.is_empty() || driver.folder().join(first).exists();
                match chart.split_once('/') {
                    Some((alias, name)) if !is_local(alias) && !name.contains('/') => {
                        Self::Alias { alias: alias.to_owned(), name: name.to_owned() }
                    }
                    _ => Self::Path(path),
                }
            }
        }
    }
}

impl fmt::Display for ChartRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let version = &self.version;
        match &self.source {
            ChartSource::Repository { url, name } => write!(f, "the chart {name} {version} from {url}"),
            ChartSource::Url { url, .. } => write!(f, "the chart {url} {version}"),
            ChartSource::Alias { alias, name } => {
                write!(f, "the chart {name} {version} from Helm's repository {alias} (there is no folder {alias})")
            }
            ChartSource::Path(path) => write!(f, "the chart {}", path.display()),
        }
    }
}

impl ChartRequest {
    async fn fetch(&self) -> FetchResult {
        let invalid = |cause: io::Error| Wait::new(Reason::Invalid, format!("cannot read {self}: {cause}"));
        // In an empty folder, Helm cannot take a local folder for the chart of the same name.
        let folder = tempfile::tempdir().map_err(invalid)?;
        let archive_path = match &self.source {
            ChartSource::Path(path) if !fs::metadata(path).map_err(invalid)?.is_dir() => path.clone(),
            _ => {
                self.download(folder.path()).await?;
                let first = fs::read_dir(folder.path()).map_err(invalid)?.next();
                first.unwrap_or_else(|| Err(io::Error::other("Helm has written no archive"))).map_err(invalid)?.path()
            }
        };
        let parsed = spawn_blocking(move || read_archive(&archive_path)).await;
        let chart = parsed.unwrap_or_else(|error| Err(error.into())).map_err(invalid)?;
        // Helm ignores `--version` for a local chart, and takes `1.17` for a range.
        if !Version::from(self.version.as_str()).is_same(&chart.metadata.version) {
            let message = format!(
                "{self} has the version {}, and the rollout asks for {}; correct `version` or `chart`",
                chart.metadata.version, self.version
            );
            return Err(Wait::new(Reason::Invalid, message));
        }
        Ok(Arc::new(chart))
    }

    async fn run(&self, folder: &Path, arguments: &[&str]) -> Result<(), Wait> {
        let program = self.helm.program(arguments.iter().copied(), folder);
        cli::run(&format!("fetch {self}"), &program).await.map(drop)
    }

    /// Makes Helm write the chart's archive into `folder`.
    async fn download(&self, folder: &Path) -> Result<(), Wait> {
        let version = self.version.as_str();
        match &self.source {
            ChartSource::Path(path) => self.run(folder, &["package", &path.to_string_lossy()]).await,
            ChartSource::Repository { url, name } => {
                self.run(folder, &["pull", name, "--repo", url, "--version", version]).await
            }
            ChartSource::Alias { alias, name } => {
                // Helm looks a version up in its last copy of the index.
                self.run(folder, &["repo", "update", alias]).await?;
                self.run(folder, &["pull", &format!("{alias}/{name}"), "--version", version]).await
            }
            ChartSource::Url { url, is_plain_http } => {
                if !is_plain_http {
                    match self.run(folder, &["pull", url, "--version", version]).await {
                        Err(wait) if is_loopback(url) && wait.message.contains("HTTP response to HTTPS client") => {}
                        result => return result,
                    }
                }
                self.run(folder, &["pull", url, "--version", version, "--plain-http"]).await
            }
        }
    }
}

fn is_loopback(url: &str) -> bool {
    let Some(host) = Url::parse(url).ok().and_then(|url| url.host_str().map(String::from)) else { return false };
    host == "localhost" || host.trim_matches(['[', ']']).parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback())
}

fn read_archive(path: &Path) -> io::Result<Chart> {
    let mut archive = Vec::new();
    fs::File::open(path)?.take(MAX_ARCHIVE_BYTES + 1).read_to_end(&mut archive)?;
    if archive.len() as u64 > MAX_ARCHIVE_BYTES {
        return Err(io::Error::other(format!("the archive is over the limit of {} MiB", MAX_ARCHIVE_BYTES >> 20)));
    }
    Chart::parse(archive)
}
